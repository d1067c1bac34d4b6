"""Drafters that were compiled into the target's graph; graphs/drafting.py has their steps."""

from collections.abc import Sequence

from ..engine.slot_pool import SlotPool
from ..runners.base import Draft, Outcome, Row
from ..runners.costs import Costs
from ..runners.graph import GraphRunner
from ..stats import Stats
from .base import BuiltinDrafter
from .cached import CachedDrafter


class InGraphDrafter(BuiltinDrafter):
    """Early exit, multi-token prediction and EAGLE-3. The target's passes leave all they need, so none falls behind."""

    has_logits = True
    has_confidence = True

    def __init__(self, costs: Costs) -> None:
        self._costs = costs

    def drafting_seconds(self, slots: int, steps: float) -> float:
        return self._costs.drafting_in_graph(slots, steps)

    def propose(self, rows: Sequence[Row]) -> list[Draft]:
        for row in rows:
            row.drafts_in_graph = row.max_drafts > 0
        return [Draft() for _ in rows]


class FusedDrafter(InGraphDrafter, CachedDrafter):
    """A draft model, with a cache of its own."""

    def __init__(self, runner: GraphRunner, slots: SlotPool, capacity: int, stats: Stats) -> None:
        InGraphDrafter.__init__(self, runner.costs)
        CachedDrafter.__init__(self, slots, runner.costs.fused_draft)
        self.capacity = capacity
        self._runner = runner
        self._stats = stats

    def prefill(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._runner.prefill_draft(row, self._stats)
            self.record(row.slot, row.start, row.tokens[row.start :])

    def observe(self, rows: Sequence[Row], outcomes: Sequence[Outcome]) -> None:
        for row in rows:
            if row.drafts_in_graph:
                start = self.num_cached(row)
                self.record(row.slot, start, row.tokens[start:], drafts=row.draft.tokens[:-1])
