"""Schedule, run, record."""

import sys
import time

from ..runners.base import Outcome, Row, Runner
from ..sampling.params import SamplingParams
from ..stats import Stats
from .host_sampling import BatchProcessor, sample_on_host
from .overlap import Overlap
from .prefixes import Prefixes
from .request import Request
from .scheduler import Scheduler
from .speculation import Speculation


class Engine:
    """A new engine starts clean: a slot is valid only as far as a request of this engine has filled it.

    With `prefill_budget`, running rows get a decode step after every so many prompt tokens. See `Prefixes` for
    `keeps_prefixes`.
    """

    def __init__(
        self,
        runner: Runner,
        batch_processor: BatchProcessor | None = None,
        speculation: Speculation | None = None,
        stats: Stats | None = None,
        prefill_budget: int = sys.maxsize,
        keeps_prefixes: bool = False,
    ) -> None:
        self.runner, self.batch_processor, self.speculation = runner, batch_processor, speculation
        self.scheduler = Scheduler(runner.num_slots, runner.refills)
        self.stats = stats or Stats()
        self._prefixes = Prefixes(runner, self.stats, keeps_prefixes)
        self._budget = self._allowance = prefill_budget
        # A round's length is not known until it is read, so the next one cannot be laid out before that.
        self._overlap = Overlap(runner, self.stats) if runner.runs_ahead and speculation is None else None

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        request.reuses_prefix &= self.runner.continues and self.batch_processor is None and not request.scores_prompt
        if len(request.tokens) >= request.max_length and not request.scores_prompt:
            request.finish_reason = "length"
        else:
            self.scheduler.add(request)

    def abort(self, request: Request, reason: str = "stop") -> None:
        request.finish_reason = request.finish_reason or reason
        self.scheduler.remove(request)

    def step(self) -> list[Request]:
        """Prefill requests that have a slot, or else decode all that are ready. Returns those that moved on."""
        began, in_graphs = time.perf_counter(), self.stats.graph_seconds
        admitted = self.scheduler.admit()
        if self.speculation:
            self.speculation.admit(admitted)
        is_decode_due = self._allowance <= 0 and any(request.is_prefilled for request in self.scheduler.running)
        if requests := [] if is_decode_due else self._next_prompts():
            self._prefill(requests)
            self.stats.prefill_seconds += time.perf_counter() - began
        elif requests := [request for request in self.scheduler.running if request.is_prefilled]:
            requests = self._decode(requests)
            self._allowance = self._budget
            self.stats.decode_graph_seconds += self.stats.graph_seconds - in_graphs
            self.stats.decode_seconds += time.perf_counter() - began
        return requests

    def _next_prompts(self) -> list[Request]:
        prompts = []
        for request in self.scheduler.running:
            if request.cached < 0:
                self._prefixes.claim(request, self.scheduler.free)
                # If only the last token is missing, the next decode step feeds it.
                request.is_prefilled = 0 < request.cached == len(request.tokens) - 1
            if not request.is_prefilled:
                prompts.append(request)
                if request.reuses_prefix or request.scores_prompt or self._budget < sys.maxsize:
                    break  # the next one may share this one's tokens
        return prompts

    def _prefill(self, requests: list[Request]) -> None:
        first = requests[0]
        stop = min(len(first.tokens), first.cached + self._budget)
        self._allowance -= stop - first.cached
        if first.scores_prompt and not first.num_generated:
            self._score(first, min(stop + 1, len(first.tokens)))
        elif stop < len(first.tokens):
            self.runner.extend(Row(first.slot, first.tokens[:stop], first.cached, SamplingParams()), self.stats)
            first.cached = stop
        else:
            rows = [self._row(request, request.cached) for request in requests]
            self._record(requests, self._finish_on_host(requests, rows, self.runner.prefill(rows, self.stats)))

    def _score(self, request: Request, stop: int) -> None:
        row = Row(request.slot, request.tokens[:stop], request.cached, SamplingParams())
        request.prompt_scores[request.cached :] = self.runner.score(row, request.params.top_logprobs, self.stats)
        request.cached, request.is_prefilled = stop - 1, stop == len(request.tokens)
        if request.is_prefilled and stop >= request.max_length:
            self.abort(request, "length")

    def _decode(self, requests: list[Request]) -> list[Request]:
        """Plain decoding is a round with no drafts. Returns the requests that it served."""
        if self._overlap:
            needs_host = any(request.next_mask or self._wants_logits(request) for request in requests)
            requests, rows, outcomes = self._overlap.decode(requests, self._row, may_run_ahead=not needs_host)
        else:
            rows = [self._row(request) for request in requests]
            if self.speculation:
                self.speculation.draft(requests, rows)
            outcomes = self.runner.decode(rows, self.stats)
        self._finish_on_host(requests, rows, outcomes)
        if self.speculation:
            self.speculation.learn(rows, outcomes, self.runner, self.stats)
        self._record(requests, outcomes)
        return requests

    def _finish_on_host(self, requests: list[Request], rows: list[Row], outcomes: list[Outcome]) -> list[Outcome]:
        pending = [each for each in zip(requests, rows, outcomes, strict=True) if not each[2].tokens]
        if pending:
            sample_on_host(pending, self.batch_processor)
            self.stats.host_sampled_steps += 1
        return outcomes

    def _wants_logits(self, request: Request) -> bool:
        on_host = request.keep_scores or request.keep_logits or self.batch_processor is not None
        return on_host or not self.runner.samples(request.params)

    def _row(self, request: Request, start: int | None = None) -> Row:
        """By default, the row of a decode step."""
        start = len(request.tokens) - 1 if start is None else start
        mask = request.next_mask(request.tokens) if request.next_mask else None
        return Row(
            request.slot, request.tokens, start, request.params, self._wants_logits(request), mask, request.embeds
        )

    def _record(self, requests: list[Request], outcomes: list[Outcome]) -> None:
        for request, outcome in zip(requests, outcomes, strict=True):
            if request.params.logprobs:
                request.logprobs += outcome.logprobs
                request.sampled_logprobs += outcome.sampled_logprobs
            if request.params.confidence_measure:
                request.confidences += outcome.confidences
            request.extend(outcome.tokens)
            request.cached, request.is_prefilled = len(request.tokens) - 1, True
            if request.finish_reason:
                self.scheduler.remove(request)
