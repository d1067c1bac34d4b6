"""Reads an EAGLE-3 head, in the layout of the original code or in that of the speculators package."""

import copy
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig

from ..compat import without_axes
from ..config import dtype_name, read_json
from ..modeling.checkpoint import INT4, INT8, WEIGHTS_FILE, Checkpoint
from ..modeling.eagle.config import DEFAULTS
from ..modeling.eagle.vocabulary import COLUMNS, draft_columns
from ..modeling.families import Family, family_of
from ..modeling.weight_names import HEAD, describe_unused
from .configs import MODEL_CONFIG_FILE, describes_head, make_config
from .hub import ModelFolder
from .tensor_file import TensorFile
from .weights import shard_names

PICKLE_FILE = "pytorch_model.bin"

_ARCHITECTURES = {"llama": "LlamaForCausalLMEagle3", "qwen3": "Eagle3Qwen3ForCausalLM"}  # by the kind of layer
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_ROPE = ("rope_scaling", "rope_parameters")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_EMBEDDING = f"{Family.embedding}.weight"
# t2d says again what d2t does, and the others are the target's, for training.
_NOT_NEEDED = ("model.d2t", "model.t2d", "model.verifier_norm.weight", "model.verifier_lm_head.weight")


def holds_head(folder: Path) -> bool:
    return (folder / MODEL_CONFIG_FILE).is_file() and describes_head(read_json(folder / MODEL_CONFIG_FILE))


def read_head_config(folder: Path) -> PretrainedConfig:
    """The config that modeling/eagle describes. Saved, it is in the original layout."""
    path = folder / MODEL_CONFIG_FILE
    values = _flatten(read_json(path), path)
    values = DEFAULTS | {name: value for name, value in values.items() if value is not None or name not in DEFAULTS}
    _check_supported(values, path)
    values |= {"architectures": [_ARCHITECTURES[values["model_type"]]], "tie_word_embeddings": False}
    # A head counts an image's tokens as text.
    values |= {name: without_axes(values[name]) for name in _ROPE if isinstance(values.get(name), dict)}
    values |= dict.fromkeys(_TOKEN_IDS)  # they go unread, and some heads have another model's
    values.pop("auto_map", None)
    values.pop("quantization_config", None)  # it is null, which transformers 4.57 cannot read
    config = make_config(values, path)
    config.draft_vocab_size = config.draft_vocab_size or config.vocab_size
    config.target_hidden_size = config.target_hidden_size or config.hidden_size
    config.has_embeddings |= config.target_hidden_size != config.hidden_size
    if config.draft_vocab_size > config.vocab_size:
        raise ValueError(f"`draft_vocab_size` in {path} is larger than `vocab_size`. Download the head again.")
    return config


def _flatten(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """The layer's settings and the head's side by side. `model_type` is then the kind of layer."""
    method = values.get("speculators_model_type")
    if method is None:
        # Heads may keep their target's `model_type`, and are Llama layers all the same.
        is_qwen3 = values.get("architectures") == [_ARCHITECTURES["qwen3"]]
        nested = _eagle_config(values.get("eagle_config"))
        own = {name: value for name, value in values.items() if value is not None or name not in nested}
        return nested | own | {"model_type": "qwen3" if is_qwen3 else "llama"}
    if method != "eagle3":
        raise ValueError(f"{path} describes a speculator of the type `{method}`. Only `eagle3` is supported.")
    layer = values.get("transformer_layer_config")
    if not isinstance(layer, dict):
        raise ValueError(f"{path} has no `transformer_layer_config`. Download the head again.")
    own = {name: values[name] for name in (*DEFAULTS, "quantization_config", "parallel_drafting") if name in values}
    return {"model_type": "qwen3", "has_embeddings": values.get("embed_requires_grad")} | layer | own


def _eagle_config(values: Any) -> dict[str, Any]:
    """The settings that SpecForge and NVIDIA's Model Optimizer nest.

    Those two number a layer by its output, and start at 1. Other heads nest our numbering, and nothing but the first
    number tells them apart. SGLang decides by that too.
    """
    if not isinstance(values, dict):
        return {}
    layers = values.get(_LAYER_IDS)
    if layers and _is_valid(_LAYER_IDS, layers, None) and min(layers) == 1:
        return values | {_LAYER_IDS: [index + 1 for index in layers]}
    return values


def _check_supported(values: dict[str, Any], path: Path) -> None:
    for name, default in DEFAULTS.items():
        if not _is_valid(name, values[name], default):
            raise ValueError(f"`{name}` in {path} cannot be {values[name]!r:.60}. Download the head again.")
    rope = values["rope_parameters"] if isinstance(values.get("rope_parameters"), dict) else {}
    rotated = rope.get("partial_rotary_factor", values.get("partial_rotary_factor"))
    layer_types = values.get("layer_types")
    unsupported = {
        f"a `{values['model_type']}` layer": values["model_type"] not in _ARCHITECTURES,
        "`num_hidden_layers` other than 1": values.get("num_hidden_layers") != 1,
        "`layer_types` for several layers": isinstance(layer_types, list) and len(layer_types) > 1,
        "`use_aux_hidden_state` off": not values.get("use_aux_hidden_state", True),
        "`partial_rotary_factor`": rotated not in (None, 1),
        "`rope_parameters` by type of layer": any(isinstance(each, dict) for each in rope.values()),
    }
    unsupported |= {
        f"`{name}`": values.get(name) for name in ("kv_lora_rank", "parallel_drafting", "quantization_config")
    }
    for what in filter(unsupported.get, unsupported):
        raise ValueError(
            f"{path} describes an EAGLE-3 head with {what}, which is not supported. "
            "Use an unquantised head of one plain Llama or Qwen3 layer."
        )


def _is_valid(name: str, value: Any, default: Any) -> bool:
    if default is not None:
        return isinstance(value, bool)
    if name == _LAYER_IDS and value is not None:
        return isinstance(value, list) and all(type(index) is int and index >= 0 for index in value)
    return value is None or (type(value) is int and value > 0)


class HeadSource:
    """An EAGLE-3 head, on disk or on the Hub. It can only be a draft."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self.config = read_head_config(folder.path)

    def checkpoint(self, target: Checkpoint) -> Checkpoint:
        folder = self._folder
        folder.fetch([WEIGHTS_FILE], shows_progress=True)
        if not (folder.path / WEIGHTS_FILE).is_file():
            folder.fetch(shard_names(folder.path) or [PICKLE_FILE], shows_progress=True)
        return HeadCheckpoint(folder.path, self.config, target)


class HeadCheckpoint(Checkpoint):
    """A head's tensors, under the names of a transformers model. A copy of the `target`'s table is left out."""

    is_tied = False

    def __init__(self, folder: Path, config: PretrainedConfig, target: Checkpoint) -> None:
        self.folder = folder.resolve()
        self.config = copy.deepcopy(config)
        self._list_tensors()
        if not self.config.is_settled:
            self.config.has_embeddings = self._needs_own_table(target)
            self._check_vocabulary()
            if not self.holds(HEAD):
                self._borrow_output_layer(target)
            self.config.is_settled = True

    def _list_tensors(self) -> None:
        names = [WEIGHTS_FILE] if (self.folder / WEIGHTS_FILE).is_file() else shard_names(self.folder)
        readers: dict[str, Callable[[], Tensor]]
        if names:
            files = [TensorFile(self.folder / name) for name in names]
            readers = {key: partial(file.map, key) for file in files for key in file.keys}
        elif (self.folder / PICKLE_FILE).is_file():
            tensors = _unpickle(self.folder / PICKLE_FILE)
            readers = {key: partial(tensors.__getitem__, key) for key in tensors}
        else:
            raise FileNotFoundError(f"{self.folder} holds no {WEIGHTS_FILE} or {PICKLE_FILE}. Download the head again.")
        self._readers = {_name_of(key): reader for key, reader in readers.items()}

    def _needs_own_table(self, target: Checkpoint) -> bool:
        if self.config.target_hidden_size != self.config.hidden_size:
            return True
        if not self.holds(_EMBEDDING):
            return False
        name = f"{family_of(target.config).embedding}.weight"
        if target.holds(name + INT8):  # it was saved so, and cannot be compared
            return True
        own, theirs = self.read(_EMBEDDING), target.read(name)
        blocks = zip(own.split(1024), theirs.split(1024), strict=True)
        return own.shape != theirs.shape or not all(ours.equal(block.to(ours.dtype)) for ours, block in blocks)

    def _borrow_output_layer(self, target: Checkpoint) -> None:
        """NVIDIA's heads have none, and score with the target's. It is copied, so that it can be quantised apart."""
        config = self.config
        if (config.draft_vocab_size, config.hidden_size) != (config.vocab_size, config.target_hidden_size):
            return
        name = f"{family_of(target.config).embedding}.weight" if target.is_tied else HEAD
        if target.holds(name + INT8) or target.holds(name + INT4):
            raise ValueError(
                f"The EAGLE-3 head in {self.folder} needs the target's output layer, which was saved quantised. "
                "Compile from the target's own checkpoint."
            )
        self._readers[HEAD] = partial(target.read, name)

    def _check_vocabulary(self) -> None:
        size, whole = self.config.draft_vocab_size, self.config.vocab_size
        if size == whole and not (self.holds("model.d2t") and self.read("model.d2t").any()):
            return
        d2t = self.read("model.d2t")
        is_valid = size < whole and d2t.shape == (size,) and not d2t.is_floating_point()
        if is_valid:
            ids = (torch.arange(size) + d2t).unique()
            is_valid = len(ids) == size and bool(ids[0] >= 0 and ids[-1] < whole)
        if is_valid and self.holds("model.t2d"):
            is_valid = self.read("model.t2d").nonzero().flatten().equal(ids)
        if not is_valid:
            raise ValueError(
                f"`d2t` in {self.folder} does not lead to {size} different tokens of {whole}, those that `t2d` marks. "
                "Each entry must be the target's id less the head's. Download the head again."
            )

    def holds(self, name: str) -> bool:
        return name in self._readers

    def read(self, name: str) -> Tensor:
        if name == COLUMNS and not self.holds(name):
            return draft_columns(self.read("model.d2t"), self.config.vocab_size)
        if self.holds(name + INT8) or self.holds(name + INT4):
            raise ValueError(f"{self.folder} was saved quantised. Keep its `quantization` or `draft_quantization`.")
        if not self.holds(name):
            raise ValueError(f"The EAGLE-3 head in {self.folder} has no weight `{name.removeprefix('model.')}`.")
        tensor = self._readers[name]()
        if name.endswith(".weight") and (tensor.element_size() == 1 or not tensor.is_floating_point()):
            raise ValueError(
                f"`{name}` in {self.folder} is quantised to {dtype_name(tensor.dtype)}. Use the unquantised head."
            )
        return tensor

    def check_all_used(self, used: Collection[str]) -> None:
        """A head that ran without one of its weights would only be accepted less often, which nobody would trace."""
        unused = describe_unused(self._readers, [*used, *_NOT_NEEDED, _EMBEDDING])
        if unused:
            raise ValueError(
                f"The EAGLE-3 head in {self.folder} has weights that its config.json does not describe: {unused}. "
                "If they are `input_norm` or `fc_norm`, set `norm_before_fc` or `fc_norm` there."
            )

    def rewritten(self, folder: Path) -> None:
        if folder.resolve() == self.folder:
            self._list_tensors()


def _name_of(key: str) -> str:
    if key.startswith((HEAD, COLUMNS)):
        return key
    return "model." + key.removeprefix("model.").replace("midlayer.", "layers.0.")


def _unpickle(path: Path) -> dict[str, Tensor]:
    """Some published heads come only in this form. Nothing but tensors is unpickled, so no code in it runs."""
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # a damaged file raises nearly anything, and torch's message advises turning the guard off
        tensors = None
    if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
        raise ValueError(f"{path} is damaged, or holds more than named tensors. Download the head again.")
    return {str(key): tensor.detach() for key, tensor in tensors.items()}
