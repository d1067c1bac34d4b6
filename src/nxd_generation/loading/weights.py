"""A checkpoint in safetensors files, read one tensor at a time."""

from collections.abc import Collection
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PretrainedConfig

from ..compat import EXPERT_NAMES, experts_by_output
from ..config import dtype_name, read_json
from ..messages import logger
from ..modeling.checkpoint import INDEX_FILE, INT4, INT8, SCALE, WEIGHTS_FILE, Checkpoint
from ..modeling.families import family_of, text_model_config
from ..modeling.schemes import take_scheme
from ..modeling.weight_names import HEAD, LOGITS_BIAS, describe_unused, spellings, text_model_keys
from .quantized import QuantizedMatrix, gather_parts, is_part
from .tensor_file import TensorFile


class _Stored(NamedTuple):
    key: str  # the weight's in the files, or the one that it had before it was quantised
    parts: dict[str, str]  # if it is quantised, the key of each tensor that it is made of
    expert: int | None = None  # if that tensor holds all experts, which one this is
    half: int | None = None  # and which half of its rows, if two projections share them


class FolderCheckpoint(Checkpoint):
    """Quantised matrices are expanded as they are read, so `config` is that of the unquantised model."""

    def __init__(self, folder: Path, config: PretrainedConfig, may_lack_head: bool = False) -> None:
        self._open(folder, text_model_config(config))
        self.is_tied = bool(self.config.tie_word_embeddings) and not self._has_own_head()
        if may_lack_head and not self.is_tied and not self.holds(HEAD) and not self.holds(HEAD + INT8):
            logger.warning("%s is an embedding model without a head: `embed` works, but it generates nonsense.", folder)
            self.is_tied = True

    def _open(self, folder: Path, config: PretrainedConfig) -> None:
        self.folder = folder.resolve()
        self.config = config
        self._scheme = take_scheme(config)
        self._family = family_of(config)
        self._embedding = f"{self._family.embedding}.weight"
        self._list_tensors()

    def _own_keys(self, keys: Collection[str]) -> dict[str, str]:
        return text_model_keys(keys, self._family)

    def _list_tensors(self) -> None:
        self._files = {key: file for file in map(TensorFile, _weight_files(self.folder)) for key in file.keys}
        parts = gather_parts(self._files) if self._scheme else {key: {} for key in self._files}
        self._weights = {name: _Stored(key, parts[key]) for name, key in self._own_keys(parts).items()}
        if self.config.model_type in EXPERT_NAMES:
            self._unstack_experts()
        # A tied pair is stored once, under either of its names.
        if self.config.tie_word_embeddings and self.holds(HEAD) and not self.holds(self._embedding):
            self._weights[self._embedding] = self._weights.pop(HEAD)
        # A fused matrix is asked for once for each of its projections.
        self._latest: dict[tuple[str, int | None], Tensor] = {}
        count = sum(bool(stored.parts) for stored in self._weights.values())
        self.expanded = f"{count} weights from {self._scheme.label}" if self._scheme and count else None

    def _unstack_experts(self) -> None:
        """Give each expert's matrices their own names, where the files stack them, as Qwen3.5's do."""
        block, gate, up, down = EXPERT_NAMES[self.config.model_type]
        stacks: dict[str, list[tuple[str, int | None]]] = {
            "gate_up_proj": [(gate, 0), (up, 1)],
            "down_proj": [(down, None)],
        }
        for name, stored in list(self._weights.items()):
            layer, _, stack = name.partition(".mlp.experts.")
            if stack not in stacks or stored.parts:
                continue
            del self._weights[name]
            for expert, (projection, half) in product(range(len(self._map(stored.key))), stacks[stack]):
                own_name = f"{layer}.{block}.experts.{expert}.{projection}.weight"
                self._weights[own_name] = stored._replace(expert=expert, half=half)

    def _has_own_head(self) -> bool:
        """A stored head that differs from the embedding outranks a config that ties them, as in transformers 5."""
        if not self.holds(HEAD):
            return False
        return bool(self._locate(HEAD).parts) or not self.read(HEAD).equal(self.read(self._embedding))

    def holds(self, name: str) -> bool:
        return any(spelling in self._weights for spelling in spellings(name))

    def read(self, name: str) -> Tensor:
        if name == LOGITS_BIAS and not self.holds(name):
            return torch.zeros(1, self.config.vocab_size)
        key, parts, expert, half = self._locate(name)
        if parts:
            return self._expand(name, None)
        if not name.endswith("bias"):
            self._latest.clear()
        tensor = self._map(key)
        if tensor.element_size() == 1 and tensor.dtype != torch.bool and not name.endswith((INT4, INT8)):
            problem = (
                "its scales are missing. Download the model again, or use the unquantised one"
                if self._scheme
                else "no `quantization_config` in config.json accounts for it. Use the unquantised model"
            )
            raise ValueError(
                f"`{key}` in {self._files[key].path} is quantised to {dtype_name(tensor.dtype)}, but {problem}."
            )
        if expert is not None:
            tensor = experts_by_output(tensor, key, self.config.hidden_size)[expert]
            tensor = tensor if half is None else tensor.chunk(2)[half]
        return tensor

    def read_expert(self, name: str, expert: int) -> Tensor:
        return self._expand(name, expert) if self._locate(name).parts else self.read(name)[expert]

    def outline(self, name: str) -> Tensor:
        return self._matrix(name).outline() if self.holds(name) and self._locate(name).parts else self.read(name)

    def _expand(self, name: str, expert: int | None) -> Tensor:
        if (name, expert) in self._latest:
            return self._latest[name, expert]
        self._latest.clear()
        matrix = self._matrix(name)
        weight = matrix.expand() if expert is None else matrix.expand_expert(expert)
        if name != HEAD:  # which is the last, so that nothing would drop it
            self._latest[name, expert] = weight
        return weight

    def _matrix(self, name: str) -> QuantizedMatrix:
        assert self._scheme is not None
        parts = {part: self._map(key) for part, key in self._locate(name).parts.items()}
        return QuantizedMatrix(name, parts, self._scheme, self._family.is_transposed(name))

    def _map(self, key: str) -> Tensor:
        return self._files[key].map(key)

    def _locate(self, name: str) -> _Stored:
        for spelling in spellings(name):
            if spelling in self._weights:
                return self._weights[spelling]
        if self.holds(name + INT8) or self.holds(name + INT4):
            kind = "int4" if any(key.endswith(INT4) for key in self._files) else "int8"
            raise ValueError(
                f"{self.folder} was saved with {kind} weights. Keep its `quantization` or `draft_quantization`."
            )
        if self._scheme is None and any(is_part(key) for key in self._files if not key.endswith(SCALE)):
            raise ValueError(
                f"The checkpoint in {self.folder} is quantised, but its config.json has no `quantization_config`. "
                "Add it there, from quantize_config.json if the folder has one, or use the unquantised model."
            )
        raise ValueError(f"The checkpoint in {self.folder} has no weight `{name}`; is it a model that generates text?")

    def check_all_used(self, used: Collection[str]) -> None:
        # Without one of these, such as a scale on an activation, the model would be silently wrong.
        strays = describe_unused(filter(is_part, self._weights), used) if self._scheme else ""
        if strays:
            raise ValueError(
                f"{self.folder} is quantised in a way that is not supported: no matrix has a place for {strays}. "
                "Use the unquantised model."
            )
        unused = describe_unused(self._weights, [*used, *self._empty_biases(used)])
        if unused:
            logger.warning(
                "%s has weights that its config.json does not describe, and they are not used: %s.", self.folder, unused
            )

    def _empty_biases(self, used: Collection[str]) -> list[str]:
        """AutoGPTQ gives every matrix a bias, which is all zeros where the model has none."""
        names = {name.removesuffix("weight") + "bias" for name, stored in self._weights.items() if stored.parts}
        return [name for name in names.difference(used) if self.holds(name) and not self.read(name).any()]

    def rewritten(self, folder: Path) -> None:
        if folder.resolve() == self.folder:
            self._list_tensors()


def shard_names(folder: Path) -> list[str]:
    """The files that the folder's index names, if it has one."""
    if not (folder / INDEX_FILE).is_file():
        return []
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ValueError(f"{folder / INDEX_FILE} has no `weight_map`. Download or export the model again.")
    return sorted(set(weight_map.values()))


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).is_file():
        return [folder / WEIGHTS_FILE]
    paths = [folder / name for name in shard_names(folder)]
    if not paths:
        raise FileNotFoundError(
            f"{folder} holds no {WEIGHTS_FILE}. If it is only partly downloaded, download it again. Only safetensors "
            "weights are read: load any other kind with transformers and pass the model to `from_model`."
        )
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing, though {INDEX_FILE} names it. Download the model again.")
    return paths
