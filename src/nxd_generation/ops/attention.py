"""Attention over a cache, in static shapes."""

from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .placement import Placement
from .tensors import MASKED, fill


class RelativeBias:
    """T5's bias on the scores, by the distance from query to key. One call's layers share it.

    table: (heads, 2 * reach + 1), for the distances from -reach to reach. Longer ones count as those.
    """

    def __init__(self, table: Tensor, at: Placement) -> None:
        self.table = table
        self._at = at

    @cached_property
    def on_cache(self) -> Tensor:
        """(batch, heads, width, context)"""
        return self._between(torch.arange(self._at.context, device=self.table.device))

    @cached_property
    def on_new_tokens(self) -> Tensor:
        """(batch, heads, width, width)"""
        return self._between(self._at.rotary_positions[:, None])

    def _between(self, key_positions: Tensor) -> Tensor:
        reach = self.table.shape[1] // 2
        distances = (key_positions - self._at.rotary_positions[..., None]).clamp(-reach, reach)
        return F.embedding(distances + reach, self.table.T).permute(0, 3, 1, 2).float()


class AttentionParams(NamedTuple):
    """How the products of queries and keys become attention's weights."""

    scale: float
    softcap: float = 0.0  # 0 is off
    sinks: Tensor | None = None  # (heads,), scores that take weight and add no value
    bias: RelativeBias | None = None


class NewTokens(NamedTuple):
    """A call's own keys and values, which the cache does not hold yet. Each is (batch, kv_heads, width, dim)."""

    keys: Tensor
    values: Tensor


class _Part(NamedTuple):
    keys: Tensor  # (batch, kv_heads, length, dim)
    values: Tensor
    visible: Tensor  # (batch or 1, width or 1, length)
    bias: Tensor | None  # (batch, heads, width, length)


def attend(
    query: Tensor, keys: Tensor, values: Tensor, at: Placement, params: AttentionParams, new: NewTokens | None
) -> Tensor:
    """See `Ops.attention`. The cache and the new tokens share a softmax, and are never joined in memory."""
    if not at.is_packed:
        return _mix(query, _parts(keys, values, at, params.bias, new), params)
    if new is None:
        return _attend_by_slot(query, keys, values, at, params)
    assert at.is_first, "reading the cache would gather a whole slot for each token"
    one_row = _Part(new.keys.transpose(0, 2), new.values.transpose(0, 2), at.visible_in_call, bias=None)
    return _mix(query.transpose(0, 2), [one_row], params).transpose(0, 1)


def attend_within(query: Tensor, key: Tensor, value: Tensor, count: Tensor, scale: float) -> Tensor:
    """See `Ops.attention_within`."""
    visible = torch.arange(key.shape[2], device=key.device) < count[:, None, None]
    return _mix(query, [_Part(key, value, visible, bias=None)], AttentionParams(scale))


def _attend_by_slot(query: Tensor, keys: Tensor, values: Tensor, at: Placement, params: AttentionParams) -> Tensor:
    """A packed call, one slot's tokens at a time. This reads values, so it is only for tensors on the host."""
    mixed = []
    start = 0
    for count in at.slots.unique_consecutive(return_counts=True)[1].tolist():
        chunk = at.as_one_row(start, start + count)
        chunk = replace(chunk, context=min(chunk.context, int(chunk.positions.max()) + 1))
        mixed.append(attend(query[start : start + count].transpose(0, 2), keys, values, chunk, params, new=None))
        start += count
    return torch.cat(mixed, 1).transpose(0, 1)


def _mix(query: Tensor, parts: list[_Part], params: AttentionParams) -> Tensor:
    weights = _weigh(query, parts, params)
    mixed = [
        own.to(query.dtype).flatten(2, 3) @ part.values.to(query.dtype)
        for own, part in zip(weights, parts, strict=True)
    ]
    return reduce(torch.add, mixed).reshape(query.shape).transpose(1, 2)


def attention_weights(query: Tensor, keys: Tensor, at: Placement, params: AttentionParams) -> Tensor:
    """See `Ops.attention_weights`."""
    (weights,) = _weigh(query, _parts(keys, keys, at, params.bias, new=None), params)
    return weights.flatten(1, 2)


def _parts(
    keys: Tensor, values: Tensor, at: Placement, bias: RelativeBias | None, new: NewTokens | None
) -> list[_Part]:
    parts = []
    if new is None or not at.is_first:
        visible = at.visible_after_write if new is None else at.visible_before_write
        parts.append(_Part(at.read(keys, 2), at.read(values, 2), visible, bias.on_cache if bias else None))
    if new is not None:
        parts.append(_Part(new.keys, new.values, at.visible_in_call, bias.on_new_tokens if bias else None))
    return parts


def _weigh(query: Tensor, parts: list[_Part], params: AttentionParams) -> list[Tensor]:
    """Each part's float32 weights (batch, kv_heads, group, width, length)."""
    batch, _, width, dim = query.shape
    kv_heads = parts[0].keys.shape[1]
    # The heads of a group become extra rows, so that no key is repeated.
    rows = query.reshape(batch, kv_heads, -1, dim)
    scores = [_score(rows, part, width, params) for part in parts]
    if params.sinks is not None:
        scores.append(params.sinks.float().reshape(1, kv_heads, -1, 1, 1))
    return _softmax(scores)[: len(parts)]


def _score(rows: Tensor, part: _Part, width: int, params: AttentionParams) -> Tensor:
    """rows (batch, kv_heads, group * width, dim) to masked float32 scores (batch, kv_heads, group, width, length)."""
    scores = (rows @ part.keys.to(rows.dtype).transpose(2, 3)).float().unflatten(2, (-1, width)) * params.scale
    if params.softcap:
        scores = (scores / params.softcap).tanh() * params.softcap
    if part.bias is not None:
        scores = scores + part.bias.reshape(scores.shape)
    return fill(scores, part.visible[:, None, None], MASKED)


def _softmax(scores: list[Tensor]) -> list[Tensor]:
    """One softmax over the last dimensions of all, without the copy that joining them would take."""
    if len(scores) == 1:
        return [scores[0].softmax(-1)]
    peak = reduce(torch.maximum, [each.amax(-1, keepdim=True) for each in scores])
    weights = [(each - peak).exp() for each in scores]
    total = reduce(torch.add, [each.sum(-1, keepdim=True) for each in weights])
    return [each / total for each in weights]
