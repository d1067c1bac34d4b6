"""Chooses tokens on the host, for the rows that came back from the device with logits only."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ..runners.base import Outcome
from ..sampling.host import HostSampler
from .request import Request


class BatchProcessor(Protocol):
    """Logits processors that must see all rows at once."""

    types: set[type]

    def process(self, requests: Sequence[Request], scores: Sequence[Tensor]) -> Sequence[Tensor]:
        """scores: one (vocabulary,) for each request."""


def sample_on_host(pending: Sequence[tuple[Request, Outcome]], shared: BatchProcessor | None) -> None:
    """Fill in each outcome's token."""
    samplers, logits = [], []
    for request, outcome in pending:
        request.sampler = request.sampler or HostSampler(request.params, shared.types if shared else ())
        assert outcome.logits is not None
        samplers.append(request.sampler)
        logits.append(outcome.logits[0])
    requests = [request for request, _ in pending]
    scores: Sequence[Tensor] = [s.process(r.tokens, x) for s, r, x in zip(samplers, requests, logits, strict=True)]
    if shared:
        scores = shared.process(requests, scores)
    for (request, outcome), sampler, raw, processed in zip(pending, samplers, logits, scores, strict=True):
        warped = sampler.warp(request.tokens, processed)
        _record(request, outcome, sampler.pick(len(request.tokens), warped), raw, warped)


def _record(request: Request, outcome: Outcome, token: int, logits: Tensor, scores: Tensor) -> None:
    outcome.tokens.append(token)
    if request.params.logprobs:
        outcome.logprobs.append(float(logits.log_softmax(-1)[token]))
        outcome.sampled_logprobs.append(float(scores.log_softmax(-1)[token]))
    if request.keep_scores:
        request.scores.append(scores.clone())
    if request.keep_logits:
        request.logits.append(logits.clone())
