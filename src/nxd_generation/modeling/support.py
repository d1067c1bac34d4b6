"""Refuses, from its config alone, a model that would not run here or would be silently wrong."""

from typing import Any

import torch
from transformers import PretrainedConfig

from ..compat import check_release, rope_settings
from ..config import NxDNeuronConfig
from .families import (
    ENCODER_DECODERS,
    FAMILIES,
    is_listed,
    is_predictor,
    num_decoder_layers,
    recurrent_layers,
    takes_audio,
)
from .schemes import read_scheme

# Dynamic scaling and longrope change their frequencies past some length, and are supported up to there.
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "proportional", "longrope")
T5_LENGTH = 512  # its positions are relative, so it has no limit; it was trained on this many
T5_MAX_LENGTH = 2**16
# They belong to a model that reads its prompt with its decoder.
_DECODER_ONLY_FIELDS = ("inputs_embeds", "embeddings", "prompt_scoring")


def max_positions(config: PretrainedConfig) -> int:
    """The longest sequence that the model is made for.

    Linear and yarn scaling stretch that length, and their recipes often leave `max_position_embeddings` unchanged.
    """
    if config.is_encoder_decoder:
        return config.max_target_positions if takes_audio(config) else _learned_positions(config)
    return min(_stretched_length(config, rope) for rope in rope_settings(config))


def max_source_positions(config: PretrainedConfig) -> int:
    """The longest input that an encoder is made for."""
    return config.max_source_positions if takes_audio(config) else _learned_positions(config)


def _learned_positions(config: PretrainedConfig) -> int:
    return T5_MAX_LENGTH if config.model_type == "t5" else config.max_position_embeddings


def encoder_length(config: PretrainedConfig, shapes: NxDNeuronConfig) -> int:
    """The positions of the encoder's output that a slot holds; 0 without an encoder."""
    if not config.is_encoder_decoder:
        return 0
    default = T5_LENGTH if config.model_type == "t5" else max_source_positions(config)
    return shapes.max_encoder_length or max(default, *shapes.encoder_buckets or [0])


def _stretched_length(config: PretrainedConfig, rope: dict[str, Any]) -> int:
    stated = config.max_position_embeddings
    if rope["rope_type"] not in ("linear", "yarn") or not rope.get("factor"):
        return stated
    trained = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(trained * rope["factor"]))


def check_architecture(config: PretrainedConfig, allows_unlisted: bool = False) -> None:
    """Raise unless the model can run, as a target or as a draft."""
    check_release(config.model_type)
    text = config.text_config if is_predictor(config) else config
    read_scheme(config)
    if config.is_encoder_decoder:
        _check_encoder_decoder(config)
        return
    # A wrong mask fails silently, so an unlisted family runs only once it is compared with transformers.
    if text.model_type not in FAMILIES and not allows_unlisted:
        raise ValueError(
            f"The architecture `{text.model_type}` is not supported. Supported: {', '.join(sorted(FAMILIES))}. If it "
            "is built like Llama, set `allow_unlisted_family`, which compares it with transformers when it loads."
        )
    if not isinstance(getattr(text, "max_position_embeddings", None), int):
        raise ValueError(f"The architecture `{text.model_type}` is not supported: it is not built like Llama.")
    if getattr(text, "add_cross_attention", False):
        raise ValueError("`add_cross_attention` is not supported; use a decoder-only model.")
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", False) is True:
        raise ValueError(
            "`is_causal=False` and bidirectional attention are not supported: the cache needs causal attention."
        )
    if getattr(text, "enable_moe_block", False):
        raise ValueError("`enable_moe_block` is not supported; use a dense Gemma 4.")
    if text.model_type == "granitemoehybrid" and text.mamba_n_groups != 1:
        raise ValueError("`mamba_n_groups` must be 1, as in Granite 4: transformers' releases disagree about more.")
    if len(recurrent_layers(text)) == getattr(text, "num_hidden_layers", None):
        raise ValueError("A model without any attention in its `layer_types` is not supported; use a hybrid one.")
    for rope in rope_settings(text):
        if rope["rope_type"] not in ROPE_TYPES:
            raise ValueError(
                f"The rotary scaling `{rope['rope_type']}` is not supported. Supported: {', '.join(ROPE_TYPES)}."
            )


def _check_encoder_decoder(config: PretrainedConfig) -> None:
    if config.model_type not in ENCODER_DECODERS:
        raise ValueError(
            f"The encoder-decoder architecture `{config.model_type}` is not supported. "
            f"Supported: {', '.join(sorted(ENCODER_DECODERS))}."
        )
    if getattr(config, "encoder_attention_heads", None) != getattr(config, "decoder_attention_heads", None):
        raise ValueError("`encoder_attention_heads` and `decoder_attention_heads` differ, which is not supported.")


def check_draft(config: PretrainedConfig, draft: PretrainedConfig, shapes: NxDNeuronConfig) -> None:
    """Raise unless `draft` can read whatever the target's encoder does."""
    check_same_input(config, draft)
    if draft.is_encoder_decoder:
        _check_encoder_length(draft, encoder_length(config, shapes))


def check_same_input(config: Any, draft: Any) -> None:
    """A subclass of the mixin may have any config, or None."""
    if _input_of(config) != _input_of(draft):
        raise ValueError(
            f"The draft takes {_input_of(draft)}, and the target {_input_of(config)}. Choose a draft of its family."
        )


def _input_of(config: Any) -> str:
    if not getattr(config, "is_encoder_decoder", False):
        return "text for a decoder"
    return f"audio in {config.num_mel_bins} mel bins" if takes_audio(config) else "text for an encoder"


def check_target(config: PretrainedConfig, allows_unlisted: bool) -> None:
    """Raise unless the model can run on its own."""
    check_architecture(config, allows_unlisted)
    if is_predictor(config):
        raise ValueError(f"A `{config.model_type}` cannot run alone. Compile its target, with this as `draft_model`.")


def check_model(config: PretrainedConfig, shapes: NxDNeuronConfig) -> None:
    """Raise unless the model can run with these shapes."""
    check_target(config, shapes.allow_unlisted_family)
    if not is_listed(config) and shapes.tp_degree > 1:
        raise ValueError("An unlisted family is compared at `tp_degree=1` only, so it cannot run at another.")
    if shapes.inputs_embeds and getattr(config, "hidden_size_per_layer_input", None):
        raise ValueError("`inputs_embeds` cannot serve this model, whose layers embed the token ids again.")
    if config.is_encoder_decoder:
        _check_encoder_shapes(config, shapes)
    elif shapes.max_encoder_length or shapes.encoder_buckets:
        raise ValueError("`max_encoder_length` and `encoder_buckets` need an encoder. Set `sequence_length`.")
    _check_length(config, shapes.sequence_length)
    layers = num_decoder_layers(config)
    if (shapes.assistant_early_exit or 0) >= layers:
        raise ValueError(
            f"`assistant_early_exit` is {shapes.assistant_early_exit}, but the model has {layers} layers. "
            f"Choose from 1 to {layers - 1}."
        )


def _check_encoder_shapes(config: PretrainedConfig, shapes: NxDNeuronConfig) -> None:
    for name in _DECODER_ONLY_FIELDS:
        if getattr(shapes, name):
            raise ValueError(f"`{name}` is only for decoder-only models, and `{config.model_type}` has an encoder.")
    if config.model_type == "t5" and shapes.torch_dtype == torch.float16:
        raise ValueError("T5's activations overflow in float16. Set `torch_dtype` to bfloat16 or float32.")
    if takes_audio(config) and shapes.encoder_buckets:
        raise ValueError("`encoder_buckets` does not apply to Whisper, whose encoder always reads a whole window.")
    _check_encoder_length(config, encoder_length(config, shapes))


def _check_encoder_length(config: PretrainedConfig, length: int) -> None:
    limit = max_source_positions(config)
    if length > limit or (takes_audio(config) and length != limit):
        raise ValueError(
            f"`max_encoder_length` is {length}, but the encoder of this `{config.model_type}` has {limit} positions. "
            f"Set it to {limit}{'' if takes_audio(config) else ' or less'}."
        )


def _check_length(config: PretrainedConfig, sequence_length: int) -> None:
    for rope in rope_settings(config):
        switch = _switching_length(config, rope)
        if switch is not None and sequence_length > switch:
            raise ValueError(
                f"`sequence_length` is {sequence_length}, but past {switch} positions {rope['rope_type']} scaling "
                "changes its factors for all earlier ones too, which a cache cannot follow. Lower it."
            )
    limit = max_positions(config)
    if sequence_length > limit:
        scaled = ", with its rotary scaling" if limit > getattr(config, "max_position_embeddings", limit) else ""
        field = "max_target_positions" if takes_audio(config) else "max_position_embeddings"
        raise ValueError(
            f"`sequence_length` is {sequence_length}, but the model has only {limit} positions "
            f"(`{field}`{scaled}). Lower it."
        )


def _switching_length(config: PretrainedConfig, rope: dict[str, Any]) -> int | None:
    """The length past which the scaling changes its frequencies, if it ever does."""
    if rope["rope_type"] == "dynamic":
        return config.max_position_embeddings
    if rope["rope_type"] == "longrope":
        own = getattr(config, "original_max_position_embeddings", None)
        return own or rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return None
