"""The operations of a graph that is being traced for the kernels. They record themselves and compute nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...modeling.state import cache_length
from ...ops import AttentionParams, HostOps, NewTokens, Placement, Runs, ScanInputs, SlotCopy
from ..distributed import all_gather, all_reduce
from . import instructions
from .blocks import unblock_rows
from .fusion import BLOCK_LINEAR, LINEAR
from .packing import unpack_keys, unpack_rows
from .trace import Kernel, Layout, Skip, Tracer


class TracedOps(HostOps):
    """Adds each operation to `tracer`. Matrices are packed; see packing.py and blocks.py."""

    can_branch = True
    tracer: Tracer
    panel: int  # the kernels'
    rounds = False  # whether the inputs of a product may be rounded

    def __init__(self, degree: int = 1) -> None:
        super().__init__(degree)
        self._scratch: dict[tuple[int, ...], Tensor] = {}

    def record(self, op: Any, args: Sequence[Any], shape: Sequence[int]) -> Tensor:
        """Gives the operation's float32 result."""
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        out = self.tracer.placeholder(Layout(tuple(shape), strides, torch.float32))
        self.tracer.record(op, args, outputs=[out])
        return out

    def linear(self, x: Tensor, weight: Tensor, out_features: int, scale: Tensor | None = None) -> Tensor:
        kernel = BLOCK_LINEAR[self.rounds] if _is_in_blocks(weight) else LINEAR
        return self.record(kernel, [x.contiguous(), weight, scale], (*x.shape[:-1], out_features))

    def embedding(self, ids: Tensor, weight: Tensor, width: int, scale: Tensor | None = None) -> Tensor:
        return self.record(_look_up, [ids, weight, width, scale], (*ids.shape, width))

    def copy_slot(self, state: Tensor, copy: SlotCopy, position_dim: int) -> Tensor:
        self.tracer.record(_copy_slot, [state, copy.source, copy.destination, copy.length, position_dim])
        return state

    def write_cache(
        self, keys: Tensor, values: Tensor, key: Tensor, value: Tensor, at: Placement
    ) -> tuple[Tensor, ...]:
        args = [keys, values, at.slots, at.write_positions, key, value]
        self.tracer.record(Kernel(instructions.write_cache), args)
        return keys, values

    def attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        at: Placement,
        params: AttentionParams,
        new: NewTokens | None = None,
    ) -> Tensor:
        assert new is None, "the kernels write first"
        batch, heads, width, dim = query.shape
        last_seen = at.positions if at.last_seen is None else at.last_seen
        args = [keys, values, at.slots, last_seen, query, at.window, at.ring]
        args += [params.scale, params.softcap, params.sinks]
        if params.bias is not None:
            args += [params.bias.table, at.rotary_positions]
        elif at.last_seen is not None:
            args += [None, at.positions]
        return self.record(
            Kernel(partial(instructions.attention, rounds=self.rounds)), args, (batch, width, heads, dim)
        )

    def attention_within(self, query: Tensor, key: Tensor, value: Tensor, count: Tensor, scale: float) -> Tensor:
        """The kernels attend only to a cache, so all calls of one shape share a scratch one."""
        _, heads, width, dim = key.shape
        shape = (1, heads, cache_length(width), dim)
        if shape not in self._scratch:
            self._scratch[shape] = torch.zeros(2, *shape, dtype=torch.float32)
        keys, values = self._scratch[shape]
        columns = torch.arange(width)[None]
        last = (count - 1).expand(1, width).contiguous()
        at = Placement(torch.zeros(1, dtype=torch.long), last, columns, columns, columns >= 0, width, row_is_slot=True)
        self.write_cache(keys, values, key, value, at)
        return self.attention(query, keys, values, at, AttentionParams(scale))

    def attention_weights(self, query: Tensor, keys: Tensor, at: Placement, params: AttentionParams) -> Tensor:
        """The kernel never holds them all, so PyTorch works them out from the keys in their plain layout."""
        whole_panels = replace(at, context=at.context + -at.context % self.panel)
        plain = unpack_keys(whole_panels.read(keys, 2), self.panel)
        return super().attention_weights(query, plain, replace(at, row_is_slot=True), params)

    def convolve(self, snapshots: Tensor, x: Tensor, taps: Tensor, runs: Runs) -> tuple[Tensor, Tensor]:
        args = [snapshots, x.contiguous(), taps.contiguous(), _fields(runs)]
        return self.record(Kernel(instructions.convolve), args, x.shape), snapshots

    def scan(self, snapshots: Tensor, inputs: ScanInputs, runs: Runs) -> tuple[Tensor, Tensor]:
        args = [snapshots, inputs.map(Tensor.contiguous), _fields(runs)]
        return self.record(Kernel(instructions.scan), args, inputs.values.shape), snapshots

    def all_reduce(self, x: Tensor) -> Tensor:
        return self.record(all_reduce, [x], x.shape) if self.degree > 1 else x

    def all_gather(self, x: Tensor) -> Tensor:
        return self.record(all_gather, [x], (*x.shape[:-1], x.shape[-1] * self.degree)) if self.degree > 1 else x

    def only_if(self, needed: Tensor, compute: Callable[[], Tensor], otherwise: Tensor) -> Tensor:
        skip = Skip()
        self.tracer.record(skip, [needed])
        computed = compute()
        # An empty node ends the block. It has no output, so nothing drops it as unused.
        skip.until = self.tracer.record(_nothing, [])
        return self.record(_select, [needed, computed, otherwise], computed.shape)


def _fields(runs: Runs) -> list[Any]:
    return [runs.slots, runs.starts, runs.counts, runs.sources, runs.width, runs.margin]


def _is_in_blocks(weight: Tensor) -> bool:
    return weight.ndim == 5


def _copy_slot(state: Tensor, source: Tensor, destination: Tensor, length: Tensor, position_dim: int) -> None:
    HostOps().copy_slot(state, SlotCopy(source, destination, length), position_dim)


def _look_up(ids: Tensor, packed: Tensor, width: int, scale: Tensor | None) -> Tensor:
    rows = (unblock_rows if _is_in_blocks(packed) else unpack_rows)(packed, ids, width)
    return rows if scale is None else rows * scale[ids][..., None]


def _nothing() -> None:
    pass


def _select(needed: Tensor, computed: Tensor, otherwise: Tensor) -> Tensor:
    return computed if needed.numpy().any() else otherwise
