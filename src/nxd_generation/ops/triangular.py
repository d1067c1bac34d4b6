"""The inverse of a triangular matrix by matmuls alone. Neuron has no triangular solve."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def joining_masks(size: int, device: torch.device) -> list[Tensor]:
    """For blocks of 1, 2, 4 and so on along the diagonal, the entries (size, size) below it that join each pair."""
    masks = []
    for level in range((size - 1).bit_length()):
        blocks = torch.arange(math.ceil(size / 2**level), device=device)[:, None].expand(-1, 2**level).flatten()[:size]
        masks.append(((blocks[:, None] == blocks + 1) & (blocks % 2 == 0)).float())
    return masks


def invert(matrix: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """The inverse of I + L, where L is what lies below the diagonal of matrix (..., size, size), for a size over 1.

    Each of the `joining_masks` makes pairs of inverted blocks into one. A power series would be as short, but its
    terms grow huge and cancel when the entries are near 1, as they are for keys that are alike.
    """
    index = torch.arange(matrix.shape[-1], device=matrix.device)
    inverse = (index[:, None] == index).float() - matrix * masks[0]
    for mask in masks[1:]:
        inverse = inverse - inverse @ (matrix * mask) @ inverse
    return inverse
