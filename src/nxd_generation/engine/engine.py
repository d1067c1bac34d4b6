"""Schedule, run, record."""

import time

from ..runners.base import Outcome, Row, Runner
from ..stats import Stats
from .host_sampling import BatchProcessor, sample_on_host
from .request import Request
from .scheduler import Scheduler
from .speculation import Speculation


class Engine:
    """Holds no state of the model's: a slot is valid up to its request's length, so a new engine starts clean."""

    def __init__(
        self,
        runner: Runner,
        batch_processor: BatchProcessor | None = None,
        speculation: Speculation | None = None,
        stats: Stats | None = None,
    ) -> None:
        self.runner, self.batch_processor, self.speculation = runner, batch_processor, speculation
        self.scheduler = Scheduler(runner.num_slots, runner.refills)
        self.stats = stats or Stats()

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        if len(request.tokens) >= request.max_length:
            request.finish_reason = "length"
        else:
            self.scheduler.add(request)

    def abort(self, request: Request, reason: str = "stop") -> None:
        request.finish_reason = request.finish_reason or reason
        self.scheduler.remove(request)

    def step(self) -> list[Request]:
        """Prefill the requests that just got a slot, or else decode all. Returns those that gained tokens."""
        began = time.perf_counter()
        admitted = self.scheduler.admit()
        requests = admitted or list(self.scheduler.running)
        if not requests:
            return []
        outcomes = self._prefill(requests) if admitted else self._decode(requests)
        for request, outcome in zip(requests, outcomes, strict=True):
            self._record(request, outcome)
        if admitted:
            self.stats.prefill_seconds += time.perf_counter() - began
        else:
            self.stats.decode_seconds += time.perf_counter() - began
        return requests

    def _prefill(self, requests: list[Request]) -> list[Outcome]:
        if self.speculation:
            self.speculation.admit(requests)
        rows = [self._row(request, 0) for request in requests]
        return self._finish_on_host(requests, rows, self.runner.prefill(rows, self.stats))

    def _decode(self, requests: list[Request]) -> list[Outcome]:
        """Plain decoding is a round with no drafts."""
        rows = [self._row(request, len(request.tokens) - 1) for request in requests]
        if self.speculation:
            self.speculation.draft(requests, rows)
        outcomes = self._finish_on_host(requests, rows, self.runner.decode(rows, self.stats))
        if self.speculation:
            self.speculation.learn(rows, outcomes, self.runner, self.stats)
        return outcomes

    def _finish_on_host(self, requests: list[Request], rows: list[Row], outcomes: list[Outcome]) -> list[Outcome]:
        pending = [each for each in zip(requests, rows, outcomes, strict=True) if not each[2].tokens]
        if pending:
            sample_on_host(pending, self.batch_processor)
            self.stats.host_sampled_steps += 1
        return outcomes

    def _row(self, request: Request, start: int) -> Row:
        on_host = request.keep_scores or request.keep_logits or self.batch_processor is not None
        wants_logits = on_host or not self.runner.samples(request.params)
        return Row(request.slot, request.tokens, start, request.params, wants_logits)

    def _record(self, request: Request, outcome: Outcome) -> None:
        if request.params.logprobs:
            request.logprobs += outcome.logprobs
            request.sampled_logprobs += outcome.sampled_logprobs
        request.extend(outcome.tokens)
        if request.finish_reason:
            self.scheduler.remove(request)
