"""Every difference between transformers 4.57 and 5.x that the package has to know about."""

from pathlib import Path
from typing import Any

import transformers
from transformers import AutoTokenizer, GenerationConfig, PretrainedConfig, PreTrainedTokenizerFast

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


def rope_types(config: PretrainedConfig) -> set[str]:
    """Some families scale each type of layer in its own way."""
    parameters = getattr(config, "rope_parameters" if TRANSFORMERS_5 else "rope_scaling", None) or {}
    by_layer = [each for each in parameters.values() if isinstance(each, dict)]
    return {str(each.get("rope_type", each.get("type", "default"))) for each in by_layer or [parameters]}


def check_release(model_type: Any) -> None:
    if not TRANSFORMERS_5 and str(model_type).startswith("gemma4"):
        raise ValueError(
            f"The architecture `{model_type}` needs transformers 5, and {transformers.__version__} is installed. "
            "Upgrade it with `pip install 'transformers>=5'`."
        )


def config_values(values: dict[str, Any]) -> dict[str, Any]:
    """A config.json's values for the installed release. 4.57 would ignore 5.x's rotary settings and use defaults."""
    if TRANSFORMERS_5 or not values.get("rope_parameters"):
        return values
    values = dict(values)
    scaling = dict(values.pop("rope_parameters"))
    if "rope_theta" in scaling:
        values["rope_theta"] = scaling.pop("rope_theta")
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
