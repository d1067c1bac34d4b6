"""The inverse of a triangular matrix by matmuls alone. Neuron has no triangular solve."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .tensors import constant


def joining_masks(size: int, device: torch.device) -> list[Tensor]:
    """For blocks of 1, 2, 4 and so on along the diagonal, the entries (size, size) below it that join each pair."""
    index = torch.arange(size, device=device)
    # The highest bit in which a row and a column differ says at which level their blocks meet.
    differences = (index[:, None] ^ index).float() * (index[:, None] > index).float()
    reached = [(differences >= constant(2**level, differences)).float() for level in range((size - 1).bit_length())]
    return [*(own - later for own, later in pairwise(reached)), reached[-1]]


def invert(matrix: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """The inverse of I + L, where L is what lies below the diagonal of matrix (n, size, size), for a size over 1.

    Each of the `joining_masks` makes pairs of inverted blocks into one. A power series would be as short, but its
    terms grow huge and cancel when the entries are near 1, as they are for keys that are alike.
    """
    index = torch.arange(matrix.shape[-1], device=matrix.device)
    inverse = (index[:, None] == index).float() - matrix * masks[0]
    for mask in masks[1:]:
        inverse = inverse - inverse.bmm(matrix * mask).bmm(inverse)
    return inverse
