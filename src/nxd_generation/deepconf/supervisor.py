"""Watches the traces of one prompt between the engine's steps: sets the threshold, and ends the run on consensus."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..engine.confidence import SCORES, ConfidenceWatch, cutoff
from ..engine.engine import Engine
from ..engine.request import Request
from ..generation.early_stopping import warn_about_window
from .voting import Trace, count_votes, has_consensus

MIN_VOTES = 2  # one trace always agrees with itself


@dataclass
class Supervisor:
    """Traces are judged in the order in which they started, so the result depends neither on slots nor on timing.

    While the last warm-up traces finish, later ones already fill the free slots, and are judged once there is a
    threshold. Offline, `warmup` is all traces.
    """

    decode: Callable[[list[int]], str]
    extract: Callable[[str], Any]
    score: str | None
    window: int
    warmup: int
    eta: float | None
    threshold: float | None
    consensus: float | None
    is_online: bool
    on_trace: Callable[[Trace], None] | None

    traces: list[Trace] = field(default_factory=list)
    dropped_tokens: int = 0  # generated before the threshold was known, and then cut
    busy_slots: int = 0
    offered_slots: int = 0
    _is_watching: bool = False
    _judged: int = 0

    def __call__(self, engine: Engine, requests: Sequence[Request], stepped: Sequence[Request]) -> None:
        if engine.scheduler.waiting and engine.stats.decode_seconds:
            self.busy_slots += len(stepped)
            self.offered_slots += engine.runner.num_slots
        if not self._is_watching:
            self._report_warm_up(requests)
            if self._judged < self.warmup:
                return
            self._start_watching(engine, requests)
        while self._judged < len(requests):
            if self._is_settled():
                return self._call_off(engine, requests[self._judged :])
            if not requests[self._judged].finish_reason:
                return
            self._add(requests[self._judged])

    def _is_settled(self) -> bool:
        if not self.consensus or sum(trace.has_vote for trace in self.traces) < MIN_VOTES:
            return False
        return has_consensus(count_votes(self.traces, self.score is not None), self.consensus)

    def _report_warm_up(self, requests: Sequence[Request]) -> None:
        while self._judged < self.warmup and requests[self._judged].finish_reason:
            self._add(requests[self._judged])

    def _start_watching(self, engine: Engine, requests: Sequence[Request]) -> None:
        self._is_watching = True
        if self.threshold is None and self.eta is not None and self.traces:
            self.threshold = cutoff([trace.score for trace in self.traces], self.eta)
        for trace in self.traces:
            self._grant_vote(trace)
        if not self.is_online or self.threshold is None:
            return
        warn_about_window(self.window, requests[0].max_length - requests[0].params.prompt_length)
        for request in requests[self.warmup :]:
            request.watch = watch = ConfidenceWatch(self.window, self.threshold)
            count = next((i + 1 for i, each in enumerate(request.confidences) if watch.sags_with(each)), None)
            if count and (count < request.num_generated or request.finish_reason in (None, "length")):
                self.dropped_tokens += request.num_generated - count
                request.stop_at(count, "low_confidence")
                engine.abort(request)

    def _call_off(self, engine: Engine, requests: Sequence[Request]) -> None:
        for request in requests:
            request.finish_reason = "consensus"
            engine.abort(request)
            self._add(request)

    def _add(self, request: Request) -> None:
        self._judged += 1
        if not request.num_generated:  # it never got a slot
            return
        tokens, reason = request.tokens[request.params.prompt_length :], str(request.finish_reason)
        text = self.decode(tokens)
        answer = None if reason in ("low_confidence", "consensus") else self.extract(text)
        score = float(SCORES[self.score or "lowest_group"](request.confidences, self.window))
        is_warmup = self.is_online and self._judged <= self.warmup
        self.traces.append(Trace(text, tokens, request.confidences, reason, answer, score, is_warmup))
        if self._is_watching:
            self._grant_vote(self.traces[-1])
        if self.on_trace:
            self.on_trace(self.traces[-1])

    def _grant_vote(self, trace: Trace) -> None:
        trace.has_vote = trace.answer is not None and (self.threshold is None or trace.score >= self.threshold)
