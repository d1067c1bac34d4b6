"""An RMS norm that is one operation of the back end, where transformers' takes several."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops import ChipOps, Ops, zeros


def is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("RMSNorm", "T5LayerNorm"))


def rms_norm(ops: Ops, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """float32 x (..., size) over its root mean square, times gain (size,), in the form that the back end fuses."""
    if isinstance(ops, ChipOps):
        return ops.rms_norm(x, gain, epsilon)
    x = x.contiguous()
    return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon))


class RmsNorm(nn.Module):
    """Takes over the weight of `original`, if it has one. The gain is that weight plus `offset`."""

    def __init__(self, ops: ChipOps, original: Any, offset: int) -> None:
        super().__init__()
        self.ops = ops
        self.weight = getattr(original, "weight", None)
        self.epsilon = original.eps if hasattr(original, "eps") else original.variance_epsilon
        self.offset = offset

    def forward(self, x: Tensor) -> Tensor:
        """x: (..., size)."""
        gain = self.weight
        if gain is None:
            gain = zeros(x.shape[-1:], x) + 1
        elif self.offset:
            gain = gain.float() + self.offset
        return self.ops.rms_norm(x.float(), gain, self.epsilon).to(x.dtype)
