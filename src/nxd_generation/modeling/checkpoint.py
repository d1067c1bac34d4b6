"""A model's config and weights, read one tensor at a time."""

import copy
import functools
import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from ..compat import as_published
from .families import family_of, text_model_config
from .schemes import read_scheme
from .weight_names import HEAD, describe_unused, text_model_keys

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 2 * 2**30

# What a quantised matrix's name gains, for its values and for their scales. int4 holds its scales itself.
INT4 = "_int4"
INT8 = "_int8"
SCALE = "_scale"


class Checkpoint(ABC):
    """Tensors under the names that transformers gives them in the model with its head."""

    config: PretrainedConfig
    is_tied: bool  # the head shares the embedding's weight
    head_size: int | None = None  # if the head scores only some of the tokens
    expanded: str | None = None  # if the files are quantised, what is expanded from them, as words for a person

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """The tensor itself or a memory map of it: never write to it."""

    def read_expert(self, name: str, expert: int) -> Tensor:
        """One entry along the first axis of a tensor that has all experts."""
        return self.read(name)[expert]

    def outline(self, name: str) -> Tensor:
        """A tensor of the same shape and type. If its values would have to be computed, it is on the meta device."""
        return self.read(name)

    def holds(self, name: str) -> bool:
        """Whether a file has a tensor of that name."""
        return False

    def check_all_used(self, used: Collection[str]) -> None:  # noqa: B027
        """Speak up about tensors that the architecture has no place for."""

    def rewritten(self, folder: Path) -> None:  # noqa: B027
        """Called after this model was saved to `folder`, which may be the one that it reads."""

    def save(self, folder: Path, names: list[str], dtype: torch.dtype, in_float32: Collection[str] = ()) -> None:
        """Write a checkpoint that transformers can load, holding one file's tensors in memory at a time."""
        config = copy.deepcopy(self.config)
        config.dtype = dtype
        config.tie_word_embeddings = self.is_tied
        config.save_pretrained(folder)
        weight_map: dict[str, str] = {}
        types = {name: torch.float32 if name in in_float32 else dtype for name in names}
        for number, tensors in enumerate(self._shards(types), 1):
            is_whole = len(tensors) == len(names)
            file = WEIGHTS_FILE if is_whole else f"model-{number:05}.safetensors"
            save_file(tensors, folder / file, metadata={"format": "pt"})
            shutil.copymode(folder / "config.json", folder / file)  # safetensors makes it private
            weight_map |= dict.fromkeys(tensors, file)
        if WEIGHTS_FILE not in weight_map.values():
            (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))

    def _shards(self, types: dict[str, torch.dtype]) -> Iterator[dict[str, Tensor]]:
        tensors: dict[str, Tensor] = {}
        size = 0
        for name, dtype in types.items():
            if size >= SHARD_BYTES:
                yield tensors
                tensors = {}
                size = 0
            tensor = self.read(name)
            key = f"{family_of(self.config).head}.weight" if name == HEAD else name
            tensors[key] = tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype).contiguous()
            size += tensors[key].nbytes
        yield tensors


class ConfigOnly(Checkpoint):
    """A model without its weights, for planning and lowering, which need only their shapes."""

    def __init__(self, config: PretrainedConfig) -> None:
        self.config = config
        # A T5 that does not scale its outputs has a head of its own, whatever transformers 5 says.
        self.is_tied = bool(config.tie_word_embeddings) and getattr(config, "scale_decoder_outputs", True)

    def read(self, name: str) -> Tensor:
        raise ValueError(f"The weight `{name}` was asked of a model that was opened without weights.")


class ModelCheckpoint(Checkpoint):
    """The weights of a transformers model in memory, shared with it."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.config = text_model_config(model.config)
        if scheme := read_scheme(self.config):
            raise ValueError(
                f"A model in memory that is quantised with `{scheme.method}` is not supported. "
                "Pass its name or folder instead, to `from_pretrained` or as `draft_model`."
            )
        head = model.get_output_embeddings()
        if head is None:
            raise ValueError(f"{type(model).__name__} has no language-model head; load a class that generates.")
        self.is_tied = head.weight is model.get_input_embeddings().weight
        state = as_published(self.config, model.state_dict())
        self._share({name: state[key] for name, key in text_model_keys(state, family_of(self.config)).items()})

    def _share(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self._versions = {name: _version(tensor) for name, tensor in tensors.items()}

    def check_all_used(self, used: Collection[str]) -> None:
        unused = describe_unused(self.tensors, used)
        if unused:
            raise ValueError(f"The model has weights that its config does not describe: {unused}.")

    def read(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ValueError(f"The model has no weight `{name}`. If it carries adapters, merge them first.")
        if _version(self.tensors[name]) != self._versions[name]:
            raise ValueError(f"The weight `{name}` has changed since `from_model`. Call it again.")
        return self.tensors[name].cpu()


class View(Checkpoint):
    """Another checkpoint, `whole`, with some change."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.whole = checkpoint
        self.config = checkpoint.config
        self.is_tied = checkpoint.is_tied
        self.expanded = checkpoint.expanded

    def changes(self, name: str) -> bool:
        """Whether `read` may give something else than `whole` does. If not, its cheaper ways to read are used."""
        return True

    def read_expert(self, name: str, expert: int) -> Tensor:
        return super().read_expert(name, expert) if self.changes(name) else self.whole.read_expert(name, expert)

    def outline(self, name: str) -> Tensor:
        return super().outline(name) if self.changes(name) else self.whole.outline(name)

    def holds(self, name: str) -> bool:
        return self.whole.holds(name)


class KeptOpen(View):
    """Reads each tensor once, so that many ranks share one map of it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._read = functools.cache(checkpoint.read)

    def read(self, name: str) -> Tensor:
        return self._read(name)

    def release(self) -> None:
        """Let go of what has been read so far. Views of it stay valid."""
        self._read.cache_clear()


class PrunedHead(View):
    """The same model, with a head that scores only `tokens` (n,)."""

    def __init__(self, checkpoint: Checkpoint, tokens: Tensor) -> None:
        super().__init__(checkpoint)
        self.is_tied = False
        self.head_size = len(tokens)
        self._tokens = tokens

    def changes(self, name: str) -> bool:
        return name == HEAD

    def read(self, name: str) -> Tensor:
        tensor = self.whole.read(name)
        return tensor[self._tokens] if name == HEAD else tensor


def _version(tensor: Tensor) -> int:
    """torch's count of the tensor's changes in place. It keeps none for those made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version
