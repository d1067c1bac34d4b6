"""The config that a model gets where the user chooses nothing."""

import dataclasses
from typing import Any

import torch
from transformers import PretrainedConfig

from ..config import DTYPES, NxDNeuronConfig
from ..modeling.families import takes_audio, text_model_config
from ..modeling.support import T5_LENGTH, check_target, max_positions
from ..planning import host

DEFAULT_MAX_LENGTH = 4096
DEFAULT_SPECULATION_LENGTH = 5


def default_config(config: PretrainedConfig, for_neuron: bool, fields: dict[str, Any]) -> NxDNeuronConfig:
    """A config with `fields`, over the defaults that follow from the model and this host."""
    config = text_model_config(config)
    check_target(config, bool(fields.get("allow_unlisted_family")))
    defaults = {
        "sequence_length": min(max_positions(config), DEFAULT_MAX_LENGTH),
        "torch_dtype": config.dtype if config.dtype in DTYPES.values() else torch.float32,
        "on_device_sampling": True,
        "target": host.local_target() if for_neuron else None,
    }
    if config.is_encoder_decoder:
        defaults |= _encoder_decoder_defaults(config)
    if fields.get("assistant_early_exit"):
        defaults["speculation_length"] = DEFAULT_SPECULATION_LENGTH
    chosen = NxDNeuronConfig.from_dict(defaults | fields)
    if for_neuron and "tp_degree" not in fields:
        return dataclasses.replace(chosen, tp_degree=host.default_degree(chosen.target))
    return chosen


def _encoder_decoder_defaults(config: PretrainedConfig) -> dict[str, Any]:
    """There is a slot for each of the beams that their checkpoints and transformers' pipelines ask for."""
    defaults: dict[str, Any] = {"batch_size": 5 if takes_audio(config) else 4}
    if config.model_type == "t5":
        defaults["sequence_length"] = T5_LENGTH
        if config.dtype == torch.float16:  # in which its activations overflow
            defaults["torch_dtype"] = torch.float32
    return defaults
