"""The adaptation pass for decoder-only models."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import prepare_hybrid
from ..config import NxDNeuronConfig
from ..ops import Placement
from .attention import CachedAttention, SharedAttention
from .checkpoint import Checkpoint
from .decoder import Decoder, DecoderOutput
from .experts import Mixture, find_mixture
from .families import UNLISTED, recurrent_layers
from .layers import Embedding, FusedProjection, Linear, Rotary, SplitNorm, frozen
from .recurrent import MIXERS, Place, SavedPositions
from .sharding import Part, Source, split, split_heads
from .state import KVCache

PLAIN_CALL = {"use_cache": False, "output_attentions": False, "output_hidden_states": False, "return_dict": True}


class CausalDecoder(Decoder):
    """A decoder-only model. transformers' own `forward` runs, with our attention function."""

    def _adapt(self, checkpoint: Checkpoint, shapes: NxDNeuronConfig) -> None:
        self.caches: dict[str | None, KVCache] = {}  # by type of layer, the last that has one
        self._adapt_per_layer_table()
        if self.family.mixer:
            prepare_hybrid(self.model.model)
        self._adapt_positions()
        recurrent = recurrent_layers(self.config)
        self.saved_positions = SavedPositions(self.ops, shapes) if recurrent else None
        for index in range(self.config.num_hidden_layers):
            if index in recurrent:
                self._adapt_mixer(index, shapes)
            else:
                self._adapt_attention(index, shapes)
            self._adapt_mlp(index)

    def _adapt_per_layer_table(self) -> None:
        has_layer_inputs = getattr(self.config, "hidden_size_per_layer_input", 0)
        self.per_layer_table = self.family.per_layer_table if has_layer_inputs else None
        if self.per_layer_table:
            self._replace(self.per_layer_table, Embedding, rows=self.vocab_rows)

    def _adapt_positions(self) -> None:
        if self.family.position_table:
            self._replace(self.family.position_table, Embedding)
        for path, module in list(self.model.named_modules()):
            if type(module).__name__.endswith("RotaryEmbedding"):
                self.model.set_submodule(path, Rotary(module))

    def _adapt_mixer(self, index: int, shapes: NxDNeuronConfig) -> None:
        path = f"{self.family.layers}.{index}.{self.family.mixer}"
        place = Place(path, self.model.get_submodule(path), self.ops, self.rank, shapes, self.context)
        self.model.set_submodule(path, MIXERS[self.config.model_type](place))

    def _adapt_attention(self, index: int, shapes: NxDNeuronConfig) -> None:
        family = self.family
        prefix = f"{family.layers}.{index}."
        attention = self.model.get_submodule(prefix + family.attention)
        for name, _ in list(attention.named_buffers(recurse=False)):  # GPT-2's own masks, which would pass for state
            setattr(attention, name, None)
        dim = getattr(attention, "head_dim", None) or attention.head_size
        own_kv_heads = self._shard_heads(attention, prefix, dim)

        window = family.window(self.config, index)
        layer_type = getattr(attention, "layer_type", None)
        if getattr(attention, "is_kv_shared_layer", False):
            attention.cached_attention = self._share_cache(layer_type, window)
            self.idle_weights += [f"{prefix}self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
        else:
            self.caches[layer_type] = KVCache(self.ops, shapes, own_kv_heads, dim, self.cache_dtype, window)
            attention.cached_attention = CachedAttention(self.caches[layer_type], self.context, window)
        if family.mixer:  # Granite 4's attention takes a `view` of the result
            attention.cached_attention.register_forward_hook(lambda module, inputs, mixed: mixed.contiguous())

    def _shard_heads(self, attention: Any, prefix: str, dim: int) -> int:
        """Cut one layer's projections, norms and sinks down to this rank's heads. Gives how many KV heads it has."""
        family = self.family
        heads = self.config.num_attention_heads
        kv_heads = heads // getattr(attention, "num_key_value_groups", 1)
        own_heads, own_kv_heads = split_heads(heads, kv_heads, self.ops.degree, self.rank)
        self.heads = own_heads.size
        self.all_kv_heads = kv_heads
        queries = own_heads.times(dim)
        keys = own_kv_heads.times(dim)

        if family.qkv_by_head:
            if self.ops.degree > heads:
                raise ValueError(f"`tp_degree` is {self.ops.degree}, but this model has only {heads} heads. Lower it.")
            self._replace(prefix + family.qkv[0], Linear, outputs=queries.times(3))
        elif len(family.qkv) == 1:
            parts = [queries, keys.shifted(heads * dim), keys.shifted((heads + kv_heads) * dim)]
            self._unfuse(prefix + family.qkv[0], parts)
        else:
            parts = [queries.times(2) if family.has_gated_queries else queries, keys, keys]
            for name, part in zip(family.qkv, parts, strict=True):
                if getattr(attention, name.rpartition(".")[2], None) is not None:
                    self._replace(prefix + name, Linear, outputs=part)
        self._replace(prefix + family.attention_output, Linear, inputs=queries)
        if family.norms_across_heads:
            query_norm, key_norm = family.norms_across_heads
            self._replace(prefix + query_norm, SplitNorm, part=queries, replicas=1)
            self._replace(prefix + key_norm, SplitNorm, part=keys, replicas=max(1, self.ops.degree // kv_heads))
        if hasattr(attention, "sinks"):
            attention.sources = {"sinks": Source(f"{prefix}{family.attention}.sinks", (heads,), own_heads)}
            attention.sinks = frozen(torch.empty(own_heads.size, device="meta"))
        return own_kv_heads.size

    def _adapt_mlp(self, index: int) -> None:
        family = self.family
        prefix = f"{family.layers}.{index}."
        mixture = find_mixture(self.model.get_submodule(f"{family.layers}.{index}"))
        if mixture and family is not UNLISTED:
            self.model.set_submodule(prefix + mixture, Mixture(self.ops, prefix, self.config, self.rank))
            if not family.has_shared_mlp:
                return
        last = self.model.get_submodule(prefix + family.mlp_output)
        size = last.in_features if isinstance(last, nn.Linear) else last.nx
        inner = split(size, self.ops.degree, self.rank)
        if family.is_gate_fused:
            self._unfuse(prefix + family.mlp_inputs[0], [inner, inner.shifted(size)])
        elif family is not UNLISTED:  # which runs on one rank, with whatever projections it has
            for name in family.mlp_inputs:
                self._replace(prefix + name, Linear, outputs=inner)
        self._replace(prefix + family.mlp_output, Linear, inputs=inner)

    def _share_cache(self, layer_type: str | None, window: int) -> SharedAttention:
        return SharedAttention(self.caches[layer_type], self.context, window)

    def _unfuse(self, name: str, parts: list[Part]) -> None:
        original = self.model.get_submodule(name)
        self.model.set_submodule(name, FusedProjection(Linear(self.ops, name, original, part) for part in parts))

    @contextlib.contextmanager
    def first_layers(self, count: int) -> Iterator[None]:
        """The model is this decoder's own copy, so nobody else sees that."""
        layers = self.model.get_submodule(self.family.layers)
        self.model.set_submodule(self.family.layers, layers[:count])
        try:
            yield
        finally:
            self.model.set_submodule(self.family.layers, layers)

    def _run(self, tokens: Tensor, at: Placement, embeds: Tensor | None, keeps_hidden_states: bool) -> DecoderOutput:
        # Given ids, GPT-2 would read their values to warn about padding.
        inputs = {
            "inputs_embeds": self.embed(tokens) if embeds is None else embeds.to(self.dtype),
            "position_ids": at.rotary_positions,
        }
        if self.per_layer_table:
            vectors = self.model.get_submodule(self.per_layer_table)(tokens, self.vocabulary(tokens.device))
            inputs["per_layer_inputs"] = vectors.reshape(*tokens.shape, self.config.num_hidden_layers, -1)
        if self.saved_positions is not None:
            self.context.runs = self.saved_positions.start(at)
        output = self.model(**inputs, **PLAIN_CALL | {"output_hidden_states": keeps_hidden_states})
        return self._output(output.logits, output.hidden_states if keeps_hidden_states else None)
