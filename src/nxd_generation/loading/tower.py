"""A vision tower's weights, from a folder or from a model in memory. Their `config` is the whole model's."""

import copy
from collections.abc import Collection
from pathlib import Path

from transformers import PretrainedConfig, PreTrainedModel

from ..modeling.checkpoint import ModelCheckpoint
from ..modeling.vision.towers import tower_type
from ..modeling.weight_names import tower_keys
from .weights import FolderCheckpoint


class FolderTower(FolderCheckpoint):
    def __init__(self, folder: Path, config: PretrainedConfig) -> None:
        self._open(folder, copy.deepcopy(config))
        self.is_tied = bool(config.tie_word_embeddings)

    @property
    def is_empty(self) -> bool:
        """A checkpoint that was cut down to its text model may have kept the projection."""
        return not any(name.startswith(tower_type(self.config).layers_path) for name in self._weights)

    def _own_keys(self, keys: Collection[str]) -> dict[str, str]:
        return tower_keys(keys)


class ModelTower(ModelCheckpoint):
    def __init__(self, model: PreTrainedModel) -> None:
        self.config = copy.deepcopy(model.config)
        self.is_tied = bool(self.config.tie_word_embeddings)
        state = model.state_dict()
        self._share({name: state[key] for name, key in tower_keys(state).items()})
