"""The operations that a back end may replace. The defaults are plain PyTorch in the shape that Neuron needs."""

from collections.abc import Callable
from operator import itemgetter
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from . import int4
from .attention import AttentionParams, NewTokens, attend, attend_within, attention_weights
from .placement import ALIGNMENT, Placement, SlotCopy
from .recurrence import ScanInputs, convolve, scan
from .runs import Runs


class Ops:
    """One rank's operations. `degree` is the number of tensor-parallel ranks."""

    can_branch: ClassVar[bool] = False  # whether a model may count on `only_if` to skip work
    writes_in_place: ClassVar[bool] = False
    has_linear_topk: ClassVar[bool] = False  # whether `topk` takes one pass, whatever k is

    def __init__(self, degree: int = 1) -> None:
        self.degree = degree

    def linear(self, x: Tensor, weight: Tensor, out_features: int, scale: Tensor | None = None) -> Tensor:
        """x (..., in) times weight (out, in), which a back end may hold in a layout of its own.

        An int8 weight comes with the scale (out,) of each row. A uint8 one is int4; see int4.py.
        """
        if weight.dtype == torch.uint8:
            return F.linear(x, int4.expand(weight, x.shape[-1]).to(x.dtype))
        if scale is None:
            return F.linear(x, weight)
        if x.dtype == torch.float16:  # the unscaled sums could overflow
            return F.linear(x, weight.to(x.dtype) * scale[:, None])
        return F.linear(x, weight.to(x.dtype)) * scale

    def embedding(self, ids: Tensor, weight: Tensor, width: int, scale: Tensor | None = None) -> Tensor:
        rows = F.embedding(ids, weight)
        return rows if scale is None else rows.to(scale.dtype) * F.embedding(ids, scale[:, None])

    def put(self, state: Tensor, indices: tuple[Tensor, ...], values: Tensor) -> Tensor:
        """The updated state, which the caller rebinds. Neuron forbids writing in place."""
        return state.index_put(indices, values)

    def copy_slot(self, state: Tensor, copy: SlotCopy, position_dim: int) -> Tensor:
        """The updated state (slots, ...), whose positions run along `position_dim`. A static graph copies them all."""
        return self.put(state, (copy.destination,), state.index_select(0, copy.source))

    def write_cache(
        self, keys: Tensor, values: Tensor, key: Tensor, value: Tensor, at: Placement
    ) -> tuple[Tensor, ...]:
        """Store key and value (batch, kv_heads, width, dim) in keys and values (slots, kv_heads, length, dim)."""
        heads = torch.arange(key.shape[1], device=key.device)
        indices = (at.slots[:, None, None], heads[None, :, None], at.write_positions[:, None, :])
        return self.put(keys, indices, key.to(keys.dtype)), self.put(values, indices, value.to(values.dtype))

    def attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        at: Placement,
        params: AttentionParams,
        new: NewTokens | None = None,
    ) -> Tensor:
        """Attention of query (batch, heads, width, dim) over the cache; gives (batch, width, heads, dim).

        Without `new`, the cache holds this call's tokens too.
        """
        return attend(query, keys, values, at, params, new)

    def attention_within(self, query: Tensor, key: Tensor, value: Tensor, count: Tensor, scale: float) -> Tensor:
        """Attention without a cache, in which every token sees the first count (1,).

        query, key, value: (1, heads, width, dim). Gives (1, width, heads, dim).
        """
        return attend_within(query, key, value, count, scale)

    def attention_weights(self, query: Tensor, keys: Tensor, at: Placement, params: AttentionParams) -> Tensor:
        """What `attention` mixes the values by, in a cache that holds this call's tokens too.

        float32 (batch, heads, width, context).
        """
        return attention_weights(query, keys, at, params)

    def convolve(self, snapshots: Tensor, x: Tensor, taps: Tensor, runs: Runs) -> tuple[Tensor, Tensor]:
        """The causal convolution of x (batch, width, channels) by taps (size, channels), and the updated snapshots."""
        if not runs.is_packed:
            y, kept = convolve(runs.read(snapshots), x, taps, runs)
            return y, self.put(snapshots, (runs.slots[:, None], runs.kept.entries), kept)
        y = torch.zeros_like(x)
        for rows, run in runs.unpack():
            y[rows, 0], snapshots = self.convolve(snapshots, x[rows].transpose(0, 1), taps, run)
        return y, snapshots

    def scan(self, snapshots: Tensor, inputs: ScanInputs, runs: Runs) -> tuple[Tensor, Tensor]:
        """Each token's output (batch, width, heads, value size), and the updated snapshots."""
        if not runs.is_packed:
            y, kept = scan(runs.read(snapshots), inputs, runs)
            return y, self.put(snapshots, (runs.slots[:, None], runs.kept.entries), kept)
        y = torch.zeros_like(inputs.values)
        one_row = inputs.map(lambda x: x.transpose(0, 1))
        for rows, run in runs.unpack():
            y[rows, 0], snapshots = self.scan(snapshots, one_row.map(itemgetter((slice(None), rows))), run)
        return y, snapshots

    def topk(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest along the last dimension, descending, and their indices."""
        values, indices = torch.topk(x, k)
        return values, indices

    def argmax(self, x: Tensor) -> Tensor:
        """(..., n) to (..., 1)."""
        return torch.argmax(x, -1, keepdim=True)

    def cumsum(self, x: Tensor) -> Tensor:
        """Along a short last dimension. A matmul, because XLA's cumsum is a window as long as the axis."""
        index = torch.arange(x.shape[-1], device=x.device)
        return x @ (index[:, None] <= index).to(x.dtype)

    def only_if(self, needed: Tensor, compute: Callable[[], Tensor], otherwise: Tensor) -> Tensor:
        """`compute()`, for which `otherwise` will do when no element of `needed` is true.

        A static graph always computes. A back end that can branch may skip the work.
        """
        return compute()

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over ranks."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """The ranks' tensors joined along the last dimension, in an order that is fixed but not always by rank."""
        return x


class ChipOps(Ops):
    """For a NeuronCore. A model that is built on these has fused norms."""

    @staticmethod
    def in_range(indices: Tensor, x: Tensor) -> Tensor:
        """Indices into the last dimension of x. Nothing says which ones the chip's top-k or argmax gives for NaNs."""
        return indices.long().clamp(0, x.shape[-1] - 1)

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        """float32 x (..., size) over its root mean square, times gain (size,)."""
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon) * gain


class HostOps(Ops):
    """For tensors on the host, where writing in place and branching are allowed."""

    writes_in_place = True
    has_linear_topk = True

    def put(self, state: Tensor, indices: tuple[Tensor, ...], values: Tensor) -> Tensor:
        return state.index_put_(indices, values)

    def cumsum(self, x: Tensor) -> Tensor:
        return x.cumsum(-1)

    def attention_within(self, query: Tensor, key: Tensor, value: Tensor, count: Tensor, scale: float) -> Tensor:
        real = slice(int(count))
        return F.scaled_dot_product_attention(query, key[:, :, real], value[:, :, real], scale=scale).transpose(1, 2)

    def only_if(self, needed: Tensor, compute: Callable[[], Tensor], otherwise: Tensor) -> Tensor:
        return compute() if needed.any() else otherwise

    def copy_slot(self, state: Tensor, copy: SlotCopy, position_dim: int) -> Tensor:
        source = int(copy.source)
        destination = int(copy.destination)
        length = int(copy.length)
        if destination != source:
            whole_blocks = state.narrow(position_dim, 0, min(length + -length % ALIGNMENT, state.shape[position_dim]))
            whole_blocks[destination] = whole_blocks[source]
        return state
