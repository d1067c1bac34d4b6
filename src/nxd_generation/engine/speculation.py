"""The engine's steps around a verify pass: decide how much to draft, draft, and learn from the outcome."""

import time
from collections.abc import Sequence

from ..drafters.base import Drafter
from ..drafters.schedule import ConfidenceGate, DraftLength, Pacer
from ..runners.base import Outcome, Row, Runner
from ..stats import Stats
from .request import Request


class Speculation:
    def __init__(self, drafter: Drafter, length: DraftLength, gate: ConfidenceGate, pacer: Pacer | None) -> None:
        self.drafter, self.length, self.gate, self.pacer = drafter, length, gate, pacer
        self._fixed = (length.initial, gate.threshold)

    def admit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request.reuses_prefix:
                self.drafter._restart(request.slot, request.tokens)
            else:
                self.drafter.forget(request.slot)
            self.length.forget(request.slot)

    def draft(self, requests: Sequence[Request], rows: Sequence[Row]) -> None:
        is_paused = self.pacer is not None and not self.pacer.is_drafting
        for request, row in zip(requests, rows, strict=True):
            # A first token comes from prefill or from here, and must not depend on which. A mask covers one step.
            if not request.num_generated or request.next_mask or (is_paused and not request.must_repeat):
                continue
            count, gate = self._fixed if request.must_repeat else (self.length.of(row.slot), self.gate.threshold)
            # The target adds a token of its own, and the last draft is never fed to the drafter.
            room = min(request.max_length - 1, self.drafter.capacity + 1) - len(row.tokens)
            row.max_drafts, row.min_confidence = max(0, min(count, room)), gate
        self.drafter._catch_up(rows)
        self._began = time.perf_counter()  # catching up is paid once, and says nothing about the next round
        for row, draft in zip(rows, self.drafter.propose(rows), strict=True):
            row.draft = draft

    def learn(self, rows: Sequence[Row], outcomes: Sequence[Outcome], runner: Runner, stats: Stats) -> None:
        self.drafter.observe(rows, outcomes)
        drafted = [(row, outcome) for row, outcome in zip(rows, outcomes, strict=True) if row.draft.tokens]
        for row, outcome in drafted:
            # A fused graph drafts on past an EOS, and those drafts do not count.
            ends = (i + 1 for i, token in enumerate(row.draft.tokens) if token in row.params.eos_token_ids)
            offered = next(ends, len(row.draft.tokens))
            accepted = min(len(outcome.tokens) - 1, offered)
            stats.drafted_tokens += offered
            stats.accepted_tokens += accepted
            self.length.update(row.slot, offered, accepted)
            self.gate.update(row.draft.confidences[:offered], accepted)
        stats.rounds += bool(drafted)
        if self.pacer is None:
            return
        seconds = runner.agree(time.perf_counter() - self._began)
        if drafted:
            self.pacer.record_round(sum(len(outcome.tokens) for outcome in outcomes) / len(rows), seconds)
        else:
            self.pacer.record_plain_step(seconds)
