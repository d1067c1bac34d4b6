"""Every difference between transformers 4.57 and 5.x that the package has to know about."""

from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig, PretrainedConfig, PreTrainedTokenizerFast

TRANSFORMERS_5 = int(transformers.__version__.split(".")[0]) >= 5

# In a checkpoint: a mixture's name, and those of an expert's gate, up and down projections.
EXPERT_NAMES = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
}

_BOOKKEEPING = ("transformers_version",)


def explicit_options(config: GenerationConfig) -> dict[str, Any]:
    """The fields that someone set. An unset field is None in 5.x and holds its default in 4.57."""
    unset = vars(GenerationConfig())
    return {
        name: value
        for name, value in vars(config).items()
        if not name.startswith("_") and name not in _BOOKKEEPING and (name not in unset or value != unset[name])
    }


def rope_types(config: PretrainedConfig) -> set[str]:
    """Some families scale each type of layer in its own way."""
    parameters = getattr(config, "rope_parameters" if TRANSFORMERS_5 else "rope_scaling", None) or {}
    by_layer = [each for each in parameters.values() if isinstance(each, dict)]
    return {str(each.get("rope_type", each.get("type", "default"))) for each in by_layer or [parameters]}


def original_length(config: PretrainedConfig) -> int:
    parameters = getattr(config, "rope_parameters" if TRANSFORMERS_5 else "rope_scaling", None) or {}
    own = getattr(config, "original_max_position_embeddings", None)
    return own or parameters.get("original_max_position_embeddings") or config.max_position_embeddings


def as_published(model_type: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict under the names that checkpoints have. In memory, 5.x stacks the experts and renames them."""
    if not TRANSFORMERS_5 or model_type not in EXPERT_NAMES:
        return tensors
    (block, gate, up, down), published = EXPERT_NAMES[model_type], {}
    for name, tensor in tensors.items():
        prefix, _, leaf = name.replace(".mlp.", f".{block}.").rpartition(".")
        if not prefix.endswith(".experts"):
            published[f"{prefix}.{leaf}"] = tensor
            continue
        for index, matrix in enumerate(tensor):
            parts = zip((gate, up), matrix.chunk(2), strict=True) if leaf == "gate_up_proj" else [(down, matrix)]
            published |= {f"{prefix}.{index}.{part}.weight": weight for part, weight in parts}
    return published


def check_release(model_type: Any) -> None:
    if not TRANSFORMERS_5 and str(model_type).startswith("gemma4"):
        raise ValueError(
            f"The architecture `{model_type}` needs transformers 5, and {transformers.__version__} is installed. "
            "Upgrade it with `pip install 'transformers>=5'`."
        )


def config_values(values: dict[str, Any]) -> dict[str, Any]:
    """A config.json's values for the installed release. 4.57 would ignore 5.x's rotary settings and use defaults."""
    if not TRANSFORMERS_5 and isinstance(values.get("text_config"), dict):
        return values | {"text_config": config_values(values["text_config"])}
    if TRANSFORMERS_5 or not values.get("rope_parameters"):
        return values
    values = dict(values)
    scaling = dict(values.pop("rope_parameters"))
    if values.get("model_type") == "gemma3_text":
        values["rope_local_base_freq"] = scaling["sliding_attention"]["rope_theta"]
        scaling = dict(scaling["full_attention"])
    old_names = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    for name in old_names.keys() & scaling.keys():
        values[old_names[name] if values.get("model_type") == "gpt_neox" else name] = scaling.pop(name)
    if values.get("model_type") == "phi3" and scaling.get("rope_type") == "longrope":
        scaling = {"type": "longrope", **{name: scaling[name] for name in ("short_factor", "long_factor")}}
        return values | {"rope_scaling": scaling}
    return values | {"rope_scaling": None if scaling.get("rope_type", "default") == "default" else scaling}


def load_tokenizer(folder: Path, settings: dict[str, Any]) -> Any:
    """`settings` is its tokenizer_config.json, which 5.x writes in two ways that 4.57 cannot read."""
    loader, changes = AutoTokenizer, {}
    if not TRANSFORMERS_5:
        if settings.get("tokenizer_class") == "TokenizersBackend":
            loader = PreTrainedTokenizerFast
        if isinstance(settings.get("extra_special_tokens"), list):
            changes = {"extra_special_tokens": {}, "additional_special_tokens": settings["extra_special_tokens"]}
    return loader.from_pretrained(folder, trust_remote_code=False, **changes)


def attention_scale(module: Any, scaling: float | None) -> float:
    """GPT-2 on 4.57 hands the attention function no scale."""
    if scaling is not None:
        return scaling
    scale = module.head_dim**-0.5 if module.scale_attn_weights else 1.0
    return scale / (module.layer_idx + 1) if module.scale_attn_by_inverse_layer_idx else scale
