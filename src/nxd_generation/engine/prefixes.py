"""What each slot's cache still holds, so that a request can start from the longest prefix that any of them has."""

from collections.abc import Collection

from ..runners.base import Runner, common_prefix
from ..stats import Stats
from .request import Request

MIN_COPY = 8  # tokens; fewer cost less to prefill


class Prefixes:
    """With `keeps`, what a slot held moves to a free one before it is overwritten, in case its user comes back.

    So requests still run in the lowest slots, where the smallest batch bucket serves them.
    """

    def __init__(self, runner: Runner, stats: Stats, keeps: bool) -> None:
        self.runner, self.stats, self.keeps = runner, stats, keeps and runner.copies
        self._holders: dict[int, Request] = {}  # by slot, the oldest first

    def claim(self, request: Request, free: Collection[int]) -> None:
        """The request is about to write to its slot. Sets `cached` to what it can skip."""
        holders = self._holders if request.reuses_prefix else {}
        shared = {slot: self._shared(holder, request) for slot, holder in holders.items()}
        source = max(shared, key=shared.__getitem__, default=request.slot)
        own, best = shared.get(request.slot, 0), shared.get(source, 0)
        if self.keeps:
            self._move_aside(request.slot, own, [slot for slot in free if slot != source])
        if self.runner.copies and best > own and (best - own >= MIN_COPY or best == len(request.tokens) - 1):
            self.runner.copy(source, request.slot, best, self.stats)
            own = best
            if source in free and best >= holders[source].cached:
                del holders[source]  # this request now holds all of it
        request.cached = request.reused = own
        self.stats.reused_positions += own
        self._holders.pop(request.slot, None)
        self._holders[request.slot] = request

    def _shared(self, holder: Request, request: Request) -> int:
        """The last token never counts: feeding it gives the next one's logits."""
        return min(common_prefix(holder.tokens, request.tokens), holder.cached, len(request.tokens) - 1)

    def _move_aside(self, slot: int, reused: int, free: list[int]) -> None:
        holder = self._holders.get(slot)
        if holder is None or not free or min(holder.cached, holder.params.prompt_length) - reused < MIN_COPY:
            return
        ages = {each: age for age, each in enumerate(self._holders)}
        place = min(free, key=lambda each: ages.get(each, -1))
        self.runner.copy(slot, place, holder.cached, self.stats)
        self._holders.pop(place, None)
        self._holders[place] = holder
