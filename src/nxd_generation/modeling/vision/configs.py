"""Which checkpoints have a vision tower that runs here, and the config of their text model."""

import copy

from transformers import CONFIG_MAPPING, PretrainedConfig

from ...compat import rope_settings, with_one_rotary_axis

# Apart from their rotary axes, which splice.py adds, these text models are the plain families'.
_PLAIN_FAMILIES = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3", "qwen3_vl_moe": "qwen3_moe"}
QWEN = (*_PLAIN_FAMILIES, "qwen3_5", "qwen3_5_moe")
_DEFAULT_SECTIONS = {"qwen2": [16, 24, 24], "qwen3_vl": [24, 20, 20], "qwen3_5": [11, 11, 10]}  # transformers'
IDEFICS = ("idefics3", "smolvlm")
WITH_TOWER = (*IDEFICS, "gemma3", *QWEN)


def has_tower(config: PretrainedConfig) -> bool:
    return config.model_type in WITH_TOWER


def text_part(config: PretrainedConfig) -> PretrainedConfig:
    """A copy of the config of the text model inside, as that of a model with a head of its own."""
    text = copy.deepcopy(config.text_config)
    if config.model_type in QWEN:  # either config may be the one to say so
        text.tie_word_embeddings = config.tie_word_embeddings or getattr(text, "tie_word_embeddings", False)
    if config.model_type in _PLAIN_FAMILIES:
        values = with_one_rotary_axis(text.to_dict())
        if config.model_type == "qwen3_vl_moe":
            _check_experts(text)
            values |= {"norm_topk_prob": True, "num_experts": text.num_experts}
        for name in ("model_type", "architectures"):
            values.pop(name, None)
        return CONFIG_MAPPING[_PLAIN_FAMILIES[config.model_type]](**values)
    if config.model_type in IDEFICS:
        text.tie_word_embeddings = config.tie_word_embeddings
        text.architectures = None
    return text


def _check_experts(text: PretrainedConfig) -> None:
    if text.hidden_size in (text.moe_intermediate_size, 2 * text.moe_intermediate_size):
        raise ValueError(
            "A `qwen3_vl_moe` whose experts are square matrices is not supported: releases of transformers store them "
            "in different orders, and only their shape tells which. Run it with transformers."
        )


def rotary_sections(config: PretrainedConfig) -> list[int]:
    """How many of a Qwen model's rotary frequencies follow time, rows and columns."""
    (rope,) = rope_settings(config.text_config)
    defaults = (sections for start, sections in _DEFAULT_SECTIONS.items() if config.model_type.startswith(start))
    return rope.get("mrope_section") or next(defaults)
