"""One sequence on its way through the engine, and the rules that end it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ..runners.base import Scored
from ..sampling.host import HostSampler
from ..sampling.params import SamplingParams
from .confidence import ConfidenceWatch


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, without padding, then the output
    params: SamplingParams
    max_length: int  # prompt included
    stop: Callable[[list[int]], bool] | None = None
    keep_scores: bool = False
    keep_logits: bool = False
    watch: ConfidenceWatch | None = None
    next_mask: Callable[[list[int]], np.ndarray] | None = None  # a bit for each token that may follow these
    embeds: Tensor | None = None  # (prompt length, size)
    reuses_prefix: bool = False
    scores_prompt: bool = False
    must_repeat: bool = False  # its seeded tokens depend on where rounds end, so its drafts may not adapt

    slot: int = -1
    cached: int = -1  # how many positions its slot holds; -1 until it has claimed the slot
    reused: int = 0  # how many of those it found there
    is_prefilled: bool = False
    finish_reason: str | None = None
    sampler: HostSampler | None = None  # made when the host first has to choose
    logprobs: list[float] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    prompt_scores: list[Scored] = field(default_factory=list)  # from the second token on
    scores: list[Tensor] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.params.prompt_length

    def reason_to_finish(self, tokens: list[int]) -> str | None:
        """Why the request would end with `tokens`. Asked after every token, so a block of them stops exactly."""
        if tokens[-1] in self.params.eos_token_ids:
            return "eos"
        if self.stop is not None and self.stop(tokens):
            return "stop"
        return "length" if len(tokens) >= self.max_length else None

    def extend(self, tokens: list[int]) -> None:
        """Append tokens up to the first that ends the request."""
        for token in tokens:
            self.tokens.append(token)
            self.finish_reason = self.reason_to_finish(self.tokens)
            is_sagging = self.watch is not None and self.watch.sags_with(self.confidences[self.num_generated - 1])
            if is_sagging and self.finish_reason in (None, "length"):
                self.finish_reason = "low_confidence"
            if self.finish_reason:
                return self._truncate(self.num_generated)

    def stop_at(self, num_generated: int, reason: str = "stop") -> None:
        """End the request with that many new tokens, dropping any beyond them."""
        if self.num_generated > num_generated or self.finish_reason != "eos":
            self.finish_reason = reason
        self._truncate(num_generated)

    def restart(self) -> None:
        """Forget the slot, and whatever a failed step left, so that a new engine can go on from these tokens."""
        self.slot, self.cached, self.is_prefilled = -1, -1, False
        self._truncate(self.num_generated)

    def _truncate(self, num_generated: int) -> None:
        del self.tokens[self.params.prompt_length + num_generated :]
        for steps in (
            self.logprobs,
            self.sampled_logprobs,
            self.confidences,
            self.top_logprobs,
            self.scores,
            self.logits,
        ):
            del steps[num_generated:]
