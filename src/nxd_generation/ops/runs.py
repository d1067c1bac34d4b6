"""Which snapshot of a recurrent layer's state each row of a call starts from, and which ones it leaves."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .tensors import at_least, fill
from .triangular import joining_masks

BLOCK = 128  # tokens that a scan takes at once, which is the side of a NeuronCore's matrix unit


class Kept(NamedTuple):
    """The snapshots that a call writes. A row with fewer repeats one, and an idle row puts back what it read."""

    lengths: Tensor  # (batch, n), how many of the row's tokens each includes
    entries: Tensor  # (batch, n)


@dataclass(frozen=True)
class Runs:
    """A call's tokens as runs, each of which continues one slot. All recurrent layers of a pass share it.

    A slot has `ring` + 1 snapshots. The state after p tokens goes to entry p % ring, so the latest ones are all there.
    The last entry outlasts decoding: a run of more than `margin` tokens saves there the state that many before its end.
    """

    slots: Tensor  # (batch,)
    starts: Tensor  # (batch,), the position of the row's first token
    counts: Tensor  # (batch,), the tokens in the run that begins there, or 0. If packed, they are the next rows.
    sources: Tensor  # (batch,), the entry that it starts from. At position 0 it starts from zeros.
    width: int
    ring: int
    margin: int
    is_packed: bool = False

    def unpack(self) -> Iterator[tuple[slice, "Runs"]]:
        """The rows of each run of a packed call, and that run as one row. This reads values, so it is for the host."""
        for row, count in enumerate(self.counts.tolist()):
            if count:
                own = {name: getattr(self, name)[row : row + 1] for name in ("slots", "starts", "counts", "sources")}
                yield slice(row, row + count), replace(self, width=count, is_packed=False, **own)

    def read(self, snapshots: Tensor) -> Tensor:
        """The state (batch, ...) that each row starts from, out of snapshots (slots, ring + 1, ...)."""
        state = snapshots.flatten(0, 1).index_select(0, self._flat_sources)
        return fill(state, self._continues.reshape(-1, *[1] * (state.ndim - 1)))

    @cached_property
    def _flat_sources(self) -> Tensor:
        return self.slots * (self.ring + 1) + self.sources

    @cached_property
    def _continues(self) -> Tensor:
        return (self.starts > 0) | (self.counts == 0)

    @cached_property
    def is_real(self) -> Tensor:
        """(batch, width, 1, 1), false for padding."""
        return (torch.arange(self.width, device=self.counts.device) < self.counts[:, None])[..., None, None]

    @cached_property
    def is_active(self) -> Tensor:
        """(batch, 1, 1, 1, 1), false for an idle row."""
        return self.is_real[:, :1, None]

    @cached_property
    def kept(self) -> Kept:
        counts = self.counts[:, None]
        starts = self.starts[:, None]
        lengths = at_least(counts - torch.arange(min(self.width, self.ring), device=counts.device), 1)
        entries = (starts + lengths) % self.ring
        if self.width > self.margin:
            saves_nothing = counts <= self.margin
            lengths = torch.cat([lengths, torch.where(saves_nothing, counts, counts - self.margin)], 1)
            entries = torch.cat([entries, fill(entries[:, :1], saves_nothing, self.ring)], 1)
        return Kept(fill(lengths, counts > 0), torch.where(counts > 0, entries, self.sources[:, None]))

    @cached_property
    def includes(self) -> Tensor:
        """Which tokens each kept snapshot includes; float32 (batch, 1, n, width)."""
        return (torch.arange(self.width, device=self.counts.device) < self.kept.lengths[:, None, :, None]).float()

    @property
    def block(self) -> int:
        return min(self.width, BLOCK)

    @cached_property
    def after(self) -> Tensor:
        """float32 (width, width), 1 where the row's token comes after the column's."""
        index = torch.arange(self.width, device=self.counts.device)
        return (index[:, None] > index).float()

    @cached_property
    def after_in_block(self) -> Tensor:
        return self.after[: self.block, : self.block]

    @cached_property
    def up_to(self) -> Tensor:
        """(block, block), 1 where the column's token is the row's or comes before it."""
        return 1 - self.after_in_block.T

    @cached_property
    def joining_masks(self) -> list[Tensor]:
        return joining_masks(self.block, self.counts.device)
