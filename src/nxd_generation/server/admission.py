"""Lets requests in: from a body's bytes to a job, off the event loop, and only as many as the queue holds."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Sequence

from fastapi.concurrency import run_in_threadpool

from ..api.bodies import Body, parse
from ..api.errors import ApiError, client_left, refusing
from ..api.prepare import Prepared
from ..engine.request import Request
from .job import Job
from .json_body import read_json
from .request_log import Record
from .worker import Worker

LARGE_BODY_BYTES = 32 * 1024
# Large bodies and pictures take memory to parse and decode, and grammars take a process each. So only this many of each
# kind are prepared at once, and other requests do not wait behind them.
MAX_COSTLY_AT_ONCE = 2
MAX_HELD_PICTURE_BYTES = 2**31  # as floats, a picture takes up to 50 MB for as long as its request is open
BODY_COPIES = 2  # an open request holds its body as it came, and parsed


class Admission:
    """Counts the sequences that have been let in and are not finished. Only the event loop touches it."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._jobs: dict[Job, int] = {}  # with the bytes of their pictures
        self._num_preparing = 0
        self._bytes_preparing = 0  # of bodies with pictures
        self._large_bodies = asyncio.Semaphore(MAX_COSTLY_AT_ONCE)
        self._grammars = asyncio.Semaphore(MAX_COSTLY_AT_ONCE)
        self._pictures = asyncio.Semaphore(MAX_COSTLY_AT_ONCE)
        self.adapter_changes = asyncio.Lock()  # one at a time, in order of arrival

    async def admit(self, kind: type[Body], data: bytes, record: Record) -> tuple[Body, Prepared, Job]:
        """Checks and prepares a request, and gives it to the worker. The caller must `release` the job."""
        async with contextlib.AsyncExitStack() as turn:
            await turn.enter_async_context(self.turn_for(data))
            body, has_pictures = await run_in_threadpool(_read_body, kind, data)
            record.adopt_id(body.request_id)
            if adapter := self.worker.adapter_for(body.model):
                with refusing(body.prompt_field):
                    body.options.set("adapter_names", adapter, "model")
            self.worker.check_ready()
            sequences = len(body.all_prompts) * self.worker.preparer.num_samples(body)
            limit = self.worker.settings.max_n
            if sequences > limit:
                raise ApiError(400, f"`n` times the number of prompts is {sequences}; the limit is {limit}.", "n")
            with self.preparing(sequences):
                if has_pictures:
                    await turn.aclose()  # or long texts would wait for a slow host
                    await turn.enter_async_context(self.turn_for_pictures(data))
                async with _turn(self._grammars, body.options.may_need_grammar):
                    prepared = await run_in_threadpool(self.worker.preparer.prepare, body)
        job = Job(prepared.requests, bool(body.stream), record.arrived)
        picture_bytes = prepared.picture_bytes + BODY_COPIES * len(data) if has_pictures else 0
        return body, prepared, self._submit(job, record, picture_bytes)

    def turn_for(self, data: bytes) -> contextlib.AbstractAsyncContextManager[None]:
        """Within which a body is parsed and prepared."""
        return _turn(self._large_bodies, len(data) > LARGE_BODY_BYTES)

    @contextlib.asynccontextmanager
    async def turn_for_pictures(self, data: bytes) -> AsyncIterator[None]:
        """Within which they are fetched and decoded. It raises if too many are held already."""
        self._check_room_for_pictures(self._bytes_preparing)
        self._bytes_preparing += BODY_COPIES * len(data)
        try:
            async with self._pictures:
                self._check_room_for_pictures()  # those before it have been decoded since
                yield
        finally:
            self._bytes_preparing -= BODY_COPIES * len(data)

    def _check_room_for_pictures(self, further_bytes: int = 0) -> None:
        if sum(self._jobs.values()) + further_bytes >= MAX_HELD_PICTURE_BYTES:
            raise ApiError(429, "The queue is full of pictures. Try again shortly.", code="queue_full")

    @contextlib.contextmanager
    def preparing(self, sequences: int) -> Iterator[None]:
        """Hold places in the queue, or raise if it is full."""
        max_queue = self.worker.settings.max_queue
        admitted = self._num_preparing + sum(job.unfinished for job in self._jobs)
        if admitted and admitted + sequences > self.worker.num_slots + max_queue:
            raise ApiError(429, f"The queue of {max_queue} is full. Try again shortly.", code="queue_full")
        self._num_preparing += sequences
        try:
            yield
        finally:
            self._num_preparing -= sequences

    async def finish(self, requests: Sequence[Request], record: Record, has_left: asyncio.Event) -> None:
        """Run requests to their end, unless their client leaves."""
        arrived = time.perf_counter() if record.jobs else record.arrived  # a recording has a job for each window
        job = self._submit(Job(requests, streams=False, arrived=arrived), record)

        async def fail_on_leaving() -> None:
            await has_left.wait()
            job.fail(client_left())

        watcher = asyncio.create_task(fail_on_leaving())
        try:
            while job.unfinished:
                await job.wait_for_news()
        finally:
            watcher.cancel()
            self.release(job)

    def _submit(self, job: Job, record: Record, picture_bytes: int = 0) -> Job:
        record.jobs.append(job)
        self._jobs[job] = picture_bytes
        self.worker.submit(job)
        return job

    def release(self, job: Job) -> None:
        del self._jobs[job]
        self.worker.cancel(job)


def _read_body(kind: type[Body], data: bytes) -> tuple[Body, bool]:
    body = parse(kind, read_json(data))
    return body, body.has_pictures


def _turn(semaphore: asyncio.Semaphore, is_costly: bool) -> contextlib.AbstractAsyncContextManager[None]:
    return semaphore if is_costly else contextlib.nullcontext()
