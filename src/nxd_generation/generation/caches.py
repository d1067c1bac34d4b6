"""`past_key_values`: the handle that generate() returns, and a transformers cache that it is given."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from transformers import Cache

from ..client.engines import graph_runner_of, is_compiled
from ..modeling.families import recurrent_layers
from ..modeling.state import KVCache
from ..requests.options import Options
from .inputs import Inputs

NAMES = ("past_key_values", "cache")  # in transformers 4.57, and in 5


@dataclass(frozen=True)
class CacheHandle:
    """Passed back, it lets a call start from whatever the slots still hold. It holds no tensor and no slot."""

    length: int

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """As in transformers, one less than the width of `sequences`."""
        return self.length


def pop_cache(keywords: dict[str, Any], generation_config: Any, input_ids: Any) -> Cache | None:
    """Take the cache out of generate()'s keywords. One without contents becomes `prefix_reuse`.

    `input_ids` are those that the cache is for, if the call has them.
    """
    given = [cache for cache in (keywords.pop(name, None) for name in NAMES) if cache is not None]
    if not given:
        return None
    if len(given) > 1:
        raise ValueError("Pass `past_key_values` or its alias `cache`, not both.")
    (cache,) = given
    if not isinstance(cache, CacheHandle | Cache):
        raise ValueError(
            f"`past_key_values` must be that of an earlier output, or a transformers Cache; got {type(cache).__name__}."
        )
    if isinstance(cache, Cache) and cache.get_seq_length():
        return cache
    if isinstance(input_ids, Tensor) and input_ids.ndim and input_ids.shape[-1] < cache.get_seq_length():
        warnings.warn(
            "`input_ids` are shorter than what `past_key_values` was made from. They are taken as the whole sequence: "
            "to continue it, pass its earlier tokens too.",
            stacklevel=3,
        )
    if keywords.get("num_beams", getattr(generation_config, "num_beams", 1)) in (None, 1):  # beams start afresh
        keywords.setdefault("prefix_reuse", True)
    return None


def with_cache(model: Any, inputs: Inputs, cache: Cache, options: Options) -> Inputs:
    """`inputs`, where each prompt starts from its row of the cache, without the padding."""
    _check_model(model, options.num_beams)
    for name in filter(options.is_on, ("output_hidden_states", "output_attentions")):
        raise _refusal(f"`{name}`, which it does not hold for its own positions")
    length = int(cache.get_seq_length())
    rows, width = inputs.input_ids.shape
    if length > width:
        raise ValueError(
            f"`past_key_values` holds {length} positions, and `input_ids` only {width}. Pass the whole sequence."
        )
    layers = _read_layers(model, cache, rows, length)
    prompts = []
    for index, prompt in enumerate(inputs.prompts):
        # The last token is always fed, since that gives the next one's logits.
        columns = inputs.mask[index, :length].nonzero()[: len(prompt.tokens) - 1, 0]
        past = [(keys[index][:, columns], values[index][:, columns]) for keys, values in layers]
        prompts.append(replace(prompt, past=past if len(columns) else ()))
    return inputs._replace(prompts=prompts)


def _check_model(model: Any, num_beams: int) -> None:
    if not is_compiled(model):
        raise _refusal("a `forward` of your own")
    backend = graph_runner_of(model).backend
    if not backend.can_write_slots:
        raise _refusal(f"the `{backend.name}` back end, whose slots the host cannot write")
    if backend.num_ranks > 1:
        raise _refusal("tensor parallelism")
    if backend.blueprint.encoder_length:
        raise _refusal("an encoder-decoder model")
    if backend.blueprint.vision is not None:
        raise _refusal("a vision tower")
    if recurrent_layers(backend.blueprint.checkpoint.config):
        raise _refusal("a model with recurrent layers")
    if backend.blueprint.has_eagle_head:
        raise _refusal("an EAGLE-3 head, which needs the hidden states of those positions")
    if num_beams > 1:
        raise _refusal("`num_beams`")


def _read_layers(model: Any, cache: Cache, rows: int, length: int) -> list[tuple[Tensor, Tensor]]:
    """Each layer's keys and values (rows, kv_heads, length, dim)."""
    states = graph_runner_of(model).backend.meta_model.slot_states(include_draft=False)
    ours = [state for state in states if isinstance(state, KVCache)]
    theirs = [layer for layer in cache.layers if layer.keys is not None and layer.keys.numel()]
    if len(theirs) != len(ours):
        raise ValueError(f"`past_key_values` has {len(theirs)} layers, and this model caches {len(ours)}.")
    layers = []
    for own, layer in zip(ours, theirs, strict=True):
        if own.window and (layer.keys.shape[2] < length or 0 < own.ring < length):
            raise _refusal("a sliding window that has moved on")
        keys, values = (each[:, :, :length].detach().cpu() for each in (layer.keys, layer.values))
        shape = (rows, own.keys.shape[1], length, own.values.shape[3])
        if keys.shape != shape:
            raise ValueError(f"`past_key_values` must have keys of shape {shape}; got {tuple(keys.shape)}.")
        if not (keys.isfinite().all() and values.isfinite().all()):
            raise ValueError("`past_key_values` holds a NaN or an infinity.")
        layers.append((keys, values))
    return layers


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"A transformers cache in `past_key_values` cannot be used with {what}. Leave it out, and the whole of "
        "`input_ids` is prefilled. To continue a call of this model, pass that call's `past_key_values`."
    )
