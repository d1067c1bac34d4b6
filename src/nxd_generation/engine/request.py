"""One sequence on its way through the engine, and the rules that end it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from ..sampling.host import HostSampler
from ..sampling.params import SamplingParams


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, without padding, then the output
    params: SamplingParams
    max_length: int  # prompt included
    stop: Callable[[list[int]], bool] | None = None
    keep_scores: bool = False
    keep_logits: bool = False

    slot: int = -1
    finish_reason: str | None = None
    sampler: HostSampler | None = None  # made when the host first has to choose
    logprobs: list[float] = field(default_factory=list)
    sampled_logprobs: list[float] = field(default_factory=list)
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
            if self.finish_reason:
                return self._truncate(self.num_generated)

    def stop_at(self, num_generated: int) -> None:
        """End the request with that many new tokens, dropping any beyond them."""
        if self.num_generated > num_generated or self.finish_reason != "eos":
            self.finish_reason = "stop"
        self._truncate(num_generated)

    def _truncate(self, num_generated: int) -> None:
        del self.tokens[self.params.prompt_length + num_generated :]
        for steps in (self.logprobs, self.sampled_logprobs, self.scores, self.logits):
            del steps[num_generated:]
