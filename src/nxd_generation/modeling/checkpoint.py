"""A model's config and weights, read one tensor at a time from safetensors files or from a model in memory."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel

from ..config import read_json

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 2 * 2**30

# Some checkpoints, GPT-2's among them, were saved from the model without its head.
_BASE_PREFIXES = ("model.", "transformer.")


class Checkpoint(ABC):
    """Tensors under the names that transformers gives them in the model with its head."""

    config: PretrainedConfig
    is_tied: bool  # the head shares the embedding's weight

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """The tensor itself or a memory map of it: never write to it."""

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
            weight_map |= dict.fromkeys(tensors, file)
        if WEIGHTS_FILE not in weight_map.values():
            (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))

    def _shards(self, names: list[str], dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
        tensors: dict[str, Tensor] = {}
        for name in names:
            if sum(tensor.nbytes for tensor in tensors.values()) >= SHARD_BYTES:
                yield tensors
                tensors = {}
            tensors[name] = self.read(name).to("cpu", dtype).contiguous()
        yield tensors


class ModelCheckpoint(Checkpoint):
    def __init__(self, model: PreTrainedModel) -> None:
        self.config = copy.deepcopy(model.config)
        head = model.get_output_embeddings()
        if head is None:
            raise ValueError(f"{type(model).__name__} has no language-model head; load it with AutoModelForCausalLM.")
        self.is_tied = head.weight is model.get_input_embeddings().weight
        self._tensors = model.state_dict()

    def read(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise ValueError(f"The model has no weight `{name}`. If it carries adapters, merge them first.")
        return self._tensors[name].cpu()


class FolderCheckpoint(Checkpoint):
    def __init__(self, folder: Path, config: PretrainedConfig | None = None) -> None:
        self.folder = folder.resolve()
        self.config = copy.deepcopy(config) if config is not None else read_config(folder)
        self.is_tied = bool(self.config.tie_word_embeddings)
        self._list_tensors()

    def rewritten(self, folder: Path) -> None:
        if folder.resolve() == self.folder:
            self._list_tensors()

    def _list_tensors(self) -> None:
        self._stamps = {path: _stamp(path) for path in weight_files(self.folder)}
        self._paths: dict[str, Path] = {}
        for path in self._stamps:
            try:
                with safe_open(path, "pt") as file:
                    self._paths |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged ({error}). Download or export the model again.") from None

    def read(self, name: str) -> Tensor:
        stored = next((key for key in _spellings(name) if key in self._paths), None)
        if stored is None:
            raise ValueError(f"The checkpoint in {self.folder} has no weight `{name}`; is it a causal language model?")
        path = self._paths[stored]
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
    try:
        config = AutoConfig.for_model(**values)
    except Exception as error:  # transformers' validators raise types of their own
        raise ValueError(f"{path} (architecture `{values.get('model_type')}`) cannot be read: {error!s:.200}") from None
    return config


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).is_file():
        return [folder / WEIGHTS_FILE]
    if not (folder / INDEX_FILE).is_file():
        raise FileNotFoundError(
            f"{folder} holds no {WEIGHTS_FILE}. Only safetensors weights are read: "
            "load any other kind with transformers and pass the model to `from_model`."
        )
    return [folder / name for name in sorted(set(read_json(folder / INDEX_FILE)["weight_map"].values()))]


def _spellings(name: str) -> list[str]:
    return [name, *(name.removeprefix(prefix) for prefix in _BASE_PREFIXES)]


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
