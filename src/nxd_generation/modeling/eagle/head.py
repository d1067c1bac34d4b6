"""The head: transformers' Llama or Qwen3 layer, whose attention reads a token and a state side by side."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from ...config import NxDNeuronConfig
from ...ops import Placement, at_least, fill
from ..causal import CausalDecoder
from ..checkpoint import Checkpoint
from ..decoder import DecoderOutput
from ..families import Family
from ..layers import Embedding, Linear
from .config import attention_window, tapped_layers
from .state import TargetStates
from .taps import Taps
from .vocabulary import VocabularyMap


class EagleHead(CausalDecoder):
    """Drafts for `target`. Entry i of its cache is made from the target's state at i and the token at i + 1.

    Every pass of the target ends by caching its tokens here too, so the head is never behind. That needs only the keys
    and values, since nothing else of a single layer is kept. Its own `vocabulary` is the reduced one.
    """

    def __init__(self, checkpoint: Checkpoint, shapes: NxDNeuronConfig, target: CausalDecoder) -> None:
        self._target = (target,)  # in a tuple, so that its weights keep one name
        self._tapped = tapped_layers(checkpoint.config, target.config)
        super().__init__(checkpoint, shapes, target.ops, target.rank, target.dtype, checkpoint.config.draft_vocab_size)
        self.target_states = TargetStates(self.ops, shapes, self.config.hidden_size, self.dtype)
        Taps(target, self._tapped, self._follow)

    @property
    def target(self) -> CausalDecoder:
        return self._target[0]

    @property
    def layer(self) -> Any:
        return self.model.model.layers[0]

    def _adapt_vocabulary(self, checkpoint: Checkpoint, copies_tied_head: bool) -> None:
        """It scores its own tokens, and is fed the target's."""
        config = self.config
        inner = self.model.model
        original = inner.embed_tokens
        self.model.lm_head = nn.Linear(config.hidden_size, self.vocab_size, bias=False, device="meta")
        super()._adapt_vocabulary(checkpoint, copies_tied_head)
        rows = self.target.vocab_rows
        inner.embed_tokens = None
        if config.has_embeddings:
            inner.embed_tokens = Embedding(self.ops, self.family.embedding, original, rows)
        is_reduced = self.vocab_size < config.vocab_size
        inner.vocabulary_map = VocabularyMap(config.vocab_size, rows) if is_reduced else None
        if not is_reduced:
            self.vocab_offset = None  # the target's serves, and Neuron wants no weight that goes unread

    def _adapt(self, checkpoint: Checkpoint, shapes: NxDNeuronConfig) -> None:
        with torch.device("meta"):
            self._add_own_layers()
        self.family = Family()  # it has no window, so the cache is no ring, and never limits a rewind
        super()._adapt(checkpoint, shapes)
        self.layer.self_attn.cached_attention.window = attention_window(self.config)

    def _add_own_layers(self) -> None:
        config = self.config
        inner = self.model.model
        count = len(self._tapped)

        def norm(size: int) -> nn.Module:
            return type(inner.norm)(size, config.rms_norm_eps)

        inner.input_norm = norm(count * config.target_hidden_size) if config.norm_before_fc else None
        inner.fc_norm = nn.ModuleList(norm(config.target_hidden_size) for _ in range(count * config.fc_norm))
        inner.fc = nn.Linear(count * config.target_hidden_size, config.hidden_size, bias=False)
        self.layer.hidden_norm = norm(config.hidden_size)
        for name in self.family.qkv:
            narrow = self.layer.get_submodule(name)
            wide = nn.Linear(2 * config.hidden_size, narrow.out_features, bias=narrow.bias is not None)
            self.layer.set_submodule(name, wide)

    @property
    def combiners(self) -> list[nn.Module]:
        """The layers that make one state of the target's. They run with the target, and not in a draft's steps."""
        inner = self.model.model
        return [module for module in (inner.input_norm, inner.fc_norm, inner.fc) if module is not None]

    def dense_linears(self) -> list[Linear]:
        return [linear for linear in super().dense_linears() if linear not in self.combiners]

    @property
    def table(self) -> Embedding:
        """Where it looks tokens up."""
        return self.model.model.embed_tokens or self.target.model.get_submodule(self.target.family.embedding)

    def state_before(self, at: Placement) -> Tensor:
        """The target's state (batch, width, size) before each token."""
        return self.target_states.read(self._pairs(at))

    def predict(self, tokens: Tensor, hidden: Tensor, at: Placement) -> DecoderOutput:
        """One step from tokens (batch, 1) and the state (batch, 1, size) before them: logits, and the next state."""
        layer = self.layer
        inner = self.model.model
        pairs = self._pairs(at)
        joined, residual = self._join(self._embed(tokens), hidden)
        angles = inner.rotary_emb(hidden, pairs.positions)
        self.context.start(pairs)
        try:
            hidden = residual + layer.self_attn(joined, position_embeddings=angles, attention_mask=None)[0]
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            normed = inner.norm(hidden)
            logits = self.model.lm_head(normed).float()
        finally:
            self.context.clear()
        if inner.vocabulary_map is not None:
            logits = inner.vocabulary_map(self.vocabulary(logits.device).join(logits))
        return DecoderOutput(self.target._mask_padding(logits), normed if self.config.norm_output else hidden)

    def _follow(self, tokens: Tensor, at: Placement, states: list[Tensor]) -> None:
        """Cache the tokens of a pass of the target, over whatever a draft left at their positions."""
        attention = self.layer.self_attn
        self.target_states.write(self._combine(states), at)
        pairs = self._pairs(at)
        embeds = self._embed(at_least(tokens, 0))  # a prompt without ids has -1, and never drafts
        joined, _ = self._join(embeds, self.target_states.read(pairs))
        key, value = (
            each(joined).unflatten(-1, (-1, attention.head_dim)) for each in (attention.k_proj, attention.v_proj)
        )
        key = (attention.k_norm(key) if hasattr(attention, "k_norm") else key).transpose(1, 2)
        _, key = apply_rotary_pos_emb(key, key, *self.model.model.rotary_emb(key, pairs.positions))
        attention.cached_attention.cache.write(key, value.transpose(1, 2), pairs)

    def _pairs(self, at: Placement) -> Placement:
        """The same tokens in this cache, one position earlier. A sequence's first has no state before it."""
        is_real = at.is_real & (at.positions > 0)
        positions = fill(at.positions - 1, is_real)
        entries = fill(positions, is_real, self.shapes.sequence_length)
        return replace(
            at,
            positions=positions,
            rotary_positions=positions,
            write_positions=entries,
            is_real=is_real,
            is_first=False,
        )

    def _combine(self, states: list[Tensor]) -> Tensor:
        """The tapped layers' (batch, width, target's size) as one (batch, width, size)."""
        inner = self.model.model
        if inner.fc_norm:
            states = [norm(each) for norm, each in zip(inner.fc_norm, states, strict=True)]
        joined = torch.cat(states, -1)
        return inner.fc(joined if inner.input_norm is None else inner.input_norm(joined))

    def _embed(self, tokens: Tensor) -> Tensor:
        """Heads are trained on the table's own rows, without a family's scale."""
        table = self.table
        vectors = table(tokens, self.target.vocabulary(tokens.device))
        return vectors if table.scale == 1 else vectors / table.scale

    def _join(self, embeds: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """What attention reads (batch, width, 2 * size), and the residual."""
        normed = self.layer.hidden_norm(hidden)
        joined = torch.cat([self.layer.input_layernorm(embeds), normed], -1)
        return joined, normed if self.config.norm_before_residual else hidden
