"""A checkpoint with an adapter merged into each weight as it is read."""

import copy
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ...config import dtype_name
from ...messages import logger
from ...modeling.checkpoint import Checkpoint, View
from ...modeling.families import family_of
from ...modeling.weight_names import HEAD
from .base_model import FittedAdapter, check_shapes
from .changes import Change


class Merged(View):
    """The sums are float32, and are then rounded to `dtype`."""

    def __init__(self, checkpoint: Checkpoint, changes: Mapping[str, Change], dtype: torch.dtype) -> None:
        super().__init__(checkpoint)
        self.config = copy.deepcopy(checkpoint.config)
        self._changes = changes
        self._dtype = dtype
        self._family = family_of(self.config)

    def changes(self, name: str) -> bool:
        return name in self._changes or name == HEAD

    def read(self, name: str) -> Tensor:
        stored_name = f"{self._family.embedding}.weight" if name == HEAD and self.whole.is_tied else name
        change = self._changes.get(name)
        if change is None:
            return self.whole.read(stored_name)
        weight = self.whole.read(stored_name) if change.whole is None else change.whole
        if change.low_rank is not None or change.token_rows is not None:
            weight = change.apply(weight.T).T if self._family.is_transposed(name) else change.apply(weight)
        return weight.to(self._dtype)

    def check_all_used(self, used: Collection[str]) -> None:
        self.whole.check_all_used(used)


def merge(checkpoint: Checkpoint, adapter: FittedAdapter, dtype: torch.dtype) -> Merged:
    if dtype != torch.float32:
        logger.warning(
            "The merged weights are rounded to %s, so tokens may differ from PEFT's. To keep them exact, set "
            "`torch_dtype` to float32, or load the adapter into its base with `max_loras`.",
            dtype_name(dtype),
        )
    merged = Merged(checkpoint, adapter.changes, dtype)
    merged.config.vocab_size = adapter.config.vocab_size
    merged.config.tie_word_embeddings = adapter.config.tie_word_embeddings
    merged.is_tied = checkpoint.is_tied and adapter.config.tie_word_embeddings
    return merged


def merge_tower(tower: Checkpoint, adapter: FittedAdapter, dtype: torch.dtype) -> Merged:
    for name, change in adapter.tower_changes.items():
        check_shapes(name, change, tuple(tower.outline(name).shape), family_of(tower.config))
    return Merged(tower, adapter.tower_changes, dtype)
