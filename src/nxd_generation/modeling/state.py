"""What a slot keeps between graph calls: one class for each kind of state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..config import NxDNeuronConfig
from ..ops import ALIGNMENT, Ops, Placement, SlotCopy, fill

# The widths of graphs whose config names none. A ring needs room for the widest.
DEFAULT_CHUNK = 512
SCORE_WIDTH = 64  # narrow, since it computes the logits of every column
SCALE_BYTES = 8  # an int8 cache keeps the float32 scales of a key and of its value beside the key


def cache_length(positions: int) -> int:
    """Entries in a slot: `positions` in whole blocks, then a spare block that takes the padding's writes."""
    return _whole_blocks(positions) + ALIGNMENT


def widest_chunk(config: NxDNeuronConfig) -> int:
    return max(config.prefill_buckets or [config.prefill_chunk_size or DEFAULT_CHUNK])


def ring_size(window: int, config: NxDNeuronConfig) -> int:
    """The window, and room for the most that one call writes. It is 0 if the whole sequence takes no more."""
    if config.output_attentions:  # their columns are positions
        return 0
    chunk = widest_chunk(config)
    # A fused round starts a token early, and a multi-token predictor reads one position further back.
    round_ = config.speculation_length + 3
    size = _whole_blocks(window + max(chunk, round_, SCORE_WIDTH if config.prompt_scoring else 0))
    return size if window and size < config.sequence_length else 0


def _whole_blocks(positions: int) -> int:
    return positions + -positions % ALIGNMENT


class RewindLimit(NamedTuple):
    """A slot that was written past `size` positions can restart at 0, or within `distance` of where that ended."""

    size: int
    distance: int
    save_margin: int = 0  # if not 0, it can also restart that far before the end of its last write that was longer


class SlotState(nn.Module, ABC):
    """State with an entry for each slot. Its tensors are buffers (slots, ...), which start on the meta device.

    A graph updates a buffer by assigning the result of an operation to it, which is how Neuron recognises state.
    """

    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self.ops = ops

    @property
    def nbytes(self) -> int:
        """For all slots, on one rank."""
        return sum(buffer.nbytes for buffer in self.buffers())

    @property
    @abstractmethod
    def rewind_limit(self) -> RewindLimit | None:
        """None if a slot can restart anywhere."""

    @abstractmethod
    def copy_slot(self, copy: SlotCopy) -> None:
        """Make the destination fit to continue the source's sequence."""

    def allocate(self, zeros: Callable[..., Tensor]) -> None:
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, zeros(buffer.shape, dtype=buffer.dtype))

    def _declare(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.register_buffer(name, torch.empty(shape, dtype=dtype, device="meta"))

    def _declare_cache(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        room_for_scales = SCALE_BYTES if dtype == torch.int8 else 0
        self._declare("keys", (*shape[:-1], shape[-1] + room_for_scales), dtype)
        self._declare("values", shape, dtype)


class KVCache(SlotState):
    """One layer's keys and values; each is (slots, kv_heads, length, dim).

    A layer with a sliding `window` keeps only the latest positions, in a ring.
    """

    keys: Tensor
    values: Tensor

    def __init__(
        self, ops: Ops, config: NxDNeuronConfig, kv_heads: int, dim: int, dtype: torch.dtype, window: int
    ) -> None:
        super().__init__(ops)
        self.window = window
        self.ring = ring_size(window, config)
        shape = (config.batch_size, kv_heads, cache_length(self.ring or config.sequence_length), dim)
        self._declare_cache(shape, dtype)

    @property
    def rewind_limit(self) -> RewindLimit | None:
        """Attention masks the positions after a token, whatever they hold. It needs the window before it."""
        return RewindLimit(self.ring, self.ring - self.window - 1) if self.ring else None

    def copy_slot(self, copy: SlotCopy) -> None:
        self.keys = self.ops.copy_slot(self.keys, copy, position_dim=2)
        self.values = self.ops.copy_slot(self.values, copy, position_dim=2)

    def write(self, key: Tensor, value: Tensor, at: Placement) -> None:
        """key, value: (batch, kv_heads, width, dim)."""
        self.keys, self.values = self.ops.write_cache(self.keys, self.values, key, value, at)

    def bytes_read(self, batch: int, context: int) -> int:
        """What one step in that bucket reads."""
        context = min(context, self.ring or context)
        return self.keys[:batch, :, :context].nbytes + self.values[:batch, :, :context].nbytes


class SourceCache(SlotState):
    """One layer's keys and values of the encoder's output; each is (slots, heads, length, dim)."""

    keys: Tensor
    values: Tensor

    def __init__(self, ops: Ops, slots: int, heads: int, length: int, dim: int, dtype: torch.dtype) -> None:
        super().__init__(ops)
        self.length = length
        self._declare_cache((slots, heads, cache_length(length), dim), dtype)

    @property
    def rewind_limit(self) -> None:
        """It does not depend on the decoder's position."""
        return None

    def copy_slot(self, copy: SlotCopy) -> None:
        assert copy.source_length is not None
        copy = copy._replace(length=copy.source_length)
        self.keys = self.ops.copy_slot(self.keys, copy, position_dim=2)
        self.values = self.ops.copy_slot(self.values, copy, position_dim=2)

    def write(self, key: Tensor, value: Tensor, at: Placement) -> None:
        """key, value: (1, heads, width, dim)."""
        self.keys, self.values = self.ops.write_cache(self.keys, self.values, key, value, at)

    def bytes_read(self, batch: int, context: int) -> int:
        """What one step reads, whatever its bucket."""
        return self.keys[:batch, :, : self.length].nbytes + self.values[:batch, :, : self.length].nbytes

    def touch(self) -> None:
        """Write a spare entry. Neuron takes a buffer that a graph reads and does not update for a weight."""
        first = torch.zeros(1, dtype=torch.long, device=self.keys.device)
        spare = (first, first, first + self.length)
        self.keys = self.ops.put(self.keys, spare, self.keys.new_zeros(1, self.keys.shape[-1]))
        self.values = self.ops.put(self.values, spare, self.values.new_zeros(1, self.values.shape[-1]))


class SourceEnds(SlotState):
    """The last position of each slot's source; (slots, 2). The second column is a spare one."""

    last: Tensor

    def __init__(self, ops: Ops, slots: int) -> None:
        super().__init__(ops)
        self._declare("last", (slots, 2), torch.int32)

    @property
    def rewind_limit(self) -> None:
        """It does not depend on the decoder's position."""
        return None

    def copy_slot(self, copy: SlotCopy) -> None:
        self.write(copy.destination, self.last.index_select(0, copy.source)[:, 0])

    def write(self, slots: Tensor, last: Tensor) -> None:
        """slots, last: (1,)."""
        self.last = self.ops.put(self.last, (slots, torch.zeros_like(slots)), last.int())

    def read(self, at: Placement) -> Tensor:
        """(batch, 1)"""
        return replace(at, context=1).read(self.last, 1).long()

    def touch(self) -> None:
        """See `SourceCache.touch`."""
        first = torch.zeros(1, dtype=torch.long, device=self.last.device)
        self.last = self.ops.put(self.last, (first, first + 1), first.int())


class ByPosition(SlotState):
    """One buffer (slots, length, ...) with an entry for each position, under the attribute `name`."""

    def __init__(self, ops: Ops, config: NxDNeuronConfig, name: str, dtype: torch.dtype, *shape: int) -> None:
        super().__init__(ops)
        self._name = name
        self._declare(name, (config.batch_size, cache_length(config.sequence_length), *shape), dtype)

    @property
    def rewind_limit(self) -> None:
        """Nothing reads the positions after a token, whatever they hold."""
        return None

    def copy_slot(self, copy: SlotCopy) -> None:
        setattr(self, self._name, self.ops.copy_slot(getattr(self, self._name), copy, position_dim=1))

    def write(self, values: Tensor, at: Placement) -> None:
        """values: (batch, width, ...)."""
        held = getattr(self, self._name)
        setattr(self, self._name, self.ops.put(held, (at.slots[:, None], at.write_positions), values.to(held.dtype)))


class TokenHistory(ByPosition):
    """The token at every position, (slots, length), so that penalties need nothing from the host."""

    tokens: Tensor

    def __init__(self, ops: Ops, config: NxDNeuronConfig) -> None:
        super().__init__(ops, config, "tokens", torch.int32)

    def update(self, tokens: Tensor, at: Placement) -> Tensor:
        """Write tokens (batch, width), and give these rows' history (batch, context)."""
        self.write(tokens, at)
        return at.read(self.tokens, 1)

    def token_at(self, positions: Tensor) -> Tensor:
        """The tokens at positions (batch, 1), where row i is slot i."""
        return self.tokens[: len(positions)].gather(1, positions).long()


class HiddenStateRing(SlotState):
    """The target's hidden states at a slot's latest positions, which a multi-token predictor drafts from.

    It holds a whole round's, because the host may be the one to settle which token was the last accepted.
    One more entry takes the padding's writes.
    """

    hidden: Tensor  # (slots, size + 1, hidden size)

    def __init__(self, ops: Ops, config: NxDNeuronConfig, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__(ops)
        self.size = config.speculation_length
        self.sequence_length = config.sequence_length
        self._declare("hidden", (config.batch_size, self.size + 1, hidden_size), dtype)

    @property
    def rewind_limit(self) -> None:
        """A sequence restarts by feeding its last token again, which writes the one entry that the next round reads."""
        return None

    def copy_slot(self, copy: SlotCopy) -> None:
        """There is nothing to copy, for the same reason."""

    def write(self, hidden: Tensor, slots: Tensor, write_positions: Tensor) -> None:
        """hidden: (batch, width, size). slots: (batch,). write_positions: (batch, width)."""
        entries = fill(write_positions % self.size, write_positions < self.sequence_length, self.size)
        self.hidden = self.ops.put(self.hidden, (slots[:, None], entries), hidden)

    def read(self, positions: Tensor) -> Tensor:
        """The states (batch, 1, size) at positions (batch, 1), where row i is slot i."""
        entries = positions % self.size
        ring = self.hidden[: len(positions)]
        return ring.gather(1, entries[..., None].expand(-1, 1, ring.shape[-1]))
