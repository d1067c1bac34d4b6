"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..modeling.lora import Adapter
from ..modeling.vision.images import Image
from ..sampling.params import SamplingParams
from ..stats import Stats
from .activations import ActivationLog
from .capabilities import Capabilities
from .costs import Costs
from .encoder_input import EncoderInput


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
    is_partial: bool = False  # more of its prompt follows, so a prefill chooses no token for it
    is_riding: bool = False  # it is a running row's decode step, in a prefill call
    encoder_input: EncoderInput | None = None  # a prefill encodes it first, unless the slot holds it
    activations: ActivationLog | None = None  # for the runner to add to
    images: Sequence[Image] = ()  # the prompt's


@dataclass(slots=True)
class Outcome:
    """A row's new tokens. Without any, the host has to choose from `logits`."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    logits: Tensor | None = None  # (steps, vocabulary)
    guided_scores: Tensor | None = None  # (vocabulary,), for the host to start from in place of the first logits


Reader = Callable[[Sequence[Row]], list[Outcome]]  # waits for a call, and gives the outcomes of these of its rows


class Scored(NamedTuple):
    """How likely one token was."""

    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens there, and their log-probabilities

    @classmethod
    def of(cls, token: int, logits: Tensor, top: int) -> "Scored":
        """logits: (vocabulary,)."""
        logprobs = logits.log_softmax(-1)
        values, ids = logprobs.topk(min(top, len(logprobs)))
        return cls(float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


class Runner(ABC):
    capabilities: Capabilities
    costs: Costs | None = None  # unknown for a `forward` of the user's own

    @abstractmethod
    def can_sample(self, params: SamplingParams) -> bool:
        """Whether the device can choose this row's tokens."""

    def load(self) -> None:  # noqa: B027
        """Get ready for the first call."""

    def recover(self) -> bool:
        """Clean up after a failed or abandoned call. Says whether that emptied the slots."""
        return False

    @abstractmethod
    def prefill(self, rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        """Add each row's tokens from its `start` on, and choose the next one.

        A partial row needs `can_extend`, and gets an empty outcome. A riding one needs `mixed_widths`.
        """

    @abstractmethod
    def decode(self, rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        """Each row has one token that its slot does not hold yet, and perhaps a draft to verify after it."""

    def use_adapters(self, by_slot: Mapping[int, Adapter]) -> None:
        """From now on these slots run with these adapters, and all others without. Needs `max_loras`."""
        raise NotImplementedError

    def launch(self, rows: Sequence[Row], stats: Stats) -> Reader:
        """Start `decode` without waiting for it. Needs `can_run_ahead`."""
        raise NotImplementedError

    def extend(self, row: Row, stats: Stats) -> None:
        """Prefill a part of a prompt, after which nothing is chosen. Needs `can_extend`."""
        raise NotImplementedError

    def score(self, row: Row, top: int, stats: Stats) -> list[Scored]:
        """Extend the slot by all but the row's last token, and score each token that follows one of those."""
        raise NotImplementedError

    def embed(self, row: Row, stats: Stats) -> Tensor:
        """Extend the slot by the row's tokens, and give their last hidden states (tokens, size). Needs `can_embed`."""
        raise NotImplementedError

    def write_slot(self, slot: int, tokens: list[int], layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        """See `Backend.write_slot`."""
        raise NotImplementedError

    def copy(self, source: int, slot: int, length: int, stats: Stats) -> None:
        """Give `slot` the first `length` positions of `source`. Needs `can_copy_slots`."""
        raise NotImplementedError

    def earliest_restart(self, slot: int, of_draft: bool = False) -> int:
        """The lowest position, other than 0, from which the slot can be continued; or its fused draft's cache."""
        return 0

    def saved_position(self, slot: int) -> int:
        """A position that the slot can be continued from even if it is lower than that; 0 if there is none."""
        return 0

    def broadcast(self, value: Any) -> Any:
        """The first process's `value`, where several run in step and must decide alike."""
        return value
