"""What a slot keeps for a head, besides that head's keys and values."""

import torch
from torch import Tensor

from ...config import NxDNeuronConfig
from ...ops import Ops, Placement
from ..state import ByPosition


class TargetStates(ByPosition):
    """The target's state at every position, after the head's `fc`.

    The head pairs each token with the state before it. A sequence may go on from any position with another token,
    after a rejected draft or from a shared prefix, so the latest states would not be enough.
    """

    states: Tensor  # (slots, length, size)

    def __init__(self, ops: Ops, config: NxDNeuronConfig, size: int, dtype: torch.dtype) -> None:
        super().__init__(ops, config, "states", dtype, size)

    def read(self, at: Placement) -> Tensor:
        """Those at its positions; (batch, width, size)."""
        return self.states[at.slots[:, None], at.positions]
