"""Where a model comes from: a checkpoint, a saved model, or a model in memory. And how it becomes a back end."""

import contextlib
import copy
import dataclasses
import functools
import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from ..backends.base import Backend
from ..config import CONFIG_FILE, NxDNeuronConfig
from ..graphs.blueprint import DRAFT_FOLDER, VISION_FOLDER, Blueprint
from ..messages import check_choice, logger
from ..modeling.checkpoint import WEIGHTS_FILE, Checkpoint, ConfigOnly, ModelCheckpoint
from ..modeling.eagle.config import NOT_ALONE, is_eagle_head
from ..modeling.families import is_listed, text_model_config
from ..modeling.pooling import Pooling
from ..modeling.support import check_architecture
from ..modeling.vision.configs import has_tower
from ..planning.plan import check_fit
from . import unlisted
from .adapters.base_model import BaseModel, FittedAdapter
from .adapters.config import ADAPTER_CONFIG_FILE
from .adapters.files import PeftAdapter
from .adapters.folders import check_named_base, find_base
from .adapters.in_memory import is_adapted, take_apart
from .adapters.merged import merge, merge_tower
from .configs import GENERATION_CONFIG_FILE, MODEL_CONFIG_FILE, read_config, read_generation_defaults
from .defaults import DEFAULT_SPECULATION_LENGTH, default_config
from .eagle import HeadSource, holds_head
from .hub import ModelFolder
from .manifest import MANIFEST_FILE
from .optimum import is_optimum_export, read_optimum_export
from .pooling import has_pooling, read_pooling
from .processor_files import LazyProcessor
from .reuse import SavedCompile, refusal
from .saved import SavedFolder, is_saved_model
from .tokenizer import have_same_tokens, read_adapted_tokenizer, read_tokenizer, tokenizer_of
from .tower import FolderTower, ModelTower
from .weights import FolderCheckpoint, shard_names

Source = TypeVar("Source", bound="ModelSource")


class ModelSource(ABC):
    """A model that can be compiled.

    Opening one reads only small files, so that whatever they show to be wrong is refused before any download.
    """

    config: PretrainedConfig  # of the text model
    origin: dict[str, Any]  # `checkpoint_id` and `checkpoint_revision`
    stored: NxDNeuronConfig | None = None  # the shapes that it was saved with
    draft: "ModelSource | HeadSource | None" = None
    vision_config: PretrainedConfig | None = None  # the whole model's, if it has a tower
    _adapter: FittedAdapter | None = None  # to merge; `config` is then the merged model's

    @abstractmethod
    def checkpoint(self) -> Checkpoint:
        """The weights, which may have to be downloaded. No adapter is merged into them."""

    @abstractmethod
    def generation_config(self) -> GenerationConfig:
        """A fresh copy of the model's defaults for generate()."""

    @abstractmethod
    def tokenizer(self) -> Any:
        """The model's tokenizer, or None."""

    @abstractmethod
    def _tower(self) -> Checkpoint | None:
        """The tower's weights, if there is a `vision_config`. None if the files lack them."""

    def processor(self) -> LazyProcessor:
        return LazyProcessor()

    def prefer_text(self) -> None:
        """Leave out the tower, unless the model was compiled and saved with it."""
        self.vision_config = None

    def _wants_tower(self, config: NxDNeuronConfig) -> bool:
        return self.vision_config is not None and config.max_num_images != 0

    def pooling(self) -> Pooling:
        """How its embeddings are pooled."""
        return Pooling()

    def _check_can_compile(self, outline: Backend) -> None:  # noqa: B027
        """Raise if this back end would have to compile and may not."""

    def _compile_graphs(self, backend: Backend) -> None:
        backend.compile()

    def _reading(self) -> AbstractContextManager[None]:
        """Raises on leaving if the model was replaced since it was opened."""
        return contextlib.nullcontext()

    def _take_adapter(self, adapter: PeftAdapter) -> None:
        check_architecture(self.config, allows_unlisted=True)
        self._adapter = adapter.fit(BaseModel(self.config))
        self.config = self._adapter.config

    def _merged_checkpoint(self, config: NxDNeuronConfig, quantization: str | None) -> Checkpoint:
        checkpoint = self.checkpoint()
        if self._adapter is None:
            return checkpoint
        return merge(checkpoint, self._adapter, torch.float32 if quantization else config.torch_dtype)

    def _merged_tower(self, config: NxDNeuronConfig) -> Checkpoint | None:
        tower = self._tower() if self._wants_tower(config) else None
        if tower is None or self._adapter is None:
            return tower
        return merge_tower(tower, self._adapter, config.torch_dtype)

    def _draft_checkpoint(self, config: NxDNeuronConfig, target: Checkpoint) -> Checkpoint | None:
        if isinstance(self.draft, HeadSource):
            return self.draft.checkpoint(target)
        quantization = config.quantization or config.draft_quantization
        return self.draft._merged_checkpoint(config, quantization) if self.draft else None

    def with_draft(self: Source, draft_model: Any, **hub_options: Any) -> Source:
        """Fuse in `draft_model`, unless that is None. `hub_options` are the target's."""
        if draft_model is None:
            return self
        self.draft = _open_draft(draft_model, hub_options)
        if isinstance(self.draft, ModelSource) and not have_same_tokens(self.tokenizer(), self.draft.tokenizer()):
            raise ValueError(
                "The draft has another tokenizer than the target, so it cannot be fused. Choose a draft from the same "
                "family, or pass this one to generate() as `assistant_model`, with its `assistant_tokenizer`."
            )
        return self

    def neuron_config(self, for_neuron: bool, **fields: Any) -> NxDNeuronConfig:
        """A config with `fields`, over the saved shapes or else the defaults."""
        is_fused = self.draft is not None or fields.get("assistant_early_exit")
        if is_fused and not (self.stored and self.stored.speculation_length):
            fields.setdefault("speculation_length", DEFAULT_SPECULATION_LENGTH)
        if self.stored is not None:
            return NxDNeuronConfig.from_dict(self.stored.to_dict() | fields)
        return default_config(self.config, for_neuron, self.origin | fields)

    def outline(self, config: NxDNeuronConfig) -> Blueprint:
        """The blueprint without weights."""
        draft = ConfigOnly(self.draft.config) if self.draft else None
        vision = ConfigOnly(self.vision_config) if self._wants_tower(config) else None
        blueprint = Blueprint(ConfigOnly(self.config), config, draft, vision=vision)
        if not is_listed(self.config):
            unlisted.check_layout(blueprint)
        return blueprint

    def compile(self, config: Any, kind: type[Backend], will_load: bool) -> Backend:
        """A compiled back end of this `kind`. The checks that need no weights come first."""
        config = self.neuron_config(kind.name == "neuron") if config is None else NxDNeuronConfig.convert(config)
        config = dataclasses.replace(config, **self.origin)
        outline = kind(self.outline(config))
        if will_load:
            outline.check_host()
        if outline.target is not None:
            check_fit(outline.blueprint, outline.target)

        with self._reading():
            self._check_can_compile(outline)
            checkpoint = self._merged_checkpoint(config, config.quantization)
            draft = self._draft_checkpoint(config, checkpoint)
            vision = self._merged_tower(config)
        blueprint = Blueprint(checkpoint, config, draft, vision=vision)
        blueprint.check_weights()
        if not is_listed(self.config):
            unlisted.compare_with_transformers(blueprint)

        backend = kind(blueprint)
        self._compile_graphs(backend)
        return backend


class MemorySource(ModelSource):
    """A transformers model in memory, or a PeftModel."""

    def __init__(self, model: PreTrainedModel, tokenizer: Any = None) -> None:
        model, adapter = take_apart(model) if is_adapted(model) else (model, None)
        if not isinstance(model, PreTrainedModel):
            raise TypeError(f"`model` must be a transformers model; got {type(model).__name__}. Try `from_pretrained`.")
        if is_eagle_head(model.config):
            raise ValueError(f"This {type(model).__name__} {NOT_ALONE}")
        self._model = model
        self._tokenizer = tokenizer
        self.origin = {}
        self.config = text_model_config(model.config)
        self.config.dtype = model.dtype
        self.vision_config = model.config if has_tower(model.config) else None
        if adapter is not None:
            self._take_adapter(adapter)

    def checkpoint(self) -> Checkpoint:
        return ModelCheckpoint(self._model)

    def _tower(self) -> Checkpoint:
        return ModelTower(self._model)

    def generation_config(self) -> GenerationConfig:
        return copy.deepcopy(self._model.generation_config)

    def tokenizer(self) -> Any:
        return self._tokenizer


class FolderSource(ModelSource):
    """A checkpoint, an adapter, a saved model or an export of optimum-neuron's, on disk or on the Hub.

    `config` takes the place of its config.json. Without `allow_compile`, it must be a saved model and load as saved.
    """

    _compiled: SavedCompile | None = None

    def __init__(
        self,
        model_id: str | os.PathLike[str],
        config: PretrainedConfig | None = None,
        allow_compile: bool = True,
        **hub_options: Any,
    ) -> None:
        check_choice("allow_compile", allow_compile, (True, False))
        self._allow_compile = allow_compile
        self._hub_options = hub_options
        self._is_users_config = config is not None
        self._own_folder = ModelFolder(model_id, **hub_options)
        if not (allow_compile or is_saved_model(self._own_folder.path)):
            raise _not_compiled(model_id, self._own_folder.path)
        self._folder, adapter = find_base(self._own_folder, model_id, hub_options)  # the one with the weights
        self._saved = SavedFolder(self._folder.path) if is_saved_model(self._folder.path) else None
        with self._reading():
            if self._saved is not None:
                self._open_saved_model(self._saved)
            elif (self._folder.path / CONFIG_FILE).exists():
                self.stored = read_optimum_export(self._folder.path)
            self.whole_config = read_config(self._folder.path) if config is None else config
        self.config = self._stored_config = text_model_config(self.whole_config)
        if has_tower(self.whole_config):
            self.vision_config = self.whole_config
        self.origin = {
            "checkpoint_id": self.stored.checkpoint_id if self.stored else str(model_id),
            "checkpoint_revision": self.stored.checkpoint_revision if self.stored else hub_options.get("revision"),
        }
        if adapter is not None:
            if self.stored is not None and self.stored.quantization:
                raise ValueError(
                    f"{adapter.label} names a base that was saved in {self.stored.quantization}. "
                    "Name its checkpoint instead."
                )
            if self._folder is not self._own_folder:
                check_named_base(adapter, self.config)
            self._take_adapter(adapter)

    def _open_saved_model(self, saved: SavedFolder) -> None:
        self._folder.fetch(saved.manifest.small_files)
        saved.manifest.check(saved.manifest.small_files)
        self.stored = NxDNeuronConfig.from_pretrained(self._folder.path)
        self._compiled = SavedCompile(self._folder.path, saved.manifest.backend, self.stored)
        if f"{DRAFT_FOLDER}/{MODEL_CONFIG_FILE}" in saved.manifest.files:
            self.draft = _open_draft(self._folder.path / DRAFT_FOLDER, {})
        if f"{VISION_FOLDER}/{MODEL_CONFIG_FILE}" in saved.manifest.files:
            self.vision_config = read_config(self._folder.path / VISION_FOLDER)

    def prefer_text(self) -> None:
        if self._saved is None:
            super().prefer_text()

    def _reading(self) -> AbstractContextManager[None]:
        return self._saved.reading() if self._saved else contextlib.nullcontext()

    @property
    def saved_backend(self) -> str | None:
        """The back end that a saved model was compiled for."""
        return self._saved.manifest.backend if self._saved else None

    def weights_folder(self) -> Path:
        """The folder that has the weights, once they are downloaded."""
        if self._saved is not None:
            self._folder.fetch(self._saved.manifest.large_files, shows_progress=True)
            return self._folder.path
        folder = self._folder
        if self.stored is not None:  # optimum-neuron's export holds no weights
            options: dict[str, Any] = self._hub_options | {
                "revision": self.stored.checkpoint_revision,
                "subfolder": None,
            }
            folder = ModelFolder(self.origin["checkpoint_id"], **options)
            if (folder.path / ADAPTER_CONFIG_FILE).exists():
                raise ValueError(f"`{self.origin['checkpoint_id']}` holds an adapter. Load it in place of the export.")
        folder.fetch([WEIGHTS_FILE], shows_progress=True)
        if not (folder.path / WEIGHTS_FILE).is_file():
            folder.fetch(shard_names(folder.path), shows_progress=True)
        return folder.path

    def checkpoint(self) -> Checkpoint:
        with self._reading():
            folder = self.weights_folder()
            if self._saved is not None:
                self._saved.manifest.check(self._saved.manifest.large_files)
            return FolderCheckpoint(folder, self._stored_config, may_lack_head=has_pooling(self._pooling_folder))

    def _tower(self) -> Checkpoint | None:
        folder = self.weights_folder()
        tower = FolderTower(folder / VISION_FOLDER if self._saved else folder, self.vision_config)
        if tower.is_empty:
            logger.warning("%s has no weights for its vision tower, so the model takes only text.", folder)
            return None
        return tower

    def processor(self) -> LazyProcessor:
        if self.vision_config is None:
            return super().processor()
        with self._reading():
            return LazyProcessor(self._folder.path)

    def generation_config(self) -> GenerationConfig:
        return read_generation_defaults(
            self._folder_with(GENERATION_CONFIG_FILE), self.whole_config, self._is_users_config
        )

    def tokenizer(self) -> Any:
        return self._tokenizer

    def pooling(self) -> Pooling:
        with self._reading():
            return read_pooling(self._pooling_folder)

    @property
    def _pooling_folder(self) -> Path:
        return self._own_folder.path if has_pooling(self._own_folder.path) else self._folder.path

    def _folder_with(self, name: str) -> Path:
        """A file in an adapter's folder outranks its base's."""
        return self._own_folder.path if (self._own_folder.path / name).is_file() else self._folder.path

    @functools.cached_property
    def _tokenizer(self) -> Any:
        with self._reading():
            if self._folder is self._own_folder:
                return read_tokenizer(self._folder.path)
            return read_adapted_tokenizer(self._own_folder.path, self._folder.path)

    def with_draft(self, draft_model: Any, **hub_options: Any) -> "FolderSource":
        if draft_model is not None and not self._allow_compile:
            raise refusal(
                "`draft_model` has to be fused into the graphs",
                "Give it when you export the model, and leave it out here: a saved model holds its draft",
            )
        return super().with_draft(draft_model, **hub_options)

    def neuron_config(self, for_neuron: bool, **fields: Any) -> NxDNeuronConfig:
        if self.stored is None and has_pooling(self._pooling_folder) and not self.config.is_encoder_decoder:
            fields.setdefault("embeddings", True)
        config = super().neuron_config(for_neuron, **fields)
        if self._compiled is not None and not self._allow_compile:
            self._compiled.check_config(config)  # a command goes on to load its draft, or to listen
        return config

    def _check_can_compile(self, outline: Backend) -> None:
        if self._compiled is not None and not self._allow_compile:
            self._compiled.check_backend(outline)

    def _compile_graphs(self, backend: Backend) -> None:
        if self._compiled is None:
            backend.compile()
        elif self._allow_compile:
            self._compiled.compile(backend)
        else:
            self._compiled.adopt(backend)


def _not_compiled(model_id: str | os.PathLike[str], folder: Path) -> ValueError:
    cure = "Compile it with `nxd-generation export`, and load the saved folder"
    if (folder / CONFIG_FILE).exists() and is_optimum_export(folder):
        return refusal(f"the graphs in {model_id} are optimum-neuron's", f"{cure}, or run it with `from_optimum`")
    return refusal(f"{model_id} is not a saved model: it has no {MANIFEST_FILE}", cure)


def _open_draft(draft_model: Any, hub_options: dict[str, Any]) -> ModelSource | HeadSource:
    if isinstance(draft_model, str | os.PathLike):
        options: dict[str, Any] = hub_options | {"revision": None, "subfolder": None}
        folder = ModelFolder(draft_model, **options)
        return HeadSource(folder) if holds_head(folder.path) else FolderSource(draft_model, **options)
    if isinstance(draft_model, PreTrainedModel) or is_adapted(draft_model):
        return MemorySource(draft_model, tokenizer_of(draft_model))
    raise TypeError(
        f"`draft_model` must be a name, a folder or a transformers model; got {type(draft_model).__name__}. "
        "Pass a compiled draft to generate() as `assistant_model`."
    )
