"""Fits an adapter's changes to the model that it is for, from that model's config alone."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from transformers import PretrainedConfig

from ...compat import skip_initialisation
from ...modeling.checkpoint import ModelCheckpoint
from ...modeling.families import Family, auto_class, family_of
from ...modeling.schemes import take_scheme
from ...modeling.weight_names import HEAD, spellings, text_model_keys, tower_keys
from .changes import Change
from .config import MERGE_WITH_PEFT, AdapterConfig


@dataclass(frozen=True)
class FittedAdapter:
    changes: dict[str, Change]  # by the names that a Checkpoint reads
    config: PretrainedConfig  # of the merged model, which may have more tokens and a head of its own
    tower_changes: dict[str, Change]  # those of a vision tower


class BaseModel:
    """The names and shapes of a model's weights."""

    def __init__(self, config: PretrainedConfig) -> None:
        self._config = config
        self._family = family_of(config)
        self._embedding = f"{self._family.embedding}.weight"
        unquantised = copy.deepcopy(config)
        take_scheme(unquantised)
        with torch.device("meta"), skip_initialisation():
            model = auto_class(config).from_config(unquantised, attn_implementation="eager")
        self._shapes = {name: tuple(tensor.shape) for name, tensor in ModelCheckpoint(model).tensors.items()}
        self._names = {spelling: name for name in self._shapes for spelling in spellings(name)}

    def fit(self, changes: Mapping[str, Change], adapter: AdapterConfig) -> FittedAdapter:
        """Raises ValueError if the adapter is for another model."""
        own = {self._own_name(name): changes[key] for name, key in text_model_keys(changes, self._family).items()}
        of_tower = {name: changes[key] for name, key in tower_keys(changes).items() if not changes[key].is_nothing}
        if not (own or of_tower):
            raise ValueError("It changes nothing in the model that generates the text. Save it again with PEFT.")
        if self._config.is_encoder_decoder and self._embedding in own:
            raise ValueError(f"It changes the embedding that the encoder and the decoder share. {MERGE_WITH_PEFT}.")
        config = copy.deepcopy(self._config)
        if config.tie_word_embeddings:
            config.tie_word_embeddings = _share_with_head(own, self._embedding, adapter)
        shapes = self._shapes
        table = own.get(self._embedding, Change()).whole
        if table is not None and table.ndim == 2:
            config.vocab_size = len(table)
            shapes = shapes | {name: (len(table), shapes[name][1]) for name in (self._embedding, HEAD)}
        for name, change in own.items():
            check_shapes(name, change, shapes[name], self._family)
        if config.vocab_size != self._config.vocab_size and own.get(HEAD, Change()).whole is None:
            raise ValueError(
                "It has more tokens than its base, but no head. Save it with `save_embedding_layers=True`."
            )
        self._check_has_all_layers(own, adapter)
        return FittedAdapter(own, config, of_tower)

    def _own_name(self, name: str) -> str:
        if name not in self._names:
            raise _for_another_model(f"it changes `{name:.200}`, which this `{self._config.model_type}` does not have")
        return self._names[name]

    def _check_has_all_layers(self, changes: Mapping[str, Change], adapter: AdapterConfig) -> None:
        """An adapter for a model with fewer layers of the same width would pass every other check."""
        ends = tuple(f".{target}.weight" for target in adapter.targets)
        adapted = tuple(end for end in ends if any(name.endswith(end) for name in changes))
        for name, shape in self._shapes.items():
            if name.endswith(adapted) and len(shape) == 2 and name not in changes and not _is_idle(name, changes):
                raise _for_another_model(f"it has nothing for `{name}`, which is among its `target_modules`")


def _is_idle(name: str, changes: Mapping[str, Change]) -> bool:
    """Releases of transformers differ in whether a layer that shares another's cache has these two."""
    layer, _, projection = name.removesuffix(".weight").rpartition(".")
    return projection in ("k_proj", "v_proj") and any(other.startswith(f"{layer}.") for other in changes)


def _share_with_head(changes: dict[str, Change], embedding: str, adapter: AdapterConfig) -> bool:
    """Give a tied head what PEFT shares with it. Says whether the two weights are still the same."""
    table = changes.get(embedding, Change())
    head = changes.get(HEAD, Change())
    if head.token_rows is None:
        head = dataclasses.replace(head, token_ids=table.token_ids, token_rows=table.token_rows)
    if adapter.ties_head and head.whole is None:
        head = dataclasses.replace(head, whole=table.whole)
    if head.tensors:
        changes[HEAD] = head
    if len(table.tensors) != len(head.tensors) or table.token_ids != head.token_ids:
        return False
    return not (table.low_rank or head.low_rank) and all(map(torch.equal, table.tensors, head.tensors))


def check_shapes(name: str, change: Change, stored: tuple[int, ...], family: Family) -> None:
    shape = stored[::-1] if family.is_transposed(name) else stored
    fits = change.whole is None or change.whole.shape == stored
    if change.low_rank is not None:
        fits &= (len(change.low_rank.b), change.low_rank.a.shape[1]) == shape
    if change.magnitudes is not None:
        fits &= change.magnitudes.shape == shape[:1]
    if change.token_rows is not None and change.token_ids is not None:
        fits &= change.token_rows.shape == (len(change.token_ids), shape[-1])
        fits &= min(change.token_ids) >= 0 and max(change.token_ids) < shape[0]
    if not fits:
        found = " and ".join(str(tuple(tensor.shape)) for tensor in change.tensors)
        raise _for_another_model(f"its tensors {found} do not fit `{name}`, which is {shape} here")


def _for_another_model(why: str) -> ValueError:
    return ValueError(f"It was made for another base model: {why}. Use it with the model that it was trained on.")
