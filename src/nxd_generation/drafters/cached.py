"""What drafters with a KV cache share: knowing how much of each row it holds."""

from abc import abstractmethod
from collections.abc import Sequence

from ..runners.base import Outcome, Row, common_prefix
from .base import Drafter


class CachedDrafter(Drafter):
    has_logits = _has_confidence = True
    max_prefill: int | None = None  # the tokens after these are fed one by one

    def __init__(self) -> None:
        # By slot: a length up to which the draft's cache is right, and the drafts that it holds after that.
        self._held: dict[int, tuple[int, list[int]]] = {}
        self._sequences: dict[int, list[int]] = {}  # whose tokens those are

    def forget(self, slot: int) -> None:
        self._held.pop(slot, None)
        self._sequences.pop(slot, None)

    def _restart(self, slot: int, tokens: list[int]) -> None:
        length, _ = self._held.pop(slot, (0, []))
        if self.max_prefill is None and (shared := min(length, common_prefix(self._sequences.get(slot, []), tokens))):
            self._held[slot] = (shared, [])
        self._sequences[slot] = tokens

    def held(self, row: Row) -> int:
        """How many of the row's tokens are in the draft's cache. The last never counts: feeding it starts a draft."""
        length, drafts = self._held.get(row.slot, (0, []))
        for draft, token in zip(drafts, row.tokens[length : length + len(drafts)], strict=False):
            if draft != token:
                break
            length += 1
        return min(length, len(row.tokens) - 1)

    def rewind(self, slot: int, tokens: list[int], index: int) -> None:
        """The slot's `tokens` are about to be replaced from `index` on. What comes back the same stays valid."""
        length, drafts = self._held.get(slot, (0, []))
        if index < length:
            self._held[slot] = (index, tokens[index:length] + drafts)

    def _catch_up(self, rows: Sequence[Row]) -> None:
        """Prefill the rows that are new, or that went on without the draft."""
        behind = self.rows_to_prefill(rows)
        if behind:
            seen = [Row(row.slot, row.tokens[:-1][: self.max_prefill], self.held(row), row.params) for row in behind]
            self.prefill(seen)
            self._held |= {row.slot: (len(row.tokens), []) for row in seen}

    def rows_to_prefill(self, rows: Sequence[Row]) -> list[Row]:
        # A fully accepted round leaves two tokens unseen, which drafting takes in its stride.
        drafting = (row for row in rows if row.max_drafts)
        return [row for row in drafting if row.slot not in self._held or len(row.tokens) - self.held(row) > 2]

    @abstractmethod
    def prefill(self, rows: Sequence[Row]) -> None: ...

    def observe(self, rows: Sequence[Row], outcomes: Sequence[Outcome]) -> None:
        self._held |= {row.slot: (len(row.tokens), row.draft.tokens[:-1]) for row in rows if row.draft.tokens}
