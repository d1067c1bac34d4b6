"""A model's config and weights, read one tensor at a time from safetensors files or from a model in memory."""

import copy
import functools
import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel

from ..compat import as_published, check_release, config_values
from ..config import read_json
from ..messages import logger
from .families import family_of, text_model_config

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
HEAD = "lm_head.weight"
INT8, SCALE = "_int8", "_scale"  # what a quantised matrix's name gains
SHARD_BYTES = 2 * 2**30

# Some checkpoints, GPT-2's among them, were saved from the model without its head.
_BASE_PREFIXES = ("model.", "transformer.", "gpt_neox.")
_TEXT_MODELS = ("model.language_model.", "language_model.model.")  # in a checkpoint that also sees and hears
# Constants that older checkpoints hold, and a tied head.
_NOT_WEIGHTS = (".inv_freq", ".attn.bias", ".attention.bias", ".masked_bias", HEAD)
_HEADS = (HEAD, "embed_out.weight", f"language_model.{HEAD}")


class Checkpoint(ABC):
    """Tensors under the names that transformers gives them in the model with its head."""

    config: PretrainedConfig
    is_tied: bool  # the head shares the embedding's weight
    head_size: int | None = None  # if the head scores only some of the tokens

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """The tensor itself or a memory map of it: never write to it."""

    def holds(self, name: str) -> bool:
        """Whether it is stored under that name."""
        return False

    def check_all_used(self, used: Collection[str]) -> None:  # noqa: B027
        """Speak up about tensors that the architecture has no place for."""

    def rewritten(self, folder: Path) -> None:  # noqa: B027
        """Called after this model was saved to `folder`, which may be the one that it reads."""

    def save(self, folder: Path, names: list[str], dtype: torch.dtype) -> None:
        """Write a checkpoint that transformers can load, holding one file's tensors in memory at a time."""
        config = copy.deepcopy(self.config)
        config.dtype, config.tie_word_embeddings = dtype, self.is_tied
        config.save_pretrained(folder)
        weight_map: dict[str, str] = {}
        for number, tensors in enumerate(self._shards(names, dtype), 1):
            is_whole = len(tensors) == len(names)
            file = WEIGHTS_FILE if is_whole else f"model-{number:05}.safetensors"
            save_file(tensors, folder / file, metadata={"format": "pt"})
            shutil.copymode(folder / "config.json", folder / file)  # safetensors makes it private
            weight_map |= dict.fromkeys(tensors, file)
        if WEIGHTS_FILE not in weight_map.values():
            (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))

    def _shards(self, names: list[str], dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
        tensors: dict[str, Tensor] = {}
        for name in names:
            if sum(tensor.nbytes for tensor in tensors.values()) >= SHARD_BYTES:
                yield tensors
                tensors = {}
            tensor = self.read(name)
            key = f"{family_of(self.config).head}.weight" if name == HEAD else name
            tensors[key] = tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype).contiguous()
        yield tensors


class ConfigOnly(Checkpoint):
    """For planning and lowering, which need only the weights' shapes."""

    def __init__(self, config: PretrainedConfig) -> None:
        self.config, self.is_tied = config, bool(config.tie_word_embeddings)

    def read(self, name: str) -> Tensor:
        raise ValueError(f"The weight `{name}` was asked of a model that was opened without weights.")


class View(Checkpoint):
    """Another checkpoint, with some change."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.whole, self.config, self.is_tied = checkpoint, checkpoint.config, checkpoint.is_tied

    def holds(self, name: str) -> bool:
        return self.whole.holds(name)


class KeptOpen(View):
    """Reads each tensor once, so that many ranks share one map of it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._read = functools.cache(checkpoint.read)

    def read(self, name: str) -> Tensor:
        return self._read(name)


class PrunedHead(View):
    """The same model, with a head that scores only `tokens` (n,)."""

    def __init__(self, checkpoint: Checkpoint, tokens: Tensor) -> None:
        super().__init__(checkpoint)
        self.is_tied, self.head_size, self._tokens = False, len(tokens), tokens

    def read(self, name: str) -> Tensor:
        return self.whole.read(name)[self._tokens] if name == HEAD else self.whole.read(name)


class ModelCheckpoint(Checkpoint):
    def __init__(self, model: PreTrainedModel) -> None:
        self.config = text_model_config(model.config)
        head = model.get_output_embeddings()
        if head is None:
            raise ValueError(f"{type(model).__name__} has no language-model head; load it with AutoModelForCausalLM.")
        self.is_tied = head.weight is model.get_input_embeddings().weight
        self.tensors = {
            name: tensor for name, _, tensor in _text_model(as_published(self.config.model_type, model.state_dict()))
        }
        self._versions = {name: _version(tensor) for name, tensor in self.tensors.items()}

    def check_all_used(self, used: Collection[str]) -> None:
        if unused := _unused(self.tensors, used):
            raise ValueError(f"The model has weights that its config does not describe: {unused}.")

    def read(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ValueError(f"The model has no weight `{name}`. If it carries adapters, merge them first.")
        if _version(self.tensors[name]) != self._versions[name]:
            raise ValueError(f"The weight `{name}` has changed since `from_model`. Call it again.")
        return self.tensors[name].cpu()


class FolderCheckpoint(Checkpoint):
    def __init__(self, folder: Path, config: PretrainedConfig | None = None) -> None:
        self.folder = folder.resolve()
        self.config = text_model_config(config) if config is not None else read_config(folder)
        self._list_tensors()
        # A stored head that differs from the embedding outranks the config, as in transformers 5.
        embedding = f"{family_of(self.config).embedding}.weight"
        self.is_tied = bool(self.config.tie_word_embeddings) and (
            HEAD not in self._paths or self.read(HEAD).equal(self.read(embedding))
        )

    def check_all_used(self, used: Collection[str]) -> None:
        if unused := _unused(self._paths, used):
            logger.warning(
                "%s has weights that its config.json does not describe, and they are not used: %s.", self.folder, unused
            )

    def rewritten(self, folder: Path) -> None:
        if folder.resolve() == self.folder:
            self._list_tensors()

    def _list_tensors(self) -> None:
        self._stamps = {path: _stamp(path) for path in weight_files(self.folder)}
        paths: dict[str, Path] = {}
        for path in self._stamps:
            try:
                with safe_open(path, "pt") as file:
                    paths |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged ({error}). Download or export the model again.") from None
        self._paths = {name: (key, path) for name, key, path in _text_model(paths)}

    def holds(self, name: str) -> bool:
        return any(key in self._paths for key in _spellings(name))

    def read(self, name: str) -> Tensor:
        stored = next((key for key in _spellings(name) if key in self._paths), None)
        if stored is None and self.holds(name + INT8):
            raise ValueError(
                f"{self.folder} was saved with int8 weights. Keep its `quantization` or `draft_quantization`."
            )
        if stored is None:
            raise ValueError(f"The checkpoint in {self.folder} has no weight `{name}`; is it a causal language model?")
        stored, path = self._paths[stored]
        if not path.exists() or _stamp(path) != self._stamps[path]:
            raise FileNotFoundError(f"{path} has moved or changed since the model was opened. Load the model again.")
        # One map per tensor: its pages leave the process with it, so loading never holds the model twice.
        with safe_open(path, "pt") as file:
            return file.get_tensor(stored)


def read_config(folder: Path) -> PretrainedConfig:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no config.json, so it is neither a checkpoint nor a saved model.")
    values = read_json(path)
    check_release(values.get("model_type"))
    try:
        config = AutoConfig.for_model(**config_values(values))
    except Exception as error:  # transformers' validators raise types of their own
        raise ValueError(f"{path} (architecture `{values.get('model_type')}`) cannot be read: {error!s:.200}") from None
    return text_model_config(config)


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).is_file():
        return [folder / WEIGHTS_FILE]
    if not (folder / INDEX_FILE).is_file():
        raise FileNotFoundError(
            f"{folder} holds no {WEIGHTS_FILE}. Only safetensors weights are read: "
            "load any other kind with transformers and pass the model to `from_model`."
        )
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{folder / INDEX_FILE} has no `weight_map`. Download or export the model again.")
    return [folder / name for name in sorted(set(weight_map.values()))]


def _text_model(stored: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """Each of the text model's entries: its name in a model of text alone, its key, and its value."""
    prefix = next((prefix for prefix in _TEXT_MODELS if any(key.startswith(prefix) for key in stored)), "")
    kept = [key for key in stored if key.startswith(prefix) or key in _HEADS]
    return [(HEAD if key in _HEADS else key.replace(prefix, "model." * bool(prefix)), key, stored[key]) for key in kept]


def _unused(stored: Iterable[str], used: Collection[str]) -> str:
    known = {spelling for name in used for spelling in _spellings(name)}
    names = [name for name in stored if name not in known and not name.endswith(_NOT_WEIGHTS)]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _spellings(name: str) -> list[str]:
    return [name, *(name.removeprefix(prefix) for prefix in _BASE_PREFIXES)]


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
