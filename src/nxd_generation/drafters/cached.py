"""What drafters with a KV cache share: keeping it up with each row."""

from abc import abstractmethod
from collections.abc import Sequence

from ..engine.request import Request
from ..engine.slot_pool import SlotPool
from ..runners.base import Row
from ..runners.costs import PassCost
from .base import BuiltinDrafter

MAX_UNSEEN = 2  # a fully accepted round leaves two tokens unseen, which drafting takes in its stride


class CachedDrafter(BuiltinDrafter):
    """`slots` says what the draft's cache holds. A row has the same slot there as in the target."""

    has_logits = True
    has_confidence = True

    def __init__(self, slots: SlotPool, pass_cost: PassCost | None) -> None:
        self.slots = slots
        self.pass_cost = pass_cost
        self._num_checked: dict[int, int] = {}  # by slot, how far its tokens are known to be the row's

    def start(self, request: Request) -> None:
        num_cached = self.slots.num_reusable(request.slot, request)
        self.slots.assign(request, num_cached)
        self._num_checked[request.slot] = num_cached

    def forget(self, slot: int) -> None:
        self.slots.forget(slot)
        self._num_checked[slot] = 0

    def rewind(self, slot: int, length: int) -> None:
        """The row's tokens from `length` on are about to be replaced. What comes back the same stays valid."""
        self._num_checked[slot] = min(self._num_checked[slot], length)

    def num_cached(self, row: Row) -> int:
        """How many of the row's tokens are in the draft's cache. The last never counts: feeding it starts a draft."""
        cached = self.slots.tokens(row.slot)
        end = min(len(cached), len(row.tokens) - 1)
        length = min(self._num_checked[row.slot], end)
        while length < end and cached[length] == row.tokens[length]:
            length += 1
        return self.slots.latest_restart(row.slot, length)

    def record(self, slot: int, start: int, tokens: list[int], drafts: Sequence[int] = ()) -> None:
        """From `start` on, the slot now holds these of its row's tokens, and then `drafts`."""
        self.slots.write(slot, start, [*tokens, *drafts])
        self._num_checked[slot] = start + len(tokens)

    def catch_up(self, rows: Sequence[Row]) -> None:
        """Prefill the rows that are new, or that went on without the draft."""
        behind = self.rows_to_prefill(rows)
        if behind:
            self.prefill([self._missing_part(row) for row in behind])

    def catch_up_seconds(self, rows: Sequence[Row]) -> float:
        if self.pass_cost is None:
            return 0.0
        unseen = [len(row.tokens) - self.num_cached(row) for row in rows]
        return sum(self.pass_cost.seconds(count) for count in unseen if count > MAX_UNSEEN)

    def _missing_part(self, row: Row) -> Row:
        start = self.num_cached(row)
        return Row(row.slot, row.tokens[:-1], start, row.params, encoder_input=row.encoder_input, images=row.images)

    def rows_to_prefill(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if row.max_drafts and self._is_behind(row)]

    def _is_behind(self, row: Row) -> bool:
        return not self.slots.tokens(row.slot) or len(row.tokens) - self.num_cached(row) > MAX_UNSEEN

    @abstractmethod
    def prefill(self, rows: Sequence[Row]) -> None:
        """Add each row's tokens to the draft's cache, and `record` them."""
