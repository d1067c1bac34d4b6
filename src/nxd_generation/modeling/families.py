"""The architectures that are shown to be right, and the little that differs between them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

from transformers import PretrainedConfig

from ..compat import check_release, rope_types
from ..config import NxDNeuronConfig

# Dynamic scaling changes nothing up to the trained length, which `sequence_length` may not pass.
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "proportional")
# Heads that predict several tokens from a target's state. They cannot run alone.
PREDICTORS = ("gemma4_assistant", "gemma4_unified_assistant")
# Of these, only the text model runs.
MULTIMODAL = ("gemma4", "gemma4_unified")


def _no_window(config: PretrainedConfig, layer: int) -> int:
    return 0


def _window_everywhere(config: PretrainedConfig, layer: int) -> int:
    return config.sliding_window or 0


def _window_by_layer_type(config: PretrainedConfig, layer: int) -> int:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else 0


@dataclass(frozen=True)
class Family:
    """Where a decoder keeps its parts. Paths below `layers` are relative to one layer."""

    layers: str = "model.layers"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one fused projection
    attention_output: str = "self_attn.o_proj"
    mlp_inputs: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_output: str = "mlp.down_proj"
    embedding: str = "model.embed_tokens"
    rotary: str | None = "model.rotary_emb"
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
        rotary=None,
        position_table="transformer.wpe",
        transposed=".c_",
    ),
}


def is_predictor(config: PretrainedConfig) -> bool:
    return config.model_type in PREDICTORS


def text_model_config(config: PretrainedConfig) -> PretrainedConfig:
    """A copy of the config, or of its text model's."""
    text = copy.deepcopy(config.text_config if config.model_type in MULTIMODAL else config)
    text.dtype = text.dtype or config.dtype
    return text


def family_of(config: PretrainedConfig) -> Family:
    """The model's family. Anything else is refused, since a wrong attention mask fails silently."""
    check_release(config.model_type)
    config = config.text_config if is_predictor(config) else config
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"The architecture `{config.model_type}` is not supported. Supported: {', '.join(sorted(FAMILIES))}."
        )
    if getattr(config, "quantization_config", None):
        raise ValueError("A checkpoint with a `quantization_config` is not supported; use the unquantised model.")
    if getattr(config, "add_cross_attention", False):
        raise ValueError("`add_cross_attention` is not supported; use a decoder-only model.")
    if not getattr(config, "is_causal", True):
        raise ValueError("`is_causal=False` is not supported: the cache needs causal attention.")
    if getattr(config, "enable_moe_block", False):
        raise ValueError("`enable_moe_block` is not supported; use a dense Gemma 4.")
    for name in rope_types(config) - set(ROPE_TYPES):
        raise ValueError(f"The rotary scaling `{name}` is not supported. Supported: {', '.join(ROPE_TYPES)}.")
    return FAMILIES[config.model_type]


def check_target(config: PretrainedConfig) -> None:
    family_of(config)
    if is_predictor(config):
        raise ValueError(f"A `{config.model_type}` cannot run alone. Compile its target, with this as `draft_model`.")


def check_model(config: PretrainedConfig, shapes: NxDNeuronConfig) -> None:
    check_target(config)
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
