"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..sampling.params import SamplingParams
from ..stats import Stats


@dataclass
class Draft:
    """Guessed tokens. Without `probs`, each is verified as if it had been the only one possible."""

    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)  # internal: they tune the confidence threshold
    probs: list[Tensor] = field(default_factory=list)  # each (vocabulary,), which the token was drawn from
    logits: list[Tensor] = field(default_factory=list)  # each (vocabulary,), for fuzzy acceptance


@dataclass
class Row:
    """One sequence's part in a call. The slot holds `tokens[:start]`, and the call adds the rest."""

    slot: int
    tokens: list[int]
    start: int
    params: SamplingParams
    wants_logits: bool = False
    max_drafts: int = 0
    min_confidence: float = 0.0  # a draft ends after a token less likely than this
    draft: Draft = field(default_factory=Draft)
    drafts_in_graph: bool = False  # then the runner fills in `draft`


@dataclass
class Outcome:
    """A row's new tokens. Without any, the host has to choose from `logits`."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
    logits: Tensor | None = None  # (steps, vocabulary)


class Runner(ABC):
    num_slots: int
    capacity: int  # tokens in a slot
    max_prompt_length: int
    vocab_size: int | None  # None until a subclass without a config has returned logits
    speculation_length: int  # 0 without a verify graph
    returns_logits: bool = True
    continues: bool = True  # prefill can add to a slot
    refills: bool = True  # a free slot can take a row while others are decoding

    @abstractmethod
    def samples(self, params: SamplingParams) -> bool:
        """Whether the device can choose this row's tokens."""

    def beyond_device(self, params: SamplingParams) -> list[str]:
        """For a runner that returns no logits: the names of the settings that it cannot apply."""
        return []

    def load(self) -> None:  # noqa: B027
        """Get ready for the first call."""

    @abstractmethod
    def prefill(self, rows: Sequence[Row], stats: Stats) -> list[Outcome]: ...

    @abstractmethod
    def decode(self, rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        """Each row has one token that its slot does not hold yet, and perhaps a draft to verify after it."""

    def agree(self, value: Any) -> Any:
        """The first process's `value`, where several run in step and must decide alike."""
        return value
