"""From the command line's flags to a config and a model."""

import dataclasses
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..config import NxDNeuronConfig
from ..generation import hub
from ..generation.model import NeuronModelForCausalLM
from ..generation.saved import is_saved_model
from ..modeling.checkpoint import read_config
from .arguments import CONFIG_FLAGS


def say(message: str) -> None:
    """Standard output carries only results."""
    print(message, file=sys.stderr, flush=True)


def given(args: Namespace, names: Any) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def model_id(args: Namespace) -> str:
    if (args.model is None) == (args.model_argument is None):
        raise ValueError("Name one model, as the first argument or with --model.")
    return args.model or args.model_argument


def hub_options(args: Namespace) -> dict[str, Any]:
    return given(args, ("revision", "cache_dir"))


def find_folder(args: Namespace, weights: bool = False) -> Path:
    return hub.find_folder(model_id(args), weights, **hub_options(args))


def neuron_config(args: Namespace, **defaults: Any) -> NxDNeuronConfig:
    """The flags, over a saved model's own config or else over `defaults` and the checkpoint's."""
    fields = given(args, (*CONFIG_FLAGS, "target", "tp_degree"))
    folder = find_folder(args)
    if is_saved_model(folder):
        return dataclasses.replace(NxDNeuronConfig.from_pretrained(folder), **fields)
    config = read_config(folder)
    return NeuronModelForCausalLM.get_neuron_config(model_id(args), config, revision=args.revision, **defaults | fields)


def load_model(args: Namespace, config: NxDNeuronConfig) -> NeuronModelForCausalLM:
    began = time.perf_counter()
    model = NeuronModelForCausalLM.from_pretrained(model_id(args), config, args.backend, **hub_options(args))
    say(f"Ready on `{model.backend}` in {time.perf_counter() - began:.1f} s.")
    return model
