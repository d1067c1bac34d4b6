"""Checks that an adapter fits the tables of a model with `max_loras`."""

import re
from pathlib import PurePath

import torch
from transformers import PretrainedConfig

from ...config import NxDNeuronConfig, dtype_name
from ...messages import logger
from ...modeling.families import family_of
from ...modeling.lora import Adapter, LowRank
from ...modeling.weight_names import HEAD
from .base_model import BaseModel
from .changes import Change
from .files import PeftAdapter, naming

MAX_NAME_LENGTH = 200
_MERGE = "Merge it in, by passing it to `from_pretrained` or the command in place of the model"
_MIXTURE = re.compile(r"\.(experts|block_sparse_moe|mlp\.gate|mlp\.router)\.")


class SwappableReader:
    """For one model. It needs no weights, so a command can check its adapters before the long work."""

    def __init__(self, model_config: PretrainedConfig, config: NxDNeuronConfig) -> None:
        if not config.max_loras:
            raise ValueError(
                "The model has no room for adapters. Compile it with `max_loras` (--max_loras) of at least 1. "
                "To merge one adapter in, load it in place of the model."
            )
        self._config = config
        self._base = BaseModel(model_config)
        family = family_of(model_config)
        self._tables = {
            HEAD,
            *(f"{name}.weight" for name in (family.embedding, family.position_table, family.per_layer_table)),
        }

    def read(self, adapter: PeftAdapter) -> Adapter:
        fitted = adapter.fit(self._base)
        with naming(adapter.label):
            if not fitted.changes:
                raise ValueError(f"It changes only the vision tower, which cannot swap adapters. {_MERGE}.")
            factors = {name: self._low_rank(name, change) for name, change in fitted.changes.items()}
            swappable = Adapter(factors, changes_tower=bool(fitted.tower_changes))
            if swappable.rank > self._config.max_lora_rank:
                raise ValueError(
                    f"Its rank is {swappable.rank}, and the model's `max_lora_rank` is {self._config.max_lora_rank}. "
                    f"Compile the model with `max_lora_rank={swappable.rank}` (--max_lora_rank), or merge the adapter."
                )
        self._warn_of_another_name(adapter)
        return swappable

    def _low_rank(self, name: str, change: Change) -> LowRank:
        if change.magnitudes is not None:
            problem = "It has `use_dora`"
        elif change.token_rows is not None:
            problem = "It has `trainable_token_indices`"
        elif name in self._tables or "embed_positions" in name or "relative_attention_bias" in name:
            problem = f"It changes the embedding or head `{name}`"
        elif change.whole is not None or change.low_rank is None:
            problem = f"It replaces `{name}` (`modules_to_save` or `bias`)"
        elif _MIXTURE.search(name):
            problem = f"It changes `{name}`, in a mixture of experts"
        else:
            self._check_range(name, change.low_rank)
            return change.low_rank
        raise ValueError(f"{problem}, and only plain LoRA on linear layers can be swapped in. {_MERGE}.")

    def _check_range(self, name: str, factors: LowRank) -> None:
        """Other rows multiply an entry by zeros, so an infinity in it would reach them all."""
        largest = max(float(factors.a.abs().max()), float(factors.b.abs().max()) * abs(factors.scale))
        if largest > torch.finfo(self._config.torch_dtype).max:
            raise ValueError(
                f"Scaled by `lora_alpha`, its values for `{name}` overflow {dtype_name(self._config.torch_dtype)}. "
                "Check its config, or choose a wider `torch_dtype`."
            )

    def _warn_of_another_name(self, adapter: PeftAdapter) -> None:
        """Only a warning: mirrors, local copies and quantised twins of one model all have other names."""
        ours = self._config.checkpoint_id
        theirs = adapter.config.base_model
        if ours and theirs and PurePath(ours).name.casefold() != PurePath(theirs).name.casefold():
            logger.warning("%s was trained on %r, and this model is %r. Its shapes fit.", adapter.label, theirs, ours)


def check_adapter_name(name: object, argument: str) -> None:
    """A name goes into logs, messages and lists of models."""
    if not (isinstance(name, str) and name.isprintable() and name.strip() == name and 0 < len(name) <= MAX_NAME_LENGTH):
        raise ValueError(
            f"`{argument}` must be from 1 to {MAX_NAME_LENGTH} printable characters, with no space at either end; "
            f"got {name!r:.80}."
        )
