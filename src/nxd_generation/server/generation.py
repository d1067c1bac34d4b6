"""/v1/completions, /v1/chat/completions and /v1/responses"""

import asyncio

from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Send

from ..api.bodies import ChatBody
from ..api.errors import CLIENT_LEFT, ApiError, client_left
from ..api.replies import Reply, Stamp
from ..api.routes import Route
from .admission import Admission
from .exchange import JsonExchange, wait_for_leaving
from .job import Job
from .writer import Writer


class GenerationExchange(JsonExchange):
    _reply: Reply
    _writer: Writer | None = None

    def __init__(self, route: Route, admission: Admission, pacing: asyncio.Lock, data: bytes | None = None) -> None:
        super().__init__(admission, data)
        self._route = route
        self._pacing = pacing
        self._may_have_pictures = issubclass(route.body, ChatBody)

    async def _answer(self, data: bytes, request: Request, send: Send) -> None:
        body, prepared, job = await self._admission.admit(self._route.body, data, self._record)
        watcher = asyncio.create_task(_notice_leaving(request.receive, job))

        async def send_unless_left(message: Message) -> None:
            if job.error is not None and job.error.status == CLIENT_LEFT:
                raise ClientDisconnect
            await send(message)

        try:
            stamp = Stamp(body.model or self._worker.settings.served_model_name)
            reply = self._route.reply(body, prepared, job.progress, self._worker.preparer.text_requests, stamp)
            self._reply = reply
            self._writer = Writer(send_unless_left, job.streams, self._pacing, reply.names_events)
            if body.echoes:
                await run_in_threadpool(reply.read_prompts)
            await (_stream if job.streams else _send_whole)(job, reply, self._writer)
            self._record.finish_reasons = reply.finish_reasons
        finally:
            watcher.cancel()
            self._admission.release(job)

    async def _report(self, error: ApiError, request: Request, send: Send) -> None:
        if self._writer is None or not self._writer.has_started:
            await super()._report(error, request, send)
        elif self._writer.is_stream:
            await self._writer.end_stream(self._reply.error_event(error))


async def _notice_leaving(receive: Receive, job: Job) -> None:
    await wait_for_leaving(receive)
    job.fail(client_left())


async def _send_whole(job: Job, reply: Reply, writer: Writer) -> None:
    while job.unfinished:
        await job.wait_for_news()
    await writer.write_whole(reply.whole())


async def _stream(job: Job, reply: Reply, writer: Writer) -> None:
    await writer.start()
    while not reply.is_complete:
        await job.wait_for_news()
        await writer.write_events(reply.chunks())
    await writer.end_stream()
