"""The KV cache, and the attention function through which transformers' layers reach it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ..compat import attention_scale
from ..ops import ALIGNMENT, Ops, Placement, Scoring

IMPLEMENTATION = "nxd_static"


def cache_length(sequence_length: int) -> int:
    """Positions in a slot: the sequence in whole blocks, then a spare block that takes the padding's writes."""
    return sequence_length + -sequence_length % ALIGNMENT + ALIGNMENT


@dataclass
class Call:
    """What one decoder's layers share during a forward pass. Not every model passes keywords down to them."""

    placement: Placement | None = None
    last: Tensor | None = None  # (batch,), the only column whose logits are wanted
    hidden: Tensor | None = None  # what the head was given


class CachedAttention(nn.Module):
    """One layer's keys and values, addressed by (slot, position)."""

    keys: Tensor
    values: Tensor

    def __init__(self, ops: Ops, call: Call, shape: tuple[int, ...], dtype: torch.dtype, window: int) -> None:
        super().__init__()
        self.ops, self.call, self.window = ops, call, window
        self.register_buffer("keys", torch.empty(shape, dtype=dtype, device="meta"))
        self.register_buffer("values", torch.empty(shape, dtype=dtype, device="meta"))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """query: (batch, heads, width, dim). key, value: (batch, kv_heads, width, dim)."""
        at = self.call.placement
        assert at is not None
        self.keys, self.values = self.ops.write_cache(self.keys, self.values, key, value, at)
        return self.ops.attention(query, self.keys, self.values, at, scoring, self.window)


class SharedAttention(nn.Module):
    """A layer with no keys and values of its own, which reads those of `owner`."""

    def __init__(self, owner: CachedAttention, call: Call, window: int) -> None:
        super().__init__()
        self._owner, self.call, self.window = (owner,), call, window  # in a tuple, so that the state keeps one name

    def forward(self, query: Tensor, key: Any, value: Any, scoring: Scoring) -> Tensor:
        (owner,), at = self._owner, self.call.placement
        assert at is not None
        return owner.ops.attention(query, owner.keys, owner.values, at, scoring, self.window)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scaling: float | None = None, **more: Any
) -> tuple[Tensor, None]:
    scoring = Scoring(attention_scale(module, scaling), more.get("softcap") or 0.0, more.get("s_aux"))
    return module.cached_attention(query, key, value, scoring), None


# With no mask function registered under this name, the model builds no mask.
AttentionInterface.register(IMPLEMENTATION, _attend)
