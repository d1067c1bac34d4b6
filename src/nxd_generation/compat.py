"""Every difference between transformers 4.57 and 5.x that the package has to know about."""

from typing import Any

import transformers
from transformers import GenerationConfig, PretrainedConfig

TRANSFORMERS_5 = int(transformers.__version__.split(".")[0]) >= 5

_BOOKKEEPING = ("transformers_version",)


def explicit_options(config: GenerationConfig) -> dict[str, Any]:
    """The fields that someone set. An unset field is None in 5.x and holds its default in 4.57."""
    unset = vars(GenerationConfig())
    return {
        name: value
        for name, value in vars(config).items()
        if not name.startswith("_") and name not in _BOOKKEEPING and (name not in unset or value != unset[name])
    }


def rope_type(config: PretrainedConfig) -> str:
    parameters = getattr(config, "rope_parameters" if TRANSFORMERS_5 else "rope_scaling", None) or {}
    return parameters.get("rope_type", parameters.get("type", "default"))


def attention_scale(module: Any, scaling: float | None) -> float:
    """GPT-2 on 4.57 hands the attention function no scale."""
    if scaling is not None:
        return scaling
    scale = module.head_dim**-0.5 if module.scale_attn_weights else 1.0
    return scale / (module.layer_idx + 1) if module.scale_attn_by_inverse_layer_idx else scale
