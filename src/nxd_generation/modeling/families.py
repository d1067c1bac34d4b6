"""The architectures that are shown to be right, and the little that differs between them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

from transformers import PretrainedConfig

from ..compat import check_release, original_length, rope_types
from ..config import NxDNeuronConfig

# Dynamic scaling changes nothing up to the trained length, which `sequence_length` may not pass. Nor may it pass the
# length at which longrope changes its factors.
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "proportional", "longrope")
# Heads that predict several tokens from a target's state. They cannot run alone.
PREDICTORS = ("gemma4_assistant", "gemma4_unified_assistant")
# Of these, only the text model runs.
MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified")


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
    attention_output: str = "self_attn.o_proj"
    mlp_inputs: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    is_gate_fused: bool = False  # the one input projection has the gate, then the rest
    mlp_output: str = "mlp.down_proj"
    embedding: str = "model.embed_tokens"
    head: str = "lm_head"  # in a checkpoint
    position_table: str | None = None
    per_layer_table: str | None = None  # token embeddings for each layer, if the config asks for them
    window: Callable[[PretrainedConfig, int], int] = _no_window
    transposed: str | None = None  # matrices with this in their name are stored as (in, out)

    def is_transposed(self, name: str) -> bool:
        return self.transposed is not None and self.transposed in name


FAMILIES = {
    "llama": Family(),
    "granite": Family(),
    "mistral": Family(window=_window_everywhere),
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
    "gemma2": Family(window=_window_by_layer_type),
    "gemma3_text": Family(window=_window_by_layer_type),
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
}
UNLISTED = Family(window=_window_guessed)


def is_predictor(config: PretrainedConfig) -> bool:
    return config.model_type in PREDICTORS


def text_model_config(config: PretrainedConfig) -> PretrainedConfig:
    """A copy of the config, or of its text model's."""
    text = copy.deepcopy(config.text_config if config.model_type in MULTIMODAL else config)
    text.dtype = text.dtype or config.dtype
    return text


def family_of(config: PretrainedConfig) -> Family:
    return FAMILIES.get(config.get_text_config().model_type, UNLISTED)


def check_architecture(config: PretrainedConfig, allows_unlisted: bool = False) -> None:
    """An unlisted one is refused unless it is compared with transformers, since a wrong mask fails silently."""
    check_release(config.model_type)
    if config.is_encoder_decoder:
        raise ValueError(f"`{config.model_type}` is an encoder-decoder model. Only decoder-only models run here.")
    config = config.text_config if is_predictor(config) else config
    if config.model_type not in FAMILIES and not allows_unlisted:
        raise ValueError(
            f"The architecture `{config.model_type}` is not supported. Supported: {', '.join(sorted(FAMILIES))}. If it "
            "is built like Llama, set `allow_unlisted_family`, which compares it with transformers when it loads."
        )
    if not isinstance(getattr(config, "max_position_embeddings", None), int):
        raise ValueError(f"The architecture `{config.model_type}` is not supported: it is not built like Llama.")
    if getattr(config, "quantization_config", None):
        raise ValueError("A checkpoint with a `quantization_config` is not supported; use the unquantised model.")
    if getattr(config, "add_cross_attention", False):
        raise ValueError("`add_cross_attention` is not supported; use a decoder-only model.")
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False) is True:
        raise ValueError(
            "`is_causal=False` and bidirectional attention are not supported: the cache needs causal attention."
        )
    if getattr(config, "enable_moe_block", False):
        raise ValueError("`enable_moe_block` is not supported; use a dense Gemma 4.")
    for name in rope_types(config) - set(ROPE_TYPES):
        raise ValueError(f"The rotary scaling `{name}` is not supported. Supported: {', '.join(ROPE_TYPES)}.")


def check_target(config: PretrainedConfig, allows_unlisted: bool) -> None:
    check_architecture(config, allows_unlisted)
    if is_predictor(config):
        raise ValueError(f"A `{config.model_type}` cannot run alone. Compile its target, with this as `draft_model`.")


def check_model(config: PretrainedConfig, shapes: NxDNeuronConfig) -> None:
    check_target(config, shapes.allow_unlisted_family)
    if config.model_type not in FAMILIES and shapes.tp_degree > 1:
        raise ValueError("An unlisted family is compared at `tp_degree=1` only, so it cannot run at another.")
    if shapes.inputs_embeds and getattr(config, "hidden_size_per_layer_input", None):
        raise ValueError("`inputs_embeds` cannot serve this model, whose layers embed the token ids again.")
    check_positions(config, shapes.sequence_length)
    if shapes.sequence_length > config.max_position_embeddings:
        raise ValueError(
            f"`sequence_length` is {shapes.sequence_length}, but the model has only "
            f"{config.max_position_embeddings} positions (`max_position_embeddings`). Lower it."
        )
    if (shapes.assistant_early_exit or 0) >= config.num_hidden_layers:
        raise ValueError(
            f"`assistant_early_exit` is {shapes.assistant_early_exit}, but the model has {config.num_hidden_layers} "
            f"layers. Choose from 1 to {config.num_hidden_layers - 1}."
        )


def check_positions(config: PretrainedConfig, sequence_length: int) -> None:
    if "longrope" in rope_types(config) and sequence_length > (limit := original_length(config)):
        raise ValueError(
            f"`sequence_length` is {sequence_length}, but past {limit} positions longrope changes its factors for all "
            "earlier ones too, which a cache cannot follow. Lower it."
        )
