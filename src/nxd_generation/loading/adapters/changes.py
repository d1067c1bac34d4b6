"""From an adapter's tensors, under PEFT's names, to what it does to each weight of its base."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ...modeling.lora import LowRank
from .config import MERGE_WITH_PEFT, AdapterConfig

_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"\.(token_adapter\.base_layer|base_layer|modules_to_save)(?=\.)")
_KEY = re.compile(
    r"(?P<module>.+)\.(?P<role>lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(\.weight)?"
)
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


@dataclass
class Change:
    """What happens to one weight, in this order. Matrices count as (outputs, inputs), and a table as it is stored."""

    whole: Tensor | None = None  # takes its place
    token_ids: list[int] | None = None
    token_rows: Tensor | None = None  # (tokens, inputs), in place of those rows
    low_rank: LowRank | None = None
    magnitudes: Tensor | None = None  # (outputs,), DoRA's length of each row (Liu et al. 2024, arXiv 2402.09353)

    @property
    def tensors(self) -> list[Tensor]:
        factors = self.low_rank[:2] if self.low_rank else ()
        return [each for each in (self.whole, *factors, self.magnitudes, self.token_rows) if each is not None]

    @property
    def is_nothing(self) -> bool:
        """As for the layers of a vision tower that training on text alone never reached."""
        return len(self.tensors) == 2 and self.low_rank is not None and not self.low_rank.b.any()

    def apply(self, matrix: Tensor) -> Tensor:
        """All that comes after `whole`, for matrix (outputs, inputs). Gives a float32 copy."""
        merged = matrix.to(torch.float32, copy=True)
        if self.token_rows is not None:
            merged[self.token_ids] = self.token_rows.float()
        if self.low_rank is not None:
            merged.addmm_(self.low_rank.b.float(), self.low_rank.a.float(), alpha=self.low_rank.scale)
        if self.magnitudes is not None:
            merged *= (self.magnitudes.float() / merged.norm(dim=1))[:, None]
        return merged


def read_changes(
    tensors: Mapping[str, Tensor], config: AdapterConfig, scales: Mapping[str, float]
) -> dict[str, Change]:
    """By the weight's name in the model that PEFT wrapped. `scales`, by module, outrank the config's."""
    changes: dict[str, Change] = defaultdict(Change)
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        name = _WRAPPERS.sub("", key.removeprefix(_PREFIX))
        if match := _KEY.fullmatch(name):
            parts[match["module"]][match["role"]] = tensor
        elif ".lora_" in name:
            raise ValueError(f"Its tensor `{key:.200}` is not part of a known kind of LoRA. {MERGE_WITH_PEFT}.")
        elif ".original_module." not in name:  # the base's own copy of a module that the adapter replaces
            changes[name].whole = tensor

    for module, by_role in parts.items():
        change = changes[f"{module}.weight"]
        if _TOKEN_ROWS in by_role:
            change.token_rows = by_role.pop(_TOKEN_ROWS)
            change.token_ids = _token_ids(module, config)
        if by_role:
            change.magnitudes = by_role.pop("lora_magnitude_vector", None)
            _check_dora(module, by_role, config.use_dora, change.magnitudes)
            change.low_rank = LowRank(*_factors(module, by_role, config), scales.get(module, config.scale_of(module)))
    return dict(changes)


def _factors(module: str, by_role: Mapping[str, Tensor], config: AdapterConfig) -> tuple[Tensor, Tensor]:
    if any(tensor.ndim != 2 for tensor in by_role.values()):
        raise ValueError(f"`{module:.200}` is neither a linear layer nor an embedding. {MERGE_WITH_PEFT}.")
    if by_role.keys() == {"lora_A", "lora_B"}:
        a, b = by_role["lora_A"], by_role["lora_B"]
    elif by_role.keys() == {"lora_embedding_A", "lora_embedding_B"}:
        a, b = by_role["lora_embedding_B"].T, by_role["lora_embedding_A"].T
    else:
        raise ValueError(f"It has only one of the two matrices for `{module:.200}`. Save it again with PEFT.")
    if not len(a) == b.shape[1] == config.rank_of(module):
        raise ValueError(
            f"Its matrices for `{module:.200}` have the shapes {tuple(a.shape)} and {tuple(b.shape)}, but `r` and "
            f"`rank_pattern` give it the rank {config.rank_of(module)}. Use the config that was saved with them."
        )
    return a, b


def _check_dora(module: str, by_role: Mapping[str, Tensor], use_dora: bool, magnitudes: Tensor | None) -> None:
    if use_dora != (magnitudes is not None):
        raise ValueError(f"`use_dora` disagrees with its tensors for `{module:.200}`. Use the config saved with them.")
    if use_dora and "lora_embedding_A" in by_role:
        raise ValueError(f"`use_dora` is not supported for the embedding `{module:.200}`. {MERGE_WITH_PEFT}.")


def _token_ids(module: str, config: AdapterConfig) -> list[int]:
    ids = config.token_ids_of(module)
    if not isinstance(ids, list) or not ids or not all(type(token) is int for token in ids):
        raise ValueError(f"`trainable_token_indices` must list the tokens whose rows it has for `{module:.200}`.")
    return ids
