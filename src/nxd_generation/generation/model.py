"""A transformers causal language model, compiled to static graphs."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from ..backends.base import Backend
from ..backends.select import select_backend
from ..config import CONFIG_FILE, DTYPES, NxDNeuronConfig
from ..graphs.module import Blueprint
from ..messages import logger
from ..modeling.checkpoint import Checkpoint, FolderCheckpoint, ModelCheckpoint, read_config
from ..modeling.families import check_model, family_of
from ..runners.base import Runner
from ..runners.graph import GraphRunner
from . import hub, saved
from .mixin import NxDGenerationMixin
from .options import Options
from .slots import forward_slots
from .turns import exclusive

ModelId = str | os.PathLike[str]

DEFAULT_MAX_LENGTH = 4096


class NeuronModelForCausalLM(NxDGenerationMixin, nn.Module):
    """Make one with `from_pretrained`, `from_model` or `export`.

    `tokenizer` is the checkpoint's, or None. It serves `stop_strings` and is saved with the model.
    """

    def __init__(self, backend: Backend, generation_config: GenerationConfig, tokenizer: Any = None) -> None:
        super().__init__()
        self.config: PretrainedConfig = copy.deepcopy(backend.blueprint.checkpoint.config)
        self.neuron_config: NxDNeuronConfig = backend.config
        self.generation_config, self.tokenizer = generation_config, tokenizer
        self._runner = GraphRunner(backend)
        self.eval()

    @property
    def backend(self) -> str:
        """The name of the back end that runs the graphs."""
        return self._runner.backend.name

    @classmethod
    def get_neuron_config(
        cls,
        model_name_or_path: ModelId,
        config: PretrainedConfig | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        instance_type: str | None = None,
        batch_size: int | None = None,
        sequence_length: int | None = None,
        tensor_parallel_size: int | None = None,
        **fields: Any,
    ) -> NxDNeuronConfig:
        """Defaults for a checkpoint: batch 1, its length up to 4096, its dtype, and sampling on the device.

        Further keywords are fields of NxDNeuronConfig.
        """
        if config is None:
            config = read_config(hub.find_folder(model_name_or_path, False, token=token, revision=revision))
        given = {
            "checkpoint_id": str(model_name_or_path),
            "checkpoint_revision": revision,
            "target": instance_type,
            "batch_size": batch_size,
            "sequence_length": sequence_length,
            "tp_degree": tensor_parallel_size,
        }
        return _default_config(config, {name: value for name, value in given.items() if value is not None} | fields)

    @classmethod
    def from_pretrained(
        cls, model_id: ModelId, neuron_config: NxDNeuronConfig | None = None, backend: str = "auto", **hub_options: Any
    ) -> "NeuronModelForCausalLM":
        """Load a saved model, or compile a checkpoint. `model_id` is a folder or a name on the Hugging Face Hub.

        `hub_options`: revision, token, cache_dir, force_download and local_files_only.
        """
        model = cls._open(model_id, neuron_config, None, select_backend(backend), hub_options)
        model._runner.load()
        return model

    @classmethod
    def export(
        cls,
        model_id: ModelId,
        neuron_config: NxDNeuronConfig,
        config: PretrainedConfig | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        load_weights: bool = False,
        backend: str = "auto",
        **hub_options: Any,
    ) -> "NeuronModelForCausalLM":
        """Compile a checkpoint for `save_pretrained`. Without `load_weights`, the first call loads them."""
        hub_options |= {"token": token, "revision": revision}
        model = cls._open(model_id, neuron_config, config, select_backend(backend), hub_options)
        if load_weights:
            model._runner.load()
        return model

    @classmethod
    def from_model(
        cls,
        model: PreTrainedModel,
        neuron_config: NxDNeuronConfig | None = None,
        backend: str = "auto",
        tokenizer: Any = None,
    ) -> "NeuronModelForCausalLM":
        """Compile a model in memory, which stays usable and unchanged."""
        if not isinstance(model, PreTrainedModel):
            raise TypeError(f"`model` must be a transformers model; got {type(model).__name__}. Try `from_pretrained`.")
        family_of(model.config)
        checkpoint = ModelCheckpoint(model)
        neuron_config = neuron_config or _default_config(model.config, {"torch_dtype": model.dtype})
        compiled = _compile(checkpoint, neuron_config, select_backend(backend), None)
        ours = cls(compiled, copy.deepcopy(model.generation_config), tokenizer)
        ours._runner.load()
        return ours

    @classmethod
    def _open(
        cls,
        model_id: ModelId,
        neuron_config: NxDNeuronConfig | None,
        config: PretrainedConfig | None,
        backend: type[Backend],
        hub_options: dict[str, Any],
    ) -> "NeuronModelForCausalLM":
        if neuron_config is not None:
            _check_type(neuron_config)
            if neuron_config.checkpoint_id == str(model_id) and not hub_options.get("revision"):
                hub_options["revision"] = neuron_config.checkpoint_revision
        # Whatever the small files can show to be wrong is refused before the weights download.
        folder = hub.find_folder(model_id, False, **hub_options)
        if not saved.is_saved_model(folder):
            if neuron_config is None:
                saved.check_is_checkpoint(folder)
            config = config or read_config(folder)
            source: dict[str, Any] = {
                "checkpoint_id": str(model_id),
                "checkpoint_revision": hub_options.get("revision"),
            }
            neuron_config = dataclasses.replace(neuron_config or _default_config(config, {}), **source)
            check_model(config, neuron_config)
        folder = hub.find_folder(model_id, True, **hub_options)

        reusable = None
        if saved.is_saved_model(folder):
            neuron_config, reusable = _read_saved(folder, neuron_config, backend)
        assert neuron_config is not None
        checkpoint = FolderCheckpoint(folder, config)
        defaults, tokenizer = hub.read_defaults(folder, checkpoint.config), hub.read_tokenizer(folder)
        return cls(_compile(checkpoint, neuron_config, backend, reusable), defaults, tokenizer)

    def save_pretrained(self, save_directory: ModelId) -> None:
        """Write a folder that `from_pretrained` loads on its own. An earlier save stays whole until this one is."""
        folder, backend = Path(save_directory).expanduser(), self._runner.backend

        def write(staging: Path) -> None:
            backend.blueprint.save(staging)
            self.generation_config.to_json_file(staging / "generation_config.json")
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(staging)
            backend.save(staging)

        saved.write_folder(folder, backend.name, write)
        backend.blueprint.checkpoint.rewritten(folder)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        seq_ids: Tensor | None = None,
        sampling_params: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """Write input_ids (batch, length) at position_ids into the slots seq_ids (batch,), as in optimum-neuron.

        Gives the next tokens (batch,) with `on_device_sampling`, by sampling_params (batch, 3), and otherwise float32
        logits (batch, 1, vocabulary); `output_logits` gives both. Other slots are left alone.
        """
        for name, value in (
            ("output_attentions", output_attentions),
            ("output_hidden_states", output_hidden_states),
            ("return_dict", return_dict),
        ):
            if value:
                raise ValueError(f"`{name}` is not supported: forward returns a bare tensor of tokens or logits.")
        with exclusive(self):
            output = forward_slots(self._runner, input_ids, position_ids, seq_ids, sampling_params)
        self.kv_cache_populated = True
        return output

    def _make_runner(self, options: Options, model_kwargs: Mapping[str, Any]) -> Runner:
        return self._runner

    def extra_repr(self) -> str:
        config = self.neuron_config
        return (
            f"{self.config.model_type}, backend={self.backend}, batch_size={config.batch_size}, "
            f"sequence_length={config.sequence_length}, graphs={len(self._runner.backend.shapes)}"
        )


def _check_type(neuron_config: Any) -> None:
    if not isinstance(neuron_config, NxDNeuronConfig):
        raise TypeError(f"`neuron_config` must be a nxd_generation.NxDNeuronConfig; got {type(neuron_config)}.")


def _default_config(config: PretrainedConfig, fields: dict[str, Any]) -> NxDNeuronConfig:
    family_of(config)
    defaults = {
        "sequence_length": min(config.max_position_embeddings, DEFAULT_MAX_LENGTH),
        "torch_dtype": config.dtype if config.dtype in DTYPES.values() else torch.float32,
        "on_device_sampling": True,
    }
    return NxDNeuronConfig.from_dict(defaults | fields)


def _compile(checkpoint: Checkpoint, config: NxDNeuronConfig, kind: type[Backend], reusable: Path | None) -> Backend:
    _check_type(config)
    blueprint = Blueprint(checkpoint, config)
    blueprint.check()
    backend = kind(blueprint)
    backend.compile(reusable)
    return backend


def _read_saved(
    folder: Path, wanted: NxDNeuronConfig | None, backend: type[Backend]
) -> tuple[NxDNeuronConfig, Path | None]:
    """A saved model's config, and its folder if what was compiled there can be used."""
    manifest = saved.open_folder(folder)
    stored = NxDNeuronConfig.from_pretrained(folder)
    if manifest["backend"] != backend.name:
        logger.warning("%s was saved for `%s`: compiling it again for `%s`.", folder, manifest["backend"], backend.name)
        return wanted or stored, None
    source: dict[str, Any] = {"checkpoint_id": stored.checkpoint_id, "checkpoint_revision": stored.checkpoint_revision}
    if wanted is not None and dataclasses.replace(wanted, **source) != stored:
        logger.warning("`neuron_config` differs from %s: compiling the model again.", folder / CONFIG_FILE)
        return wanted, None
    return stored, folder
