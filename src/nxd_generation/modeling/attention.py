"""The attention function through which transformers' layers reach our cache."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from ..compat import attention_scale
from ..ops import AttentionParams, NewTokens, Placement, Runs, fill
from .state import KVCache

IMPLEMENTATION = "nxd_static"

# Keywords that models hand to every attention function, and that transformers' eager attention does not read either.
# There a window comes through the mask; here it comes from the model's family.
_IGNORED_KEYWORDS = {"position_ids", "cache_position", "sliding_window", "return_dict", "output_hidden_states"}


class ForwardContext:
    """What one decoder's layers share during a forward pass. Not every model passes keywords down to them."""

    runs: Runs  # during a pass of a model with recurrent layers

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.last: Tensor | None = None  # (batch,), the only column whose logits are wanted
        self.final: Tensor | None = None  # (batch, width, size), the last layer's output after its norm
        self.hidden: Tensor | None = None  # the columns of that which the head scored
        self.attentions: list[Tensor] | None = None  # each layer's weights, if they are wanted
        self._placements: dict[tuple[int, int], Placement] = {}  # by window and ring
        vars(self).pop("runs", None)

    def start(self, at: Placement, last: Tensor | None = None, keeps_attentions: bool = False) -> None:
        self.last = last
        self.attentions = [] if keeps_attentions else None
        self._placements = {(0, 0): at}

    @property
    def is_packed(self) -> bool:
        return self._placements[0, 0].is_packed

    def note_weights(self, query: Tensor, cache: KVCache, at: Placement, params: AttentionParams) -> None:
        """query: (batch, heads, width, dim), whose own keys are in the cache by now."""
        if self.attentions is not None:
            self.attentions.append(cache.ops.attention_weights(query, cache.keys, at, params))

    def placement(self, window: int, ring: int) -> Placement:
        if (window, ring) not in self._placements:
            self._placements[window, ring] = self._placements[0, 0].for_layer(window, ring)
        return self._placements[window, ring]


class CachedAttention(nn.Module):
    """Attends to a layer's cache and its new keys and values, and caches those. A `window` of 0 means none."""

    def __init__(self, cache: KVCache, context: ForwardContext, window: int) -> None:
        super().__init__()
        self.cache = cache
        self.context = context
        self.window = window

    def forward(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """query: (batch, heads, width, dim). key, value: (batch, kv_heads, width, dim)."""
        cache = self.cache
        at = self.context.placement(self.window, cache.ring)
        if cache.ops.writes_in_place:
            cache.write(key, value, at)
            mixed = cache.ops.attention(query, cache.keys, cache.values, at, params)
        else:
            if query.shape[2] > 1 or at.is_packed:
                value = fill(value, at.is_real[:, None, :, None])  # a weight of 0 would not hide a NaN in the padding
            key, value = key.to(cache.keys.dtype), value.to(cache.values.dtype)  # as later calls will see them
            # Reading the cache as it was, a compiler need not wait for the write.
            mixed = cache.ops.attention(query, cache.keys, cache.values, at, params, NewTokens(key, value))
            cache.write(key, value, at)
        self.context.note_weights(query, cache, at, params)
        return mixed


class SharedAttention(nn.Module):
    """A layer with no keys and values of its own, which attends to another layer's cache."""

    def __init__(self, cache: KVCache, context: ForwardContext, window: int) -> None:
        super().__init__()
        self._cache = (cache,)  # in a tuple, so that the state keeps one name
        self.context = context
        self.window = window

    @property
    def cache(self) -> KVCache:
        return self._cache[0]

    def forward(self, query: Tensor, key: Any, value: Any, params: AttentionParams) -> Tensor:
        cache = self.cache
        at = self.context.placement(self.window, cache.ring)
        self.context.note_weights(query, cache, at, params)
        return cache.ops.attention(query, cache.keys, cache.values, at, params)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Causal attention in transformers' signature. It refuses whatever it would otherwise leave out of the result."""
    unsupported = [name for name, given in keywords.items() if _is_set(given) and name not in _IGNORED_KEYWORDS]
    if attention_mask is not None:
        unsupported.append("attention_mask")
    if dropout:
        unsupported.append("dropout")
    if is_causal is False and query.shape[2] > 1:  # a lone query has nothing after it to hide
        unsupported.append("is_causal=False")
    if unsupported:
        names = ", ".join(f"`{name}`" for name in unsupported)
        raise ValueError(
            f"{type(module).__name__} passes {names} to its attention function, which static attention cannot apply. "
            "Run this model with transformers."
        )
    params = AttentionParams(attention_scale(module, scaling), softcap or 0.0, s_aux)
    return module.cached_attention(query, key, value, params), None


def _is_set(keyword: Any) -> bool:
    return keyword is not None and keyword is not False


# With no mask function registered under this name, the model builds no mask.
AttentionInterface.register(IMPLEMENTATION, _attend)
