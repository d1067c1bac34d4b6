"""From the command line's flags to a config and a model."""

import time
from argparse import Namespace
from dataclasses import replace
from typing import Any

from ..backends.neuron.sdk import page_size_to_share
from ..backends.select import select_backend
from ..config import NxDNeuronConfig
from ..generation.classes import model_class
from ..generation.pretrained import NeuronPreTrainedModel
from ..graphs.blueprint import Blueprint
from ..loading.sources import FolderSource
from ..modeling.support import max_positions
from .compile_flags import CONFIG_FLAGS
from .flags import given, names_of
from .terminal import say, warn


def open_source(args: Namespace) -> FolderSource:
    hub_options = given(args, ("revision", "cache_dir"))
    source = FolderSource(args.model, **given(args, ["allow_compile"]), **hub_options)
    return source.with_draft(args.draft_model, **hub_options)


def neuron_config(args: Namespace, source: FolderSource, **defaults: Any) -> NxDNeuronConfig:
    """The flags, over a saved model's own config or else over `defaults` and the checkpoint's."""
    fields = given(args, names_of(CONFIG_FLAGS))
    if not source.stored:
        fields = defaults | fields
    return source.neuron_config(_may_use_neuron(args), **fields)


def _may_use_neuron(args: Namespace) -> bool:
    return args.backend in ("auto", "neuron")


def neuron_blueprint(args: Namespace, **defaults: Any) -> Blueprint:
    """The model without its weights, for the commands that judge it for Neuron."""
    if not _may_use_neuron(args):
        warn(f"`{args.command}` is always for Neuron: --backend only makes the default one core.")
    source = open_source(args)
    return source.outline(neuron_config(args, source, **defaults))


def load_model(args: Namespace, source: FolderSource, config: NxDNeuronConfig) -> NeuronPreTrainedModel:
    began = time.perf_counter()
    model = model_class(source)(source, config, select_backend(args.backend), load=True)
    say(f"Ready on `{model.backend}` in {time.perf_counter() - began:.1f} s.")
    return model


def open_assistant(args: Namespace) -> FolderSource | None:
    if not args.assistant_model:
        return None
    return FolderSource(args.assistant_model, **given(args, ("allow_compile", "cache_dir")))


def assistant_config(args: Namespace, source: FolderSource, target: NxDNeuronConfig) -> NxDNeuronConfig:
    """For a separate draft, compiled to keep up with the target and to run beside it."""
    length = min(2 * target.sequence_length, max_positions(source.config))  # its tokens may be shorter
    shapes = {"batch_size": target.batch_size, "sequence_length": length}
    if target.max_encoder_length and source.config.is_encoder_decoder:
        shapes["max_encoder_length"] = target.max_encoder_length
    fields = {} if source.stored else shapes | given(args, ("torch_dtype", "target", "tp_degree"))
    config = source.neuron_config(_may_use_neuron(args), **fields)
    return config if source.stored else replace(config, compiler_args=page_size_to_share(config, target))
