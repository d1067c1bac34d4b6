"""What a slot keeps for a head, besides that head's keys and values."""

import torch
from torch import Tensor

from ...config import NxDNeuronConfig
from ...ops import Ops, Placement, SlotCopy
from ..state import SlotState, cache_length


class TargetStates(SlotState):
    """The target's state at every position, after the head's `fc`.

    The head pairs each token with the state before it. A sequence may go on from any position with another token,
    after a rejected draft or from a shared prefix, so the latest states would not be enough.
    """

    states: Tensor  # (slots, length, size)

    def __init__(self, ops: Ops, config: NxDNeuronConfig, size: int, dtype: torch.dtype) -> None:
        super().__init__(ops)
        self._declare("states", (config.batch_size, cache_length(config.sequence_length), size), dtype)

    @property
    def rewind_limit(self) -> None:
        return None

    def copy_slot(self, copy: SlotCopy) -> None:
        self.states = self.ops.copy_slot(self.states, copy, position_dim=1)

    def write(self, states: Tensor, at: Placement) -> None:
        """states: (batch, width, size)."""
        self.states = self.ops.put(self.states, (at.slots[:, None], at.write_positions), states)

    def read(self, at: Placement) -> Tensor:
        """Those at its positions; (batch, width, size)."""
        return self.states[at.slots[:, None], at.positions]
