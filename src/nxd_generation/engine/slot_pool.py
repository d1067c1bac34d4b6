"""Which slots are free, and what each one holds. That outlives a request, so a later one can start from it."""

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..modeling.vision.spans import shared_length
from ..runners.capabilities import Capabilities
from .request import Request

MIN_COPY = 8  # tokens; fewer cost less to prefill


@dataclass
class SlotContents:
    tokens: list[int] = field(default_factory=list)  # those whose state is in the cache
    images: Sequence[tuple] = ()  # the identities of its prompt's
    cache_salt: Hashable = None
    adapter: object = None
    sample_group: object = None
    prompt_length: int = 0
    claimed_at: int = -1
    earliest_restart: int = 0  # that of the slot that it is copied from, since the copy may not have run yet
    saved_position: int | None = None  # likewise; None once that copy has run


class SlotCopy(NamedTuple):
    source: int
    slot: int
    length: int


class SlotPool:
    """Bookkeeping only. Whoever writes to a slot's cache says so with `write` or `forget`.

    `earliest_restart` and `saved_position` are the runner's, which also knows of writes that no request kept.
    """

    def __init__(
        self,
        capabilities: Capabilities,
        earliest_restart: Callable[[int], int] = lambda slot: 0,
        saved_position: Callable[[int], int] = lambda slot: 0,
    ) -> None:
        self.capabilities = capabilities
        self._earliest_restart = earliest_restart
        self._saved_position = saved_position
        # A heap, since the lowest slots fit the smallest batch bucket. `release_all` first fills it.
        self.free: list[int] = []
        self._contents: defaultdict[int, SlotContents] = defaultdict(SlotContents)
        self._clock = itertools.count()

    def acquire(self) -> int:
        return heapq.heappop(self.free)

    def release(self, slot: int) -> None:
        heapq.heappush(self.free, slot)

    def release_all(self) -> None:
        self.free = list(range(self.capabilities.num_slots))

    def tokens(self, slot: int) -> list[int]:
        return self._contents[slot].tokens

    def length(self, slot: int) -> int:
        return len(self._contents[slot].tokens)

    def write(self, slot: int, start: int, tokens: list[int]) -> None:
        """The slot now holds `tokens` from `start` on, and nothing of use after them."""
        held = self._contents[slot].tokens
        assert start <= len(held), "a slot is filled without gaps"
        held[start:] = tokens

    def note_copied(self, slot: int) -> None:
        """The copy to it has run, so from now on the runner knows where it can restart."""
        self._contents[slot].earliest_restart = 0
        self._contents[slot].saved_position = None

    def awaits_copy(self, slot: int) -> bool:
        return self._contents[slot].saved_position is not None

    def forget(self, slot: int) -> None:
        self._contents[slot] = SlotContents()

    def forget_all(self) -> None:
        self._contents.clear()

    def earliest_restart(self, slot: int) -> int:
        """The lowest position, other than 0, from which the slot can be continued."""
        return max(self._earliest_restart(slot), self._contents[slot].earliest_restart)

    def saved_position(self, slot: int) -> int:
        copied = self._contents[slot].saved_position
        return self._saved_position(slot) if copied is None else copied

    def latest_restart(self, slot: int, length: int) -> int:
        """The highest position up to `length` from which the slot can be continued."""
        if length >= self.earliest_restart(slot):
            return length
        saved = self.saved_position(slot)
        return saved if saved <= length else 0

    def _copied(self, contents: SlotContents, source: int) -> SlotContents:
        """`contents`, for a slot that is about to get its state from `source`."""
        return replace(
            contents, earliest_restart=self.earliest_restart(source), saved_position=self.saved_position(source)
        )

    def num_reusable(self, slot: int, request: Request) -> int:
        """How many of the request's tokens the slot holds. The last never counts: feeding it gives the next logits."""
        return self.latest_restart(slot, self._num_shared(slot, self.tokens(slot), request))

    def _num_shared(self, slot: int, tokens: list[int], request: Request) -> int:
        """The same if the slot held `tokens`, and could be continued from anywhere."""
        contents = self._contents[slot]
        if not (request.may_reuse and self.capabilities.can_extend):
            return 0
        if contents.cache_salt != request.cache_salt or contents.adapter is not request.adapter:
            return 0
        if not request.prefix_reuse and contents.sample_group is not request.sample_group:
            return 0
        length = min(_common_prefix(tokens, request.tokens), len(request.tokens) - 1)
        return shared_length(contents.images, request.images, length)

    def gains_by_waiting(self, request: Request, prefilling: Iterable[Request]) -> bool:
        """Whether it could start from a longer prefix once those requests' prompts are in their slots."""
        later = max((self._num_reusable_after(each, request) for each in prefilling), default=0)
        if not later:
            return False
        now = max(self.num_reusable(slot, request) for slot in range(self.capabilities.num_slots))
        return _is_worth_copying(later, now, request)

    def _num_reusable_after(self, prefilling: Request, request: Request) -> int:
        """Recurrent layers go on only from near a prompt's end, so a shared system prompt is not worth a wait."""
        length = self._num_shared(prefilling.slot, prefilling.tokens, request)
        is_too_early = (
            self.capabilities.is_recurrent and length < len(prefilling.tokens) - self.capabilities.save_margin
        )
        return 0 if is_too_early else length

    def deal_by_prefix(self, requests: list[Request]) -> None:
        """Swap the slots of requests that have not started, so that none overwrites the prefix of another."""
        requests = [request for request in requests if request.prefix_reuse and request.negative is None]
        if len(requests) < 2:
            return
        slots = [request.slot for request in requests]
        offers = [(self.num_reusable(slot, request), slot, request) for request in requests for slot in slots]
        for length, slot, request in sorted(offers, key=lambda offer: -offer[0]):
            if length >= MIN_COPY and slot in slots and request in requests:
                request.slot = slot
                slots.remove(slot)
                requests.remove(request)
        for request, slot in zip(requests, slots, strict=True):
            request.slot = slot

    def assign(self, request: Request, num_cached: int) -> None:
        """The request's slot holds its first `num_cached` tokens, and will hold the rest."""
        self._contents[request.slot] = SlotContents(
            tokens=request.tokens[:num_cached],
            images=[image.identity for image in request.images],
            cache_salt=request.cache_salt,
            adapter=request.adapter,
            sample_group=request.sample_group,
            prompt_length=request.params.prompt_length,
            claimed_at=next(self._clock),
        )

    def claim(self, request: Request) -> list[SlotCopy]:
        """Start the request from the longest prefix that any slot holds. Gives the copies to run first."""
        num_cached = self.num_reusable(request.slot, request)
        copies = []
        origin = SlotContents()
        if request.may_reuse and self.capabilities.can_copy_slots:
            lengths = [self.num_reusable(slot, request) for slot in range(self.capabilities.num_slots)]
            longest = max(lengths)
            source = lengths.index(longest)
            if request.prefix_reuse:
                copies += self._move_aside(request.slot, num_cached, keep=source if longest else None)
            if _is_worth_copying(longest, num_cached, request):
                copies.append(SlotCopy(source, request.slot, longest))
                num_cached = longest
                origin = self._copied(origin, source)
                if source in self.free and longest == self.length(source):
                    self.forget(source)  # the request now holds all of it
        self.assign(request, num_cached)
        self._contents[request.slot].earliest_restart = origin.earliest_restart
        self._contents[request.slot].saved_position = origin.saved_position
        request.num_reused = num_cached
        return copies

    def _move_aside(self, slot: int, num_reused: int, keep: int | None) -> list[SlotCopy]:
        """Save another prompt that is about to be overwritten, in case its conversation goes on.

        It takes the free slot that was claimed longest ago. So requests still run in the lowest slots.
        """
        contents = self._contents[slot]
        candidates = [each for each in self.free if each != keep]
        num_lost = min(len(contents.tokens), contents.prompt_length) - num_reused
        if not candidates or num_lost < MIN_COPY:
            return []
        destination = min(candidates, key=lambda each: self._contents[each].claimed_at)
        self._contents[destination] = self._copied(replace(contents, claimed_at=next(self._clock)), slot)
        return [SlotCopy(slot, destination, len(contents.tokens))]

    def move_down(self, request: Request, limit: int) -> list[SlotCopy]:
        """Give a running request a free slot below `limit`. Gives the copies to run first.

        Only the free slot that was claimed longest ago loses its contents, as it would to the next request. The slot
        that is left behind then counts as that one.
        """
        oldest_first = sorted(self.free, key=lambda each: (self._contents[each].claimed_at, each >= limit))
        destination = next(each for each in oldest_first if each < limit)
        copies = []
        if destination != oldest_first[0] and self.length(destination) >= MIN_COPY:
            copies.append(self._transfer(destination, oldest_first[0]))
        copies.append(self._transfer(request.slot, destination))
        self.free[self.free.index(destination)] = request.slot
        heapq.heapify(self.free)
        request.slot = destination
        return copies

    def _transfer(self, source: int, slot: int) -> SlotCopy:
        self._contents[slot] = self._copied(self._contents[source], source)
        self.forget(source)
        return SlotCopy(source, slot, self.length(slot))


def _is_worth_copying(length: int, num_cached: int, request: Request) -> bool:
    saves_prefill = length == len(request.tokens) - 1 and length > num_cached
    return saves_prefill or length - num_cached >= MIN_COPY


def _common_prefix(a: list[int], b: list[int]) -> int:
    """By bisection, since slices compare far faster than a loop over tokens."""
    lengths = range(1, min(len(a), len(b)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: a[:length] != b[:length])
