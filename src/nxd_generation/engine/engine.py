"""The loop: schedule a batch, execute it, report what changed."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch

from ..modeling.lora import Adapter
from ..runners.base import Runner
from ..stats import Stats
from .compaction import Compaction
from .executor import Executor
from .host_sampling import BatchProcessor
from .lock import ModelLock, hold_all
from .request import Delta, Request
from .scheduler import UNLIMITED, Batch, Scheduler
from .slot_pool import SlotPool
from .speculation import Speculation


class Engine:
    """A model has one. Its slots outlive a `session`, within which a client calls `add`, `step` and `abort`."""

    def __init__(self, runner: Runner, lock: ModelLock | None = None) -> None:
        self.runner = runner
        self.lock = lock or ModelLock()
        self.slots = SlotPool(runner.capabilities, runner.earliest_restart, runner.saved_position)
        self.adapters: dict[str, Adapter] = {}  # those that requests may name
        # Those of a fused draft's cache.
        self.draft_slots = SlotPool(runner.capabilities, partial(runner.earliest_restart, of_draft=True))
        self._reset(Stats())

    @contextmanager
    def session(
        self,
        stats: Stats | None = None,
        speculation: Speculation | None = None,
        batch_processor: BatchProcessor | None = None,
        prefill_budget: int = UNLIMITED,
    ) -> Iterator[None]:
        """One client's turn on the model. Requests that it leaves unfinished are dropped."""
        engines = {self, *(speculation.draft_engines if speculation else ())}
        with hold_all(engine.lock for engine in engines), torch.no_grad():
            for engine in engines:
                engine.runner.load()
            try:
                for engine in engines:
                    engine.recover_runner()
                    engine.use_adapters({})
                self.slots.release_all()
                self._reset(stats or Stats(), speculation, batch_processor, prefill_budget)
                yield
            except BaseException:
                # An interrupt can come between a write to a slot and the note of it.
                for engine in engines:
                    engine.forget_slots()
                raise
            finally:
                self.slots.release_all()
                self._reset(Stats())

    def _reset(
        self,
        stats: Stats,
        speculation: Speculation | None = None,
        batch_processor: BatchProcessor | None = None,
        prefill_budget: int = UNLIMITED,
    ) -> None:
        """Replace all that belongs to one session."""
        self.stats = stats
        speculation = speculation or Speculation()
        costs = self.runner.costs
        self.scheduler = Scheduler(
            self.slots,
            prefill_budget,
            lockstep=batch_processor is not None,
            decode_plainly=speculation.is_off_for,
            compaction=Compaction(self.slots, costs) if costs else None,
        )
        self.executor = Executor(self.runner, self.slots, stats, speculation, batch_processor)
        self.last_batch = Batch()
        self._deadlines: dict[Request, float] = {}
        self._changed: dict[Request, None] = {}  # in order, those that the next deltas are for

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._changed)

    def add(self, request: Request) -> None:
        if len(request.tokens) >= request.max_length and not request.reads_only:
            self.end(request, "length")
            return
        if request.max_time is not None:
            self._deadlines[request] = time.perf_counter() + request.max_time
        self.scheduler.add(request)

    def abort(self, request: Request, reason: str = "stop") -> None:
        """End a request for its client, who needs no delta about it."""
        request.finish_reason = request.finish_reason or reason
        self.scheduler.remove(request)
        self._deadlines.pop(request, None)

    def end(self, request: Request, reason: str) -> None:
        """As `abort`, but the next deltas report it."""
        self.abort(request, reason)
        self._changed[request] = None

    def step(self) -> list[Delta]:
        """Prefill what has a slot, decode all that is ready, or both. Gives what each request gained."""
        began = time.perf_counter()
        graph_seconds = self.stats.graph_seconds

        batch = self.last_batch = self.scheduler.schedule()
        try:
            running = self.scheduler.running
            self.use_adapters({slot: each.adapter for each in running if each.adapter for slot in each.slots})
            self.executor.execute(batch)
        finally:
            self._note_changes(batch.requests)

        if batch.is_prefill:
            self.stats.prefill_seconds += time.perf_counter() - began
        elif batch.requests:
            self.stats.decode_seconds += time.perf_counter() - began
            self.stats.decode_graph_seconds += self.stats.graph_seconds - graph_seconds
        if self._deadlines:
            self._end_late_requests()
        deltas = [request.take_delta() for request in self._changed]
        self._changed.clear()
        return deltas

    def run(self, requests: Iterable[Request]) -> Iterator[list[Delta]]:
        """Each step's deltas until all is done, for a client that waits. A request's error is raised."""
        for request in requests:
            self.add(request)
        while self.has_work:
            deltas = self.step()
            for delta in deltas:
                if delta.request.error:
                    raise delta.request.error
            yield deltas

    def finish(self, requests: Iterable[Request]) -> None:
        """`run`, for a client that wants only the finished requests."""
        for _ in self.run(requests):
            pass

    def _note_changes(self, requests: list[Request]) -> None:
        for request in requests:
            if request.finish_reason:
                self.end(request, request.finish_reason)
            elif request.num_generated > request.num_reported:
                self._changed[request] = None

    def _end_late_requests(self) -> None:
        now = time.perf_counter()
        are_late = self.runner.broadcast([now > deadline for deadline in self._deadlines.values()])
        for request, is_late in zip(list(self._deadlines), are_late, strict=True):
            if is_late and not request.awaits_scores:  # half of those would mislead
                self.end(request, "length")

    def use_adapters(self, by_slot: Mapping[int, Adapter]) -> None:
        """Each step does this for its own requests. It is for a client that calls the runner itself."""
        if self.runner.capabilities.max_loras:
            self.runner.use_adapters(by_slot)

    def recover_runner(self) -> bool:
        """Clean up after a failed or abandoned call. Says whether that emptied the slots."""
        slots_were_emptied = self.runner.recover()
        if slots_were_emptied:
            self.forget_slots()
        return slots_were_emptied

    def forget_slots(self) -> None:
        self.slots.forget_all()
        self.draft_slots.forget_all()
