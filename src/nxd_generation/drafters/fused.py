"""A draft model that was compiled into the target's graphs."""

from collections.abc import Sequence

from ..runners.base import Row
from ..runners.graph import GraphRunner
from ..stats import Stats
from .cached import CachedDrafter


class FusedDrafter(CachedDrafter):
    def __init__(self, runner: GraphRunner, capacity: int) -> None:
        super().__init__()
        self._runner, self.capacity = runner, capacity

    def prefill(self, rows: Sequence[Row], stats: Stats) -> None:
        for row in rows:
            self._runner.prefill_chunks("draft_prefill", row, stats)

    def propose(self, rows: Sequence[Row], stats: Stats) -> None:
        """The fused graph drafts for itself, and its runner fills in `draft` afterwards."""
