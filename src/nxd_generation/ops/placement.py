"""Where a call's tokens sit in the cache, and which of its entries each of them sees."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .tensors import fill

ALIGNMENT = 32  # the cache comes in blocks of this many positions
_BY_ROW = ("slots", "positions", "rotary_positions", "write_positions", "is_real")


@dataclass(frozen=True)
class Placement:
    """One graph call's tokens, as one kind of layer sees them. Layers of a kind share it, and so share its masks."""

    slots: Tensor  # (batch,)
    positions: Tensor  # (batch, width), the last position that each token attends to; 0 for padding
    rotary_positions: Tensor  # (batch, width), the model's `position_ids`
    write_positions: Tensor  # (batch, width), the entry that each token is cached in; a spare one for padding
    is_real: Tensor  # (batch, width), false for padding
    context: int  # how many entries of the cache the graph reads
    row_is_slot: bool  # true outside prefill, so that the cache is sliced and never gathered
    is_first: bool = False  # the tokens start their sequence, so nothing is cached before them
    is_packed: bool = False  # the width is 1, and consecutive rows of one slot are consecutive tokens
    is_bidirectional: bool = False  # an encoder's: a token sees up to `positions`, which may lie after it
    last_seen: Tensor | None = None  # (batch, width), if some tokens see later ones, as those of Gemma's images do
    window: int = 0  # how many positions a token attends to; 0 for all
    ring: int = 0  # if not 0, position p is cached in entry p % ring

    def for_layer(self, window: int, ring: int) -> "Placement":
        if not ring:
            return replace(self, window=window)
        # A first chunk alone is shorter than the ring, padding included. The spare entry comes after the ring's end.
        entries = self.write_positions
        if self.is_packed or not self.is_first:
            entries = fill(entries % ring, self.is_real, ring)
        return replace(self, window=window, ring=ring, write_positions=entries, context=min(self.context, ring))

    def for_source(self, last: Tensor, context: int) -> "Placement":
        """The same tokens as cross-attention sees them. last (batch, 1) is each source's last position."""
        positions = last.expand(self.positions.shape).contiguous()
        return replace(self, positions=positions, context=context, is_first=False)

    def select(self, rows: Tensor) -> "Placement":
        """Only those rows (n,)."""
        return replace(self, **{name: getattr(self, name).index_select(0, rows) for name in _BY_ROW})

    def as_one_row(self, start: int, stop: int) -> "Placement":
        """Those rows of a packed call, which are one slot's, as a chunk."""
        columns = {name: getattr(self, name)[start:stop].T for name in _BY_ROW if name != "slots"}
        return replace(self, slots=self.slots[start : start + 1], is_packed=False, **columns)

    def read(self, buffer: Tensor, dim: int) -> Tensor:
        """This call's part of `buffer` (slots, ...), whose entries run along `dim`."""
        buffer = buffer.narrow(dim, 0, self.context)
        return buffer[: len(self.slots)] if self.row_is_slot else buffer.index_select(0, self.slots)

    @cached_property
    def visible_after_write(self) -> Tensor:
        """The entries that each token sees, in a cache that holds this call's tokens too; (batch, width, context)."""
        return self._visible_up_to(self.positions if self.last_seen is None else self.last_seen)

    @cached_property
    def visible_before_write(self) -> Tensor:
        """The same in a cache that does not hold them yet."""
        return self._visible_up_to(self.positions[:, :1] - 1)

    @cached_property
    def visible_in_call(self) -> Tensor:
        """Which of this call's columns each one sees; (1, width or 1, width). If packed, which of its rows."""
        if self.is_packed:
            distance = (self.positions - self.positions.T)[None]
            visible = (distance >= 0) & (self.slots[:, None] == self.slots) & self.is_real.T
            return visible & (distance < self.window) if self.window else visible
        columns = torch.arange(self.positions.shape[1], device=self.positions.device)
        if self.is_bidirectional:
            return columns <= self.positions[:, :1, None]
        distance = (columns[:, None] - columns)[None]
        visible = distance >= 0 if self.last_seen is None else distance >= (self.positions - self.last_seen)[..., None]
        return visible & (distance < self.window) if self.window else visible

    def _visible_up_to(self, newest: Tensor) -> Tensor:
        """newest: (batch, 1 or width), the last position that counts as cached."""
        newest = newest[..., None]
        held = torch.arange(self.context, device=newest.device)  # the position in each entry
        if self.ring:
            held = held + (newest - newest % self.ring)
            held = torch.where(held > newest, held - self.ring, held)  # those after the newest are a lap behind
        visible = (held >= 0) & (held <= newest) if self.ring else held <= newest
        if self.window:
            visible = visible & (held > self.positions[..., None] - self.window)
        return visible


class SlotCopy(NamedTuple):
    """One slot's copy to another. Each field is (1,)."""

    source: Tensor
    destination: Tensor
    length: Tensor  # how many positions matter
    source_length: Tensor | None = None  # the same for an encoder's output, if the model has one
