"""One generating request, from its body to the end of its reply or the client's leaving."""

import asyncio
import json
import time
from typing import Any

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from .errors import ApiError
from .job import Job
from .protocol import Body, parse
from .replies import Reply
from .worker import Worker

CLIENT_LEFT = 499  # counted, and never sent
BODY_SECONDS = 60
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Admission:
    """Counts the sequences that have been let in and are not finished. Only the event loop touches it."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.preparing = worker, 0
        self.jobs: set[Job] = set()

    @property
    def count(self) -> int:
        return self.preparing + sum(job.unfinished for job in self.jobs)

    def check(self, sequences: int) -> None:
        worker, settings = self.worker, self.worker.settings
        worker.check_ready()
        if sequences > settings.max_n:
            raise ApiError(400, f"`n` times the number of prompts is {sequences}; the limit is {settings.max_n}.", "n")
        if self.count and self.count + sequences > worker.preparer.runner.num_slots + settings.max_queue:
            raise ApiError(429, f"The queue of {settings.max_queue} is full. Try again shortly.", code="queue_full")


class Exchange(Response):
    """A response that reads its own request, so that one `finally` covers all that the request holds."""

    def __init__(self, kind: type[Body], admission: Admission) -> None:
        super().__init__()
        self.kind, self.admission, self.worker = kind, admission, admission.worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            status = await self._serve(scope, receive, send)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except ApiError as error:
            status = error.status
            await error.response()(scope, receive, send)
        self.worker.metrics.responses.labels(status).inc()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> int:
        arrived = time.perf_counter()
        try:
            body = parse(self.kind, await asyncio.wait_for(self._read(Request(scope, receive)), BODY_SECONDS))
        except asyncio.TimeoutError:
            raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
        self.worker.check_name(body.model)
        sequences = body.num_prompts * (body.n or 1)
        self.admission.check(sequences)
        self.admission.preparing += sequences
        try:
            job = Job(await run_in_threadpool(self.worker.preparer.requests, body), bool(body.stream), arrived)
        finally:
            self.admission.preparing -= sequences
        reply, watcher = Reply(job, body, self.worker.preparer), asyncio.create_task(_notice_leaving(receive, job))
        try:
            self.admission.jobs.add(job)
            self.worker.submit(job)
            return await (_stream(reply, send) if body.stream else _send_whole(reply, scope, receive, send))
        finally:
            watcher.cancel()
            self.admission.jobs.remove(job)
            self.worker.cancel(job)

    async def _read(self, request: Request) -> bytes:
        limit, data = self.worker.settings.max_body_bytes, bytearray()
        too_large = ApiError(413, f"The body is larger than the limit of {limit} bytes.", code="request_too_large")
        if (declared := request.headers.get("content-length", "")).isdigit() and int(declared) > limit:
            raise too_large
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
        return bytes(data)


async def _notice_leaving(receive: Receive, job: Job) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(ApiError(CLIENT_LEFT, "The client left."))


async def _wait(job: Job) -> None:
    await job.changed.wait()
    job.changed.clear()
    if job.error is not None:
        raise ClientDisconnect if job.error.status == CLIENT_LEFT else job.error


async def _send_whole(reply: Reply, scope: Scope, receive: Receive, send: Send) -> int:
    while reply.job.unfinished:
        await _wait(reply.job)
    await JSONResponse(reply.whole())(scope, receive, send)
    return 200


async def _stream(reply: Reply, send: Send) -> int:
    async def send_events(events: list[Any], is_last: bool) -> None:
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n" * is_last
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        while not reply.is_complete:
            await _wait(reply.job)
            if chunks := reply.chunks():
                await send_events(chunks, reply.is_complete)
    except ApiError as error:
        await send_events([error.body], True)
        return error.status
    return 200
