"""What the engine asks of a model."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..sampling.params import SamplingParams
from ..stats import Stats


@dataclass(slots=True)
class Draft:
    """Guessed tokens. Without `probs`, each is verified as if it had been the only one possible."""

    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)  # internal: they tune the confidence threshold
    probs: list[Tensor] = field(default_factory=list)  # each (vocabulary,), which the token was drawn from
    logits: list[Tensor] = field(default_factory=list)  # each (vocabulary,), for fuzzy acceptance


@dataclass(slots=True)
class Row:
    """One sequence's part in a call. The slot holds `tokens[:start]`, and the call adds the rest."""

    slot: int
    tokens: list[int]
    start: int
    params: SamplingParams
    wants_logits: bool = False
    mask: np.ndarray | None = None  # a bit for each token that may come next
    embeds: Tensor | None = None  # (prompt length, size), in place of the prompt's own
    max_drafts: int = 0
    min_confidence: float = 0.0  # a draft ends after a token less likely than this
    draft: Draft = field(default_factory=Draft)
    drafts_in_graph: bool = False  # then the runner fills in `draft`
    is_ahead: bool = False  # `tokens` lacks the one to feed, which the call before this one is still choosing


@dataclass(slots=True)
class Outcome:
    """A row's new tokens. Without any, the host has to choose from `logits`."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    logits: Tensor | None = None  # (steps, vocabulary)
    scores: Tensor | None = None  # (vocabulary,), for the host to start from in place of the first logits


Reader = Callable[[Sequence[Row]], list[Outcome]]  # waits for a call, and gives the outcomes of these of its rows


def common_prefix(a: list[int], b: list[int]) -> int:
    """By bisection, since slices compare far faster than a loop over tokens."""
    return bisect.bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda n: a[:n] != b[:n])


class Scored(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens there, and their log-probabilities

    @classmethod
    def of(cls, token: int, logits: Tensor, top: int) -> "Scored":
        """logits: (vocabulary,)."""
        logprobs = logits.log_softmax(-1)
        values, ids = logprobs.topk(min(top, len(logprobs)))
        return cls(float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


class Runner(ABC):
    num_slots: int
    capacity: int  # tokens in a slot
    max_prompt_length: int
    vocab_size: int | None  # None until a subclass without a config has returned logits
    speculation_length: int  # 0 without a verify graph
    returns_logits: bool = True
    continues: bool = True  # prefill can add to a slot
    embedding_size: int | None = None  # if a prompt may come as embeddings
    copies: bool = False  # one slot can be copied to another
    refills: bool = True  # a free slot can take a row while others are decoding
    runs_ahead: bool = False  # a decode step can be launched before the last one is read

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

    def launch(self, rows: Sequence[Row], stats: Stats) -> Reader:
        """Start `decode` without waiting for it. Only if it `runs_ahead`."""
        raise NotImplementedError

    def extend(self, row: Row, stats: Stats) -> None:
        """Prefill a part of a prompt, after which nothing is chosen. Only if it `continues`."""
        raise NotImplementedError

    def score(self, row: Row, top: int, stats: Stats) -> list[Scored]:
        """Extend the slot by all but the row's last token, and score each token that follows one of those."""
        raise NotImplementedError

    def copy(self, source: int, slot: int, length: int, stats: Stats) -> None:
        """Only if it `copies`."""
        raise NotImplementedError

    def agree(self, value: Any) -> Any:
        """The first process's `value`, where several run in step and must decide alike."""
        return value
