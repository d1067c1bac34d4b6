"""Every difference between transformers 4.57 and 5.x that the package has to know about."""

import functools
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig, PretrainedConfig, PreTrainedTokenizerFast
from transformers.generation import GenerateDecoderOnlyOutput

TRANSFORMERS_5 = int(transformers.__version__.split(".")[0]) >= 5
CACHE_FIELD = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"

# In a checkpoint: a mixture's name, and those of an expert's gate, up and down projections.
EXPERT_NAMES = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
    "qwen3_next": ("mlp", "gate_proj", "up_proj", "down_proj"),
    "qwen3_5_moe_text": ("mlp", "gate_proj", "up_proj", "down_proj"),
}
NEED_TRANSFORMERS_5 = ("gemma4", "qwen3_5")  # how the names of those architectures start

# What 5.x calls the parts of Granite's mixture in memory, and its types of layer.
_GRANITE_WEIGHTS = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
_GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}

_BOOKKEEPING = ("transformers_version",)
# Rotary settings that 4.57 keeps at the top of a config, with GPT-NeoX's names for them.
_TOP_LEVEL_ROPE = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def check_release(model_type: Any) -> None:
    """Raise if the architecture needs a newer transformers."""
    if not TRANSFORMERS_5 and str(model_type).startswith(NEED_TRANSFORMERS_5):
        raise ValueError(
            f"The architecture `{model_type}` needs transformers 5, and {transformers.__version__} is installed. "
            "Upgrade it with `pip install 'transformers>=5'`."
        )


def skip_initialisation() -> AbstractContextManager[None]:
    """For building a model on the meta device. 4.57 draws each weight even there, which is slow with many experts."""
    return nullcontext() if TRANSFORMERS_5 else pkgutil.resolve_name("transformers.modeling_utils:no_init_weights")()


def prepare_hybrid(model: Any) -> None:
    """Take out of a hybrid's inner model what only 4.57 has, and a static graph cannot."""
    if TRANSFORMERS_5:
        return
    # These read values.
    for name in ("_update_causal_mask", "_update_linear_attn_mask", "_update_mamba_mask"):
        if hasattr(model, name):
            setattr(model, name, lambda *args: None)
    if hasattr(model, "pos_emb"):  # LFM2 never calls the other, whose frequencies no graph would read
        del model.rotary_emb
    for module in model.modules():
        if hasattr(module, "num_key_value_heads"):  # Granite's attention reshapes by these, and a rank has fewer
            module.num_heads = module.num_key_value_heads = -1


@contextmanager
def fx_placeholder() -> Iterator[None]:
    """Within this, `from transformers.utils.fx import HFTracer` works under 5.x too, and gives an empty class.

    neuronx_distributed subclasses it on import, and uses it only for pipeline-parallel training. The module is gone
    afterwards, so nothing else takes it for the real one.
    """
    name = "transformers.utils.fx"
    if not TRANSFORMERS_5 or name in sys.modules:
        yield
        return
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name])["HFTracer"] = type("HFTracer", (), {})
    try:
        yield
    finally:
        del sys.modules[name]


def explicit_options(config: GenerationConfig) -> dict[str, Any]:
    """The fields that someone set. An unset field is None in 5.x and holds its default in 4.57."""
    unset = vars(GenerationConfig())
    return {
        name: value
        for name, value in vars(config).items()
        if not name.startswith("_") and name not in _BOOKKEEPING and (name not in unset or value != unset[name])
    }


def generation_config_from_model(values: dict[str, Any], config: PretrainedConfig | None) -> GenerationConfig:
    """The defaults of generate() in a config.json, given its `values` and, if known, the `config` made of them.

    5.x drops them from the config and reads the file's values. 4.57 reads the config.
    """
    if TRANSFORMERS_5:
        return GenerationConfig.from_model_config(values)
    if config is None:
        config = PretrainedConfig(**{name: value for name, value in values.items() if not isinstance(value, dict)})
    return GenerationConfig.from_model_config(config)


def rope_settings(config: PretrainedConfig) -> list[dict[str, Any]]:
    """The rotary scaling of each type of layer, as in 5.x's `rope_parameters`. Each has a `rope_type`."""
    parameters = getattr(config, "rope_parameters" if TRANSFORMERS_5 else "rope_scaling", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)] or [parameters]
    if not TRANSFORMERS_5 and config.model_type == "gemma3_text":
        by_layer_type.append({})  # its sliding layers are not scaled
    return [{"rope_type": each.get("type", "default")} | each for each in by_layer_type]


def config_values(values: dict[str, Any]) -> dict[str, Any]:
    """A config.json's values for the installed release. 4.57 would use defaults in place of 5.x's spellings."""
    if TRANSFORMERS_5:
        return values
    if isinstance(values.get("text_config"), dict):
        return values | {"text_config": config_values(values["text_config"])}
    if values.get("model_type") == "qwen3_moe" and "num_local_experts" in values:
        values = {"num_experts": values["num_local_experts"]} | values
    if values.get("model_type") == "granitemoehybrid" and values.get("layer_types"):
        values = values | {"layer_types": [_GRANITE_LAYERS.get(name, name) for name in values["layer_types"]]}
    if values.get("rope_parameters"):
        return _with_rope_scaling(values)
    return values


def _with_rope_scaling(values: dict[str, Any]) -> dict[str, Any]:
    """The same values, with 5.x's `rope_parameters` spelled as 4.57's `rope_scaling` and top-level fields."""
    values = dict(values)
    model_type = values.get("model_type")
    scaling = dict(values.pop("rope_parameters"))
    if model_type == "gemma3_text":
        values["rope_local_base_freq"] = scaling["sliding_attention"]["rope_theta"]
        scaling = dict(scaling["full_attention"])
    for name, neox_name in _TOP_LEVEL_ROPE.items():
        if name in scaling:
            values[neox_name if model_type == "gpt_neox" else name] = scaling.pop(name)

    rope_type = scaling.get("rope_type", "default")
    if model_type == "phi3" and rope_type == "longrope":  # it refuses any other key
        scaling = {"type": "longrope", "short_factor": scaling["short_factor"], "long_factor": scaling["long_factor"]}
    values["rope_scaling"] = None if rope_type == "default" and "mrope_section" not in scaling else scaling
    return values


def as_published(config: PretrainedConfig, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict under the names that checkpoints have. In memory, 5.x stacks the experts and renames them."""
    model_type = config.model_type
    if model_type == "granitemoehybrid":
        for own, stored in _GRANITE_WEIGHTS.items():
            tensors = {name.replace(own, stored): tensor for name, tensor in tensors.items()}
    if model_type not in EXPERT_NAMES:
        return tensors
    block, gate, up, down = EXPERT_NAMES[model_type]
    published = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.replace(".mlp.", f".{block}.").rpartition(".")
        if not module.endswith(".experts"):
            published[f"{module}.{leaf}"] = tensor
            continue
        projections = (gate, up) if leaf == "gate_up_proj" else (down,)
        for expert, matrix in enumerate(experts_by_output(tensor, leaf, config.hidden_size)):
            for projection, weight in zip(projections, matrix.chunk(len(projections)), strict=True):
                published[f"{module}.{expert}.{projection}.weight"] = weight
    return published


def experts_by_output(stack: Tensor, name: str, hidden_size: int) -> Tensor:
    """A stack of experts as (experts, outputs, inputs). Qwen3-VL's lie the other way, in its files and under 4.57."""
    return stack if stack.shape[2 if name.endswith("gate_up_proj") else 1] == hidden_size else stack.mT


def load_tokenizer(folder: Path, settings: dict[str, Any]) -> Any:
    """The tokenizer in a folder, given its tokenizer_config.json. 5.x writes three settings that 4.57 cannot read."""
    loader = AutoTokenizer
    changes: dict[str, Any] = {}
    if not TRANSFORMERS_5:
        if settings.get("tokenizer_class") == "TokenizersBackend":
            loader = PreTrainedTokenizerFast
        if isinstance(settings.get("extra_special_tokens"), list):
            changes = {"extra_special_tokens": {}, "additional_special_tokens": settings["extra_special_tokens"]}
        if settings.get("model_specific_special_tokens"):  # such as Gemma 3's `image_token`
            changes["extra_special_tokens"] = settings["model_specific_special_tokens"]
    return loader.from_pretrained(folder, trust_remote_code=False, **changes)


def attention_scale(module: Any, scaling: float | None) -> float:
    """The factor on attention scores. GPT-2 on 4.57 hands the attention function none."""
    if scaling is not None:
        return scaling
    scale = module.head_dim**-0.5 if module.scale_attn_weights else 1.0
    return scale / (module.layer_idx + 1) if module.scale_attn_by_inverse_layer_idx else scale


def scales_decoder_outputs(config: PretrainedConfig) -> bool:
    """Whether a T5 scales what its head reads. 4.57 does so if the head is tied, and 5.x calls every T5's head tied."""
    return bool(getattr(config, "scale_decoder_outputs", config.tie_word_embeddings))


def without_axes(rope: dict[str, Any]) -> dict[str, Any]:
    """Rotary settings without the axes of Qwen's vision models, which are equal for text."""
    rope = {name: value for name, value in rope.items() if not name.startswith("mrope_")}
    kind = rope.pop("type", "default")
    kind = rope.get("rope_type", kind)
    return rope | {"rope_type": "default" if kind == "mrope" else kind}


def with_one_rotary_axis(values: dict[str, Any]) -> dict[str, Any]:
    """The values of a Qwen vision model's text config, without the sections of its rotary frequencies."""
    name = "rope_parameters" if TRANSFORMERS_5 else "rope_scaling"
    rope = without_axes(values.get(name) or {})
    is_plain = not TRANSFORMERS_5 and rope["rope_type"] == "default"
    return values | {name: None if is_plain else rope}


@functools.cache
def idefics_table_steps(model_type: str, side: int) -> tuple[int, ...]:
    """Which row of its table of positions Idefics gives each row of a tile.

    5.x counts 0, 1, 2, and 4.57 rounds down to 0, 0, 1. So this asks a layer whose table holds its own indices.
    """
    name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[model_type]
    config = getattr(transformers, f"{name}VisionConfig")(hidden_size=1, image_size=side, patch_size=1)
    kind = pkgutil.resolve_name(f"transformers.models.{model_type}.modeling_{model_type}:{name}VisionEmbeddings")
    with torch.device("meta"):
        layer = kind(config)
    layer.patch_embedding = torch.nn.Identity()
    layer.position_embedding = torch.nn.Embedding.from_pretrained(torch.arange(side**2).float()[:, None])
    entries = layer(torch.zeros(1, 1, side, side, dtype=torch.float32), torch.ones(1, side, side, dtype=torch.bool))
    return tuple(entries[0, :side, 0].long().tolist())
