"""What drafters with a KV cache share: knowing how much of each row it holds."""

from abc import abstractmethod
from collections.abc import Sequence

from ..runners.base import Row
from ..stats import Stats
from .base import Drafter


class CachedDrafter(Drafter):
    has_logits = True
    max_prefill: int | None = None  # the tokens after these are fed one by one

    def __init__(self) -> None:
        # By slot: a length up to which the draft's cache is right, and the drafts that it holds after that.
        self._held: dict[int, tuple[int, list[int]]] = {}

    def forget(self, slot: int) -> None:
        self._held.pop(slot, None)

    def held(self, row: Row) -> int:
        """How many of the row's tokens are in the draft's cache. The last never counts: feeding it starts a draft."""
        length, drafts = self._held.get(row.slot, (0, []))
        for draft, token in zip(drafts, row.tokens[length : length + len(drafts)], strict=False):
            if draft != token:
                break
            length += 1
        return min(length, len(row.tokens) - 1)

    def catch_up(self, rows: Sequence[Row], stats: Stats) -> None:
        """Prefill the rows that are new, or that went on without the draft."""
        behind = self.rows_to_prefill(rows)
        if behind:
            seen = [Row(row.slot, row.tokens[:-1][: self.max_prefill], self.held(row), row.params) for row in behind]
            self.prefill(seen, stats)
            self._held |= {row.slot: (len(row.tokens), []) for row in seen}

    def rows_to_prefill(self, rows: Sequence[Row]) -> list[Row]:
        # A fully accepted round leaves two tokens unseen, which drafting takes in its stride.
        drafting = (row for row in rows if row.max_drafts)
        return [row for row in drafting if row.slot not in self._held or len(row.tokens) - self.held(row) > 2]

    @abstractmethod
    def prefill(self, rows: Sequence[Row], stats: Stats) -> None: ...

    def observe(self, rows: Sequence[Row]) -> None:
        self._held |= {row.slot: (len(row.tokens), row.draft.tokens[:-1]) for row in rows if row.draft.tokens}
