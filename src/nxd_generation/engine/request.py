"""One sequence on its way through the engine, and the rules that end it."""

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ..modeling.lora import Adapter
from ..modeling.vision.images import Image
from ..runners.activations import ActivationLog
from ..runners.base import Outcome, Scored
from ..runners.encoder_input import EncoderInput
from ..sampling.host import HostSampler
from ..sampling.params import SamplingParams
from .confidence import ConfidenceWindow


class Status(enum.Enum):
    """Where a request stands, until it has a `finish_reason`."""

    WAITING = enum.auto()  # for a slot, or for its turn to claim the one that it has
    PREFILLING = enum.auto()
    DECODING = enum.auto()  # its slot holds all its tokens but the last


class MaskSource(Protocol):
    def __call__(self, tokens: list[int], drafts: Sequence[int] = ()) -> np.ndarray | None:
        """A bit for each token that may follow a row's `tokens` and allowed `drafts`. None allows all."""


@dataclass(eq=False)
class NegativePrompt:
    """For guidance: a second sequence, in a slot of its own, that gains the same tokens as the request."""

    tokens: list[int]
    guidance_scale: float
    slot: int = -1


@dataclass(eq=False)
class Request:
    # What is asked for.
    tokens: list[int]  # the prompt, without padding, then the output
    params: SamplingParams
    max_length: int  # prompt included
    max_time: float | None = None  # seconds from when it is added
    stop: Callable[[list[int]], bool] | None = None
    confidence_window: ConfidenceWindow | None = None
    masker: MaskSource | None = None
    embeds: Tensor | None = None  # (prompt length, size), in place of the prompt's own
    encoder_input: EncoderInput | None = None
    images: Sequence[Image] = ()
    negative: NegativePrompt | None = None
    adapter: Adapter | None = None
    activations: ActivationLog | None = None
    pool: Callable[[Tensor], Tensor] | None = None  # makes an `embedding` of its hidden states, in place of an answer
    keep_scores: bool = False
    keep_logits: bool = False
    scores_prompt: bool = False
    num_prompt_top: int = 0  # how many of the likeliest tokens each of those scores comes with
    must_repeat: bool = False  # its seeded tokens depend on where rounds end, so its drafts may not adapt

    # What it may start from.
    prefix_reuse: bool = False  # whatever any slot holds
    sample_group: object = None  # even without that, what the other samples of its prompt left
    cache_salt: Hashable = None  # all that its cache depends on besides tokens, images and adapter; must match
    past: Sequence[tuple[Tensor, Tensor]] = ()  # each layer's keys and values (kv_heads, n, dim) of its first tokens

    # Where it stands.
    slot: int = -1
    status: Status = Status.WAITING
    num_reused: int = 0  # how many of its tokens it found in a slot
    num_reported: int = 0  # how many new tokens have gone out in deltas
    is_scored: bool = False  # `prompt_scores` is complete
    is_suspect: bool = False  # it was in a step that failed, and runs alone until it has decoded
    mask: np.ndarray | None = None  # a bit for each token that may come next
    sampler: HostSampler | None = None  # made when the host first has to choose
    finish_reason: str | None = None
    error: Exception | None = None  # with the finish reason `error`

    # What was asked for about each new token.
    logprobs: list[float] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    scores: list[Tensor] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)
    prompt_scores: list[Scored] = field(default_factory=list)  # of the prompt's tokens, from the second on
    hidden_states: list[Tensor] = field(default_factory=list)  # each chunk's (tokens, size), until they are pooled
    embedding: Tensor | None = None  # (size,)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.params.prompt_length

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[self.params.prompt_length :]

    @property
    def num_prompt_tokens(self) -> int:
        """What the user sent, which is the encoder's input if there is one."""
        return self.encoder_input.length if self.encoder_input else self.params.prompt_length

    @property
    def reads_only(self) -> bool:
        """Whether it has work to do even if it may not generate."""
        return self.scores_prompt or self.pool is not None

    @property
    def num_slots(self) -> int:
        return 1 if self.negative is None else 2

    @property
    def slots(self) -> list[int]:
        return [self.slot] if self.negative is None else [self.slot, self.negative.slot]

    @property
    def awaits_scores(self) -> bool:
        return self.scores_prompt and not self.is_scored

    @property
    def may_reuse(self) -> bool:
        """A prompt that is read out has to be computed, and a guided one prefills with its negative prompt."""
        if self.reads_only or self.activations is not None or self.negative is not None or self.past:
            return False
        return self.prefix_reuse or self.sample_group is not None

    def reason_to_finish(self, tokens: list[int]) -> str | None:
        """Why the request would end with `tokens`. Asked after every token, so a block of them stops exactly."""
        if tokens[-1] in self.params.eos_token_ids:
            return "eos"
        if self.stop is not None and self.stop(tokens):
            return "stop"
        if len(tokens) >= self.max_length:
            return "length"
        return None

    def update_mask(self) -> None:
        """Ask its grammar, if it has one, which tokens may come next."""
        if self.masker is None:
            return
        try:
            self.mask = self.masker(self.tokens)
        except ValueError as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.finish_reason = "error"

    def append(self, outcome: Outcome) -> None:
        """Take a step's tokens, up to the first that ends the request."""
        if self.params.logprobs:
            self.logprobs += outcome.logprobs
            self.sampled_logprobs += outcome.sampled_logprobs
        if self.params.confidence_measure:
            self.confidences += outcome.confidences

        for token in outcome.tokens:
            self.tokens.append(token)
            self.finish_reason = self.reason_to_finish(self.tokens)
            if self.confidence_window is not None:
                self._check_confidence(self.confidence_window)
            if self.finish_reason:
                self.truncate(self.num_generated)
                return

        if self.negative is not None:
            self.negative.tokens += outcome.tokens

    def _check_confidence(self, window: ConfidenceWindow) -> None:
        window.add(self.confidences[self.num_generated - 1])
        if window.is_below_threshold and self.finish_reason in (None, "length"):
            self.finish_reason = "low_confidence"

    def stop_at(self, num_generated: int, reason: str = "stop") -> None:
        """End the request with that many new tokens, dropping any beyond them."""
        if self.num_generated > num_generated or self.finish_reason != "eos":
            self.finish_reason = reason
        self.truncate(num_generated)

    def truncate(self, num_generated: int) -> None:
        del self.tokens[self.params.prompt_length + num_generated :]
        del self.logprobs[num_generated:]
        del self.sampled_logprobs[num_generated:]
        del self.top_logprobs[num_generated:]
        del self.confidences[num_generated:]
        del self.scores[num_generated:]
        del self.logits[num_generated:]

    def take_delta(self) -> "Delta":
        tokens = self.tokens[self.params.prompt_length + self.num_reported :]
        self.num_reported += len(tokens)
        return Delta(self, tokens, self.finish_reason)


class Delta(NamedTuple):
    """What a request gained in one step."""

    request: Request
    tokens: list[int]
    finish_reason: str | None
