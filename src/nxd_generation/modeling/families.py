"""The architectures that are shown to be right, and the little that differs between them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    PretrainedConfig,
)

from ..compat import scales_decoder_outputs
from .vision.configs import has_tower, text_part

# Heads that predict several tokens from a target's state. They cannot run alone.
PREDICTORS = ("gemma4_assistant", "gemma4_unified_assistant")
# Of these, only the text model runs.
MULTIMODAL = ("gemma4", "gemma4_unified")
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")  # in `layer_types`


def _no_window(config: PretrainedConfig, layer: int) -> int:
    return 0


def _window_everywhere(config: PretrainedConfig, layer: int) -> int:
    return config.sliding_window or 0


def _window_by_layer_type(config: PretrainedConfig, layer: int) -> int:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else 0


def _window_guessed(config: PretrainedConfig, layer: int) -> int:
    if getattr(config, "layer_types", None):
        return _window_by_layer_type(config, layer)
    return getattr(config, "sliding_window", 0) or 0


@dataclass(frozen=True)
class Family:
    """Where a decoder keeps its parts. Paths below `layers` are relative to one layer."""

    layers: str = "model.layers"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one fused projection
    qkv_by_head: bool = False  # a fused one has each head's three parts together, not all queries first
    norms_across_heads: tuple[str, ...] = ()  # of the queries and the keys
    has_gated_queries: bool = False  # the projection gives each head's query, then a gate for its output
    attention_output: str = "self_attn.o_proj"
    mixer: str | None = None  # what a recurrent layer has in place of attention
    mlp_inputs: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    is_gate_fused: bool = False  # the one input projection has the gate, then the rest
    mlp_output: str = "mlp.down_proj"
    has_shared_mlp: bool = False  # a layer with a mixture has the MLP too
    embedding: str = "model.embed_tokens"
    embedding_aliases: tuple[str, ...] = ()  # other places that share it, and that a checkpoint may store it under
    head: str = "lm_head"  # in a checkpoint
    position_table: str | None = None
    per_layer_table: str | None = None  # token embeddings for each layer, if the config asks for them
    norm_offset: int = 0  # what its RMS norms add to their weights
    window: Callable[[PretrainedConfig, int], int] = _no_window  # a layer's sliding window, or 0
    transposed: str | None = None  # matrices with this in their name are stored as (in, out)

    def is_transposed(self, name: str) -> bool:
        return self.transposed is not None and self.transposed in name


_QWEN_HYBRID = Family(mixer="linear_attn", has_gated_queries=True, norm_offset=1)
FAMILIES = {
    "llama": Family(),
    "granite": Family(),
    "mistral": Family(window=_window_everywhere),
    "ministral": Family(window=_window_by_layer_type),
    "qwen2": Family(window=_window_by_layer_type),
    "qwen3": Family(window=_window_by_layer_type),
    "smollm3": Family(window=_window_by_layer_type),
    "phi3": Family(
        qkv=("self_attn.qkv_proj",), mlp_inputs=("mlp.gate_up_proj",), is_gate_fused=True, window=_window_everywhere
    ),
    "olmo2": Family(norms_across_heads=("self_attn.q_norm", "self_attn.k_norm")),
    "mixtral": Family(window=_window_everywhere),
    "qwen3_moe": Family(window=_window_everywhere),
    "gpt_oss": Family(window=_window_by_layer_type, transposed=".experts."),
    "gemma2": Family(window=_window_by_layer_type, norm_offset=1),
    "gemma3_text": Family(window=_window_by_layer_type, norm_offset=1),
    "gemma4_text": Family(window=_window_by_layer_type, per_layer_table="model.embed_tokens_per_layer"),
    "gemma4_unified_text": Family(window=_window_by_layer_type),
    "gpt2": Family(
        layers="transformer.h",
        attention="attn",
        qkv=("attn.c_attn",),
        attention_output="attn.c_proj",
        mlp_inputs=("mlp.c_fc",),
        mlp_output="mlp.c_proj",
        embedding="transformer.wte",
        position_table="transformer.wpe",
        transposed=".c_",
    ),
    "gpt_neox": Family(
        layers="gpt_neox.layers",
        attention="attention",
        qkv=("attention.query_key_value",),
        qkv_by_head=True,
        attention_output="attention.dense",
        mlp_inputs=("mlp.dense_h_to_4h",),
        mlp_output="mlp.dense_4h_to_h",
        embedding="gpt_neox.embed_in",
        head="embed_out",
    ),
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_5_text": _QWEN_HYBRID,
    "qwen3_5_moe_text": _QWEN_HYBRID,
    "granitemoehybrid": Family(
        mixer="mamba",
        mlp_inputs=("shared_mlp.input_linear",),
        is_gate_fused=True,
        mlp_output="shared_mlp.output_linear",
        has_shared_mlp=True,
    ),
    "lfm2": Family(
        mixer="conv",
        attention_output="self_attn.out_proj",
        mlp_inputs=("feed_forward.w1", "feed_forward.w3"),
        mlp_output="feed_forward.w2",
    ),
}
# modeling/encoder_decoder has their layers.
ENCODER_DECODERS = {
    "t5": Family(embedding="shared", embedding_aliases=("encoder.embed_tokens", "decoder.embed_tokens")),
    "bart": Family(
        embedding="model.shared", embedding_aliases=("model.encoder.embed_tokens", "model.decoder.embed_tokens")
    ),
    "whisper": Family(embedding="model.decoder.embed_tokens", head="proj_out"),
}
UNLISTED = Family(window=_window_guessed)


def is_predictor(config: PretrainedConfig) -> bool:
    return config.model_type in PREDICTORS


def takes_audio(config: PretrainedConfig) -> bool:
    return config.model_type == "whisper"


def is_listed(config: PretrainedConfig) -> bool:
    return family_of(config) is not UNLISTED


def auto_class(config: PretrainedConfig) -> Any:
    """transformers' class that builds the model with its head."""
    if has_tower(config):
        return AutoModelForImageTextToText
    if not config.is_encoder_decoder:
        return AutoModelForCausalLM
    return AutoModelForSpeechSeq2Seq if takes_audio(config) else AutoModelForSeq2SeqLM


def num_decoder_layers(config: PretrainedConfig) -> int:
    if not config.is_encoder_decoder:
        return config.num_hidden_layers
    return config.num_decoder_layers if config.model_type == "t5" else config.decoder_layers


def recurrent_layers(config: PretrainedConfig) -> list[int]:
    """The layers that carry a state in place of attending."""
    if family_of(config).mixer is None:
        return []
    types = config.layer_types or ["mamba"] * config.num_hidden_layers  # Granite's default
    return [layer for layer, name in enumerate(types) if name in _RECURRENT_LAYERS]


def sliding_windows(config: PretrainedConfig) -> tuple[int, ...]:
    """The window of each of the decoder's layers that attends, or 0."""
    layers = sorted(set(range(num_decoder_layers(config))).difference(recurrent_layers(config)))
    return tuple(family_of(config).window(config, layer) for layer in layers)


def text_model_config(config: PretrainedConfig) -> PretrainedConfig:
    """The config of the part that runs here: a copy of `config`, or of its text model's."""
    text = text_part(config) if has_tower(config) or config.model_type in MULTIMODAL else copy.deepcopy(config)
    text.dtype = text.dtype or config.dtype
    if getattr(config, "quantization_config", None):  # it is stated once, for the whole model
        text.quantization_config = config.quantization_config
        text.dtype = text.dtype or torch.bfloat16  # GPT-OSS states none, and float32 would double its size
    if text.model_type == "mistral":
        # Mistral's code ignores them, but saved with them it would load as a Ministral, which does not.
        vars(text).pop("layer_types", None)
    if text.model_type == "lfm2":  # saved, this other name would outrank `tie_word_embeddings`
        vars(text).pop("tie_embedding", None)
    if text.model_type == "t5":  # so that it no longer follows from whether the head is tied
        text.scale_decoder_outputs = scales_decoder_outputs(text)
    return text


def family_of(config: PretrainedConfig) -> Family:
    families = ENCODER_DECODERS if config.is_encoder_decoder else FAMILIES
    return families.get(config.get_text_config().model_type, UNLISTED)
