"""Spellings of small things that lower to what Neuron accepts."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Stands for minus infinity, which would give a NaN where a whole row is masked.
MASKED = -1e30


def constant(value: float, like: Tensor) -> Tensor:
    """A 0-d tensor of `like`'s type. torch-xla lowers a Python float in a comparison to float64."""
    return torch.full((), value, dtype=like.dtype, device=like.device)


def zeros(shape: Sequence[int], like: Tensor) -> Tensor:
    """float32 zeros on `like`'s device. They are a constant of the graph, and take no memory."""
    return torch.zeros((), dtype=torch.float32, device=like.device).expand(tuple(shape))


def fill(x: Tensor, keep: Tensor, value: float = 0.0) -> Tensor:
    """`x` where `keep` holds, else `value`."""
    return torch.where(keep, x, constant(value, x))


def at_least(x: Tensor, low: float) -> Tensor:
    """A one-sided `clamp` would lower with an infinite or 64-bit bound on its other side."""
    return torch.maximum(x, constant(low, x))


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)). `F.softplus` would lower with a float64 threshold."""
    return at_least(x, 0) + (-x.abs()).exp().log1p()
