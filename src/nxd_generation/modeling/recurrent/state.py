"""What a slot keeps for recurrent layers. It is addressed by position, as a cache is; see ops/runs.py."""

import torch
from torch import Tensor

from ...config import NxDNeuronConfig
from ...ops import Ops, Placement, Runs, SlotCopy, fill
from ..state import RewindLimit, SlotState

# A chat template may rewrite the end of a prompt in the next turn, as Qwen's does with the start of the reasoning.
SAVE_MARGIN = 8


def ring_size(config: NxDNeuronConfig) -> int:
    """The state before a step, for a retry, and that after each token which may be fed before the step is settled."""
    return 1 + max(config.speculation_length, 2 if config.async_mode else 1)


def save_margin(config: NxDNeuronConfig) -> int:
    """No round of speculation is longer, so only a prefill saves."""
    return max(SAVE_MARGIN, config.speculation_length)


class Snapshots(SlotState):
    """One recurrence's state of `shape` at a few positions; float32 (slots, ring + 1, ...)."""

    snapshots: Tensor

    def __init__(self, ops: Ops, config: NxDNeuronConfig, *shape: int) -> None:
        super().__init__(ops)
        self.ring = ring_size(config)
        self.margin = save_margin(config)
        self._declare("snapshots", (config.batch_size, self.ring + 1, *shape), torch.float32)

    @property
    def rewind_limit(self) -> RewindLimit:
        return RewindLimit(self.ring, self.ring - 1, self.margin)

    @property
    def snapshot_bytes(self) -> int:
        return self.snapshots[0, 0].nbytes

    def bytes_read(self, batch: int, context: int) -> int:
        """What one step moves, whatever its bucket: it reads one snapshot a row, and writes one."""
        return 2 * batch * self.snapshot_bytes

    def copy_slot(self, copy: SlotCopy) -> None:
        every_entry = copy._replace(length=torch.full_like(copy.length, self.ring + 1))
        self.snapshots = self.ops.copy_slot(self.snapshots, every_entry, position_dim=1)


class SavedPositions(SlotState):
    """The position of each slot's saved snapshots, or 0; (slots, 2). The second column is a spare one."""

    positions: Tensor

    def __init__(self, ops: Ops, config: NxDNeuronConfig) -> None:
        super().__init__(ops)
        self.ring = ring_size(config)
        self.margin = save_margin(config)
        self._declare("positions", (config.batch_size, 2), torch.int32)

    @property
    def rewind_limit(self) -> None:
        """The snapshots have the limit."""
        return None

    def copy_slot(self, copy: SlotCopy) -> None:
        self.positions = self.ops.put(self.positions, (copy.destination,), self.positions.index_select(0, copy.source))

    def start(self, at: Placement) -> Runs:
        """The runs of a pass, which is about to write their snapshots. runners/rewinds.py follows this on the host."""
        starts = at.positions[:, 0].contiguous()
        counts = _packed_counts(at) if at.is_packed else at.is_real.float().sum(1).long()
        saved = self.positions.index_select(0, at.slots)[:, 0].long()
        sources = fill(starts % self.ring, starts != saved, self.ring)

        still_valid = fill(saved, saved <= starts)
        saved = torch.where(counts > self.margin, starts + counts - self.margin, still_valid)
        self.positions = self.ops.put(self.positions, (at.slots, (counts == 0).long()), saved.int())
        return Runs(at.slots, starts, counts, sources, at.is_real.shape[1], self.ring, self.margin, at.is_packed)


def _packed_counts(at: Placement) -> Tensor:
    """For each slot's first token, how many that slot has. 0 for the others."""
    together = (at.slots[:, None] == at.slots) & at.is_real & at.is_real.T
    return fill(together.sum(1), ~together.tril(-1).any(1))
