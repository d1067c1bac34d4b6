"""From which positions each slot can be continued. A ring overwrites its oldest entries, so not from all."""

from collections import defaultdict
from collections.abc import Iterable

from ..modeling.state import RewindLimit


class Rewinds:
    """Follows every write to one model's slots, rejected drafts and abandoned steps included."""

    def __init__(self, limits: Iterable[RewindLimit], is_fused_draft: bool = False) -> None:
        self.limits = set(limits)
        self._is_recurrent = any(limit.save_margin for limit in self.limits)
        if is_fused_draft and self._is_recurrent:
            # A round feeds its token before the last once more, so it needs the state before that one too.
            self.limits = {RewindLimit(limit.size - 1, limit.distance - 1) for limit in self.limits}
        self._ends: defaultdict[int, int] = defaultdict(int)  # by slot, how far it was written since position 0
        self._floors: defaultdict[int, int] = defaultdict(int)  # by slot, if it went on from its saved position
        self._saved: defaultdict[int, int] = defaultdict(int)
        self._save_margin = min((limit.save_margin for limit in self.limits), default=0)

    def earliest_restart(self, slot: int) -> int:
        """The lowest position, other than 0, at which the slot can take its next token."""
        end = self._ends[slot]
        return max([self._floors[slot], *(end - limit.distance for limit in self.limits if end > limit.size)])

    def saved_position(self, slot: int) -> int:
        """One more position from which recurrent layers can go on, near the end of their last prefill; or 0."""
        return self._saved[slot]

    def write(self, slot: int, start: int, count: int) -> None:
        """Note a write that is about to happen, or refuse it."""
        if not self.limits:
            return
        earliest = self.earliest_restart(slot)
        saved = self._saved[slot]
        if 0 < start < earliest and start != saved:
            layers, field = (
                ("recurrent", "speculation_length") if self._is_recurrent else ("sliding-window", "prefill_chunk_size")
            )
            raise ValueError(
                f"Slot {slot} cannot go back to position {start}: its {layers} layers have overwritten what "
                f"comes before. Go on from position {earliest} or later, start again from 0, or compile with a larger "
                f"`{field}`, which keeps more."
            )
        if start < max(earliest, 1):  # nothing in the ring leads up to it
            self._ends[slot] = 0
            self._floors[slot] = start and start + 1
        self._ends[slot] = max(start + count, self._ends[slot])
        if 0 < self._save_margin < count:
            self._saved[slot] = start + count - self._save_margin
        elif start < saved:
            self._saved[slot] = 0

    def copy(self, source: int, slot: int) -> None:
        for by_slot in (self._ends, self._floors, self._saved):
            by_slot[slot] = by_slot[source]
