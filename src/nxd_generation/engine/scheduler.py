"""Decides what each step runs. First come, first served; it holds no tensors and never takes a slot back."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..graphs.buckets import cover
from ..modeling.vision.images import Image
from ..modeling.vision.spans import chunk_end, within
from .compaction import Compaction
from .request import Request, Status
from .slot_pool import SlotCopy, SlotPool

UNLIMITED = sys.maxsize


@dataclass
class Batch:
    """One step's work."""

    chunks: dict[Request, int] = field(default_factory=dict)  # the prompts to prefill, and how many tokens of each
    decoding: list[Request] = field(default_factory=list)  # with chunks, they ride in the same call
    started: list[Request] = field(default_factory=list)  # those that have just claimed their slots
    moved: list[Request] = field(default_factory=list)  # those that have just gone to a lower slot
    copies: list[SlotCopy] = field(default_factory=list)  # to run first

    @property
    def requests(self) -> list[Request]:
        return [*self.decoding, *self.chunks]

    @property
    def is_prefill(self) -> bool:
        return bool(self.chunks)


class Scheduler:
    """Prompts go first, and a step takes up to `prefill_budget` of their tokens.

    Running requests ride in those steps where the runner can mix rows. Elsewhere they get a decode step after every
    `prefill_budget` prompt tokens. With `lockstep`, all requests take each step together. Only requests that
    `decode_plainly` may ride or change their slots, since a drafter sees neither.
    """

    def __init__(
        self,
        slots: SlotPool,
        prefill_budget: int = UNLIMITED,
        lockstep: bool = False,
        decode_plainly: Callable[[Sequence[Request]], bool] = lambda requests: True,
        compaction: Compaction | None = None,
    ) -> None:
        self.slots = slots
        self.prefill_budget = prefill_budget
        self.lockstep = lockstep
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._capabilities = slots.capabilities
        self._decode_plainly = decode_plainly
        self._compaction = compaction
        self._prefilled_since_decode = 0

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
            for slot in request.slots:
                self.slots.release(slot)
        elif request in self.waiting:
            self.waiting.remove(request)

    def schedule(self) -> Batch:
        self._admit()
        suspects = [request for request in self.running if request.is_suspect]
        active = suspects[:1] or self.running
        batch = Batch()
        if any(request.status is not Status.DECODING for request in active):
            self._schedule_prefill(batch, active)
        elif active and not suspects:
            self._move_down(batch)
        if not batch.chunks:
            batch.decoding = _decoding(active)
        if batch.decoding:
            self._prefilled_since_decode = 0
        return batch

    def _admit(self) -> None:
        if self.running and not self._capabilities.continuous_batching:
            return
        num_running = len(self.running)
        while self.waiting and self._has_room_for(self.waiting[0]):
            request = self.waiting.popleft()
            request.slot = self.slots.acquire()
            if request.negative is not None:
                request.negative.slot = self.slots.acquire()
            self.running.append(request)
        self.slots.deal_by_prefix(self.running[num_running:])

    def _has_room_for(self, request: Request) -> bool:
        """An adapter that is in use never gives way. Later requests wait too, or a rare adapter could starve."""
        if request.num_slots > len(self.slots.free):
            return False
        if request.adapter is None:
            return True
        return len({each.adapter for each in (*self.running, request)} - {None}) <= self._capabilities.max_loras

    def _schedule_prefill(self, batch: Batch, active: list[Request]) -> None:
        """It leaves the batch without chunks if a decode step is due."""
        pending = [request for request in active if request.status is not Status.DECODING]
        is_any_decoding = len(pending) < len(active)
        can_mix = self._can_mix(active)
        is_decode_due = is_any_decoding and self._prefilled_since_decode >= self.prefill_budget
        if is_decode_due and (not can_mix or self._prefills_alone(pending[0])):
            return

        if self.lockstep or not self._capabilities.can_extend:
            self._take_whole(batch, pending)
        elif can_mix and is_any_decoding:  # then a step is one call
            self._take_chunks(batch, pending, min(self.prefill_budget, self._capabilities.mixed_widths[-1]))
        else:
            self._take_chunks(batch, pending, self.prefill_budget)

        if can_mix and batch.chunks and not any(map(self._prefills_alone, batch.chunks)):
            batch.decoding = _decoding(active)
            if batch.decoding or self.prefill_budget != UNLIMITED:
                self._trim_to_one_call(batch)
        for request, count in batch.chunks.items():
            self._prefilled_since_decode += count
            if request.encoder_input is not None and not self.slots.length(request.slot):
                self._prefilled_since_decode += request.encoder_input.length
            self._prefilled_since_decode += sum(image.num_patches for image in self._images_ahead(request, count))

    def _can_mix(self, active: list[Request]) -> bool:
        """Not with `async_mode`, where the running rows' next step is already under way."""
        if self.lockstep or self._capabilities.can_run_ahead or not self._capabilities.mixed_widths:
            return False
        return self._decode_plainly(active)

    def _take_whole(self, batch: Batch, pending: list[Request]) -> None:
        for request in pending:
            if request.status is Status.WAITING:
                self._start(batch, request)
            if request.status is Status.PREFILLING:
                batch.chunks[request] = self._num_missing(request)

    def _take_chunks(self, batch: Batch, pending: list[Request], room: int) -> None:
        for request in pending:
            if batch.chunks and not self._can_join(request, room):
                return
            if request.status is Status.WAITING:
                if self.slots.gains_by_waiting(request, batch.chunks):
                    continue
                self._start(batch, request)
            if request.status is Status.PREFILLING:
                batch.chunks[request] = self._chunk_size(request, room)
                room -= batch.chunks[request]
                if self._prefills_alone(request):
                    return

    def _chunk_size(self, request: Request, room: int) -> int:
        """A tower's pass takes as long as many tokens do, so running requests wait for one image at a time."""
        start = self.slots.length(request.slot)
        stop = start + min(self._num_missing(request), room)
        images = within(request.images, start, stop)
        if len(images) > 1 and self.prefill_budget != UNLIMITED and _decoding(self.running):
            stop = images[1].start
        return chunk_end(request.images, start, stop) - start

    def _images_ahead(self, request: Request, count: int) -> list[Image]:
        """Those among the next `count` tokens that it has to prefill."""
        start = 0 if request.status is Status.WAITING else self.slots.length(request.slot)
        return within(request.images, start, start + count)

    def _prefills_alone(self, request: Request) -> bool:
        """It needs a graph of another kind, or starts again after a failure."""
        if request.awaits_scores or request.pool is not None or request.embeds is not None:
            return True
        return request.num_generated > 0 or bool(self._images_ahead(request, len(request.tokens)))

    def _can_join(self, request: Request, room: int) -> bool:
        """Whether it can go in a step that has other prompts already, and `room` for more tokens."""
        if self._prefills_alone(request):
            return False
        if self._capabilities.mixed_widths:
            return room > 0
        # Here a prompt that is cut takes one more call, and one that shares none only delays the others' tokens.
        can_share = self._capabilities.can_share_prefill or self.prefill_budget == UNLIMITED
        return can_share and len(request.tokens) <= room

    def _trim_to_one_call(self, batch: Batch) -> None:
        """Leave the tokens that would not fill a call to the next step, where others may join them."""
        riding = sum(request.num_slots for request in batch.decoding)
        room = cover(riding + sum(batch.chunks.values()), self._capabilities.mixed_widths)[0] - riding
        if room < riding:  # the prompts would crawl
            return
        for request, count in list(batch.chunks.items()):
            if room > 0:
                batch.chunks[request] = min(count, room)
            else:
                del batch.chunks[request]
            room -= count

    def _num_missing(self, request: Request) -> int:
        return len(request.tokens) - self.slots.length(request.slot)

    def _start(self, batch: Batch, request: Request) -> None:
        batch.started.append(request)
        batch.copies += self.slots.claim(request)
        if request.negative is not None:
            self.slots.forget(request.negative.slot)
        # If only the last token is missing, the next decode step feeds it.
        lacks_only_last = 0 < request.num_reused == len(request.tokens) - 1
        request.status = Status.DECODING if lacks_only_last and not self.lockstep else Status.PREFILLING

    def _move_down(self, batch: Batch) -> None:
        if self._compaction is None or not self._decode_plainly(self.running):
            return
        batch.moved, limit = self._compaction.choose(self.running)
        for request in batch.moved:
            batch.copies += self.slots.move_down(request, limit)


def _decoding(requests: list[Request]) -> list[Request]:
    return [request for request in requests if request.status is Status.DECODING]
