"""What crosses to the device in one graph call."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops import Placement, fill
from ..sampling.params import SETTINGS_WIDTH, SamplingParams
from .shapes import GraphShape

UNREAD = -1  # with `async_mode`, a decode graph takes this for the token that its last call chose

_IDLE = SamplingParams()


class GraphInputs(NamedTuple):
    """Host arrays, in the order of `Graphs.forward`'s arguments. A model without a sampler takes the first two."""

    tokens: np.ndarray  # (batch, width) int32; a fused graph takes a row's last two and drafts the rest
    spans: np.ndarray  # (batch, 3) int32: slot, first position, number of real tokens. See `copy_slot` for a copy
    settings: np.ndarray  # (batch, SETTINGS_WIDTH) float32
    uniforms: np.ndarray  # (batch, n) float32: one to draw with, one to accept each draft, one to draw each if fused
    constraints: np.ndarray  # (batch, n) float32, empty without `token_masks`; see sampling/constraints.py

    @classmethod
    def idle(cls, shape: GraphShape, constraints_width: int = 0) -> "GraphInputs":
        """Inputs with no real token, which touch only the cache's spare positions."""
        settings = np.empty((shape.batch, SETTINGS_WIDTH), np.float32)
        settings[:] = _IDLE.packed
        is_fused = shape.kind == "fused"
        return cls(
            np.zeros((shape.batch, 2 if is_fused else shape.width), np.int32),
            np.zeros((shape.batch, 3), np.int32),
            settings,
            np.zeros((shape.batch, 1 + shape.drafts * (1 + is_fused)), np.float32),
            np.zeros((shape.batch, constraints_width), np.float32),
        )

    def tensors(self, has_sampler: bool) -> tuple[Tensor, ...]:
        return tuple(torch.from_numpy(array) for array in (self if has_sampler else self[:2]) if array.size)


def place(slots: Tensor | None, starts: Tensor, counts: Tensor, width: int, context: int, spare: int) -> Placement:
    """Lay out `width` columns a row, the first counts (batch, 1) of them real, from the positions starts (batch, 1).

    Without slots (batch,), row i is slot i.
    """
    columns = torch.arange(width, device=starts.device)
    real, positions = columns < counts, starts + columns
    return Placement(
        slots=torch.arange(len(starts), device=starts.device) if slots is None else slots,
        positions=fill(positions, real),
        write_positions=fill(positions, real, spare),
        context=context,
        row_is_slot=slots is None,
    )
