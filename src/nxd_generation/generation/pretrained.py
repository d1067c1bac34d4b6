"""What all compiled model classes share: how one is made, saved and shared."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from ..backends.base import Backend
from ..backends.select import describe_missed_target, missed_target, select_backend
from ..config import NxDNeuronConfig
from ..engine.engine import Engine
from ..loading import saved, sharing
from ..loading.configs import GENERATION_CONFIG_FILE
from ..loading.defaults import default_config
from ..loading.keywords import KEYWORDS, LoadOptions
from ..loading.pooling import save_pooling
from ..loading.sources import FolderSource, MemorySource, ModelSource
from ..loading.tokenizer import TOKENIZER_FILES
from ..messages import logger
from ..modeling.families import takes_audio
from ..modeling.pooling import Pooling
from ..modeling.support import check_architecture
from ..runners.graph import GraphRunner

ModelId = str | os.PathLike[str]
Model = TypeVar("Model", bound="NeuronPreTrainedModel")

_CLASS_NAMES = {
    "causal": "NeuronModelForCausalLM",
    "vision": "NeuronModelForImageTextToText",
    "text": "NeuronModelForSeq2SeqLM",
    "speech": "NeuronModelForSpeechSeq2Seq",
}


def kind_of(source: ModelSource) -> str:
    if not source.config.is_encoder_decoder:
        return "causal" if source.vision_config is None else "vision"
    return "speech" if takes_audio(source.config) else "text"


class NeuronPreTrainedModel(nn.Module):
    """A compiled back end, with the config, defaults and tokenizer that are saved beside it.

    `tokenizer` is the checkpoint's, or None. It serves `stop_strings` and is saved with the model.
    `engine`, on which every front end runs its requests, and `pooling` are internal.
    """

    _kind: ClassVar[str]  # see `kind_of`
    _missed_target: str | None = None  # the config's, if `auto` did not choose Neuron

    def __init__(self, source: ModelSource, neuron_config: Any, backend: type[Backend], load: bool) -> None:
        super().__init__()
        kind = kind_of(source)
        if (self._kind, kind) == ("causal", "vision"):
            source.prefer_text()
        elif kind != self._kind:
            check_architecture(source.config, allows_unlisted=True)
            raise ValueError(
                f"{type(self).__name__} cannot run a `{source.config.model_type}`. Use {_CLASS_NAMES[kind]}."
            )
        self.config = copy.deepcopy(source.config)
        self.generation_config = source.generation_config()
        self.tokenizer = source.tokenizer()
        self._processor = source.processor()
        self._backend = source.compile(neuron_config, backend, load)
        self.pooling = source.pooling() if self._backend.config.embeddings else Pooling()
        self.neuron_config: NxDNeuronConfig = self._backend.config
        self.engine = Engine(GraphRunner(self._backend))
        self.eval()
        if load:
            self.engine.runner.load()

    @property
    def dtype(self) -> torch.dtype:
        return self.neuron_config.torch_dtype

    @property
    def backend(self) -> str:
        """The name of the back end that runs the graphs."""
        return self._backend.name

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
        """Defaults for a checkpoint: its length up to 4096, its dtype, sampling on the device, and mostly batch 1.

        Further keywords are fields of NxDNeuronConfig, or those of transformers that `from_pretrained` takes.
        """
        keywords = {name: fields.pop(name) for name in KEYWORDS if name in fields}
        options = LoadOptions.parse(keywords | {"token": token, "revision": revision})
        named = {
            "checkpoint_id": str(model_name_or_path),
            "checkpoint_revision": revision,
            "target": instance_type,
            "batch_size": batch_size,
            "sequence_length": sequence_length,
            "tp_degree": tensor_parallel_size,
        }
        fields = {name: value for name, value in named.items() if value is not None} | options.fields | fields
        for_neuron = not options.wants_cpu
        if config is not None:
            return default_config(config, for_neuron, fields)
        return FolderSource(model_name_or_path, **options.hub).neuron_config(for_neuron, **fields)

    @classmethod
    def from_pretrained(
        cls: type[Model],
        model_id: ModelId,
        neuron_config: NxDNeuronConfig | None = None,
        backend: str = "auto",
        draft_model: Any = None,
        allow_compile: bool = True,
        **kwargs: Any,
    ) -> Model:
        """Load a saved model, or compile a checkpoint. `model_id` is a folder or a name on the Hugging Face Hub.

        `draft_model` is fused into the graphs: a name or folder too, or a transformers model.
        With `allow_compile=False`, anything but a saved model that loads as it was saved raises ValueError.
        Further keywords are transformers' own, such as `revision`, `subfolder`, `dtype` and `config`.
        """
        return cls._from_folder(model_id, neuron_config, backend, draft_model, True, kwargs, allow_compile)

    @classmethod
    def export(
        cls: type[Model],
        model_id: ModelId,
        neuron_config: NxDNeuronConfig,
        config: PretrainedConfig | None = None,
        token: bool | str | None = None,
        revision: str | None = None,
        load_weights: bool = False,
        backend: str = "auto",
        draft_model: Any = None,
        **kwargs: Any,
    ) -> Model:
        """Compile a checkpoint for `save_pretrained`, which needs no chip. The first call loads the weights."""
        kwargs |= {"config": config, "token": token, "revision": revision}
        return cls._from_folder(model_id, neuron_config, backend, draft_model, load_weights, kwargs)

    @classmethod
    def from_model(
        cls: type[Model],
        model: PreTrainedModel,
        neuron_config: NxDNeuronConfig | None = None,
        backend: str = "auto",
        tokenizer: Any = None,
        draft_model: Any = None,
    ) -> Model:
        """Compile a model in memory, which stays usable and unchanged."""
        source = MemorySource(model, tokenizer).with_draft(draft_model)
        compiled = cls(source, neuron_config, select_backend(backend), load=True)
        compiled._note_missed_target(backend)
        return compiled

    @classmethod
    def _from_folder(
        cls: type[Model],
        model_id: ModelId,
        neuron_config: NxDNeuronConfig | None,
        backend: str,
        draft_model: Any,
        load: bool,
        keywords: dict[str, Any],
        allow_compile: bool = True,
    ) -> Model:
        config = _pop_instance(keywords, "config", PretrainedConfig)
        generation_config = _pop_instance(keywords, "generation_config", GenerationConfig)
        options = LoadOptions.parse(keywords)
        backend = options.backend(backend)
        kind = select_backend(backend, to_export=not load)
        hub_options = dict(options.hub)
        if neuron_config is not None:
            neuron_config = NxDNeuronConfig.convert(neuron_config)
            options.check_agrees_with(neuron_config)
            if neuron_config.checkpoint_id == str(model_id) and not hub_options.get("revision"):
                hub_options["revision"] = neuron_config.checkpoint_revision

        source = FolderSource(model_id, config, allow_compile, **hub_options).with_draft(draft_model, **hub_options)
        options.check_needs_no_remote_code(source.whole_config)
        if neuron_config is None:
            neuron_config = source.neuron_config(kind.name == "neuron", **options.fields)
        model = cls(source, neuron_config, kind, load=load)
        if generation_config is not None:
            model.generation_config = copy.deepcopy(generation_config)
        model._note_missed_target(backend)
        return model

    def _note_missed_target(self, asked_backend: str) -> None:
        self._missed_target = missed_target(asked_backend, self.backend, self.neuron_config.target)
        if self._missed_target:
            logger.warning(describe_missed_target(self._missed_target))

    def save_pretrained(self, save_directory: ModelId) -> None:
        """Write a folder that `from_pretrained` loads on its own. An earlier save stays whole until this one is."""
        folder = Path(save_directory).expanduser()
        self._backend.on_first_rank(lambda: self._write_folder(folder))
        self._backend.blueprint.rewritten(folder)

    def push_to_hub(
        self,
        save_directory: ModelId | None = None,
        repository_id: str | None = None,
        private: bool | None = None,
        revision: str | None = None,
        token: bool | str | None = True,
        endpoint: str | None = None,
        **unknown: Any,
    ) -> str | None:
        """Upload a saved model with a model card. If the folder holds none yet, this model is saved there first.

        The folder and the repository are both required, in optimum-neuron's order. `revision` is a branch.
        Returns the commit's URL. Under torchrun only the first rank uploads, and the others return None.
        """
        folder, name = sharing.parse_arguments(save_directory, repository_id, unknown)
        url = None

        def push() -> None:
            nonlocal url
            sharing.check_folder(folder)
            repository = sharing.Repository(name, private, revision, token, endpoint)
            if not saved.is_saved_model(folder):
                self._write_folder(folder)
            url = repository.upload(folder, lambda: _CLASS_NAMES[kind_of(FolderSource(folder))])

        self._backend.on_first_rank(push if sharing.is_first_process() else lambda: None)
        return url

    def _write_folder(self, folder: Path) -> None:
        backend = self._backend

        def write(staging: Path) -> None:
            backend.blueprint.save(staging)
            self.generation_config.to_json_file(staging / GENERATION_CONFIG_FILE)
            if self.tokenizer is not None and saved.holds_others(folder, TOKENIZER_FILES):
                logger.warning("Keeping the tokenizer that is already in %s.", folder)
            elif self.tokenizer is not None:
                self.tokenizer.save_pretrained(staging)
            self._save_beside_weights(staging)
            backend.save(staging)

        saved.write_folder(folder, backend.name, write)
        if self._missed_target:
            logger.warning(describe_missed_target(self._missed_target, folder))

    def _save_beside_weights(self, folder: Path) -> None:
        save_pooling(self.pooling, folder)
        if self._backend.blueprint.vision is not None:
            self._processor.save(folder)

    def extra_repr(self) -> str:
        config = self.neuron_config
        return (
            f"{self.config.model_type}, backend={self.backend}, batch_size={config.batch_size}, "
            f"sequence_length={config.sequence_length}, graphs={len(self._backend.graphs)}"
        )

    def _apply(self: Model, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Model:
        """Refuse `to`, `half` and `cuda`, which all come here and would do nothing."""
        probe = fn(torch.zeros(1, dtype=self.dtype))
        if probe.dtype != self.dtype or probe.device.type != "cpu":
            raise ValueError(
                "A compiled model cannot be moved or cast. Compile it with another `backend` or `torch_dtype`. "
                'Its inputs stay on the host, so give a `pipeline` `device="cpu"`.'
            )
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("A compiled model cannot be copied or pickled. Use `save_pretrained` and `from_pretrained`.")


def _pop_instance(keywords: dict[str, Any], name: str, kind: type) -> Any:
    value = keywords.pop(name, None)
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"`{name}` must be a {kind.__name__}; got {type(value).__name__}.")
    return value
