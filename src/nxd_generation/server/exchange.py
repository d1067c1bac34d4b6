"""One request for the engine, from its body to the end of its reply or the client's leaving."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from ..api.errors import CLIENT_LEFT, ApiError, client_left, internal_error, log_failure
from .admission import Admission
from .json_body import receive_body
from .request_log import Record, record_of


class Exchange(Response, ABC):
    """A response that reads its own request, so that one `finally` covers all that the request holds."""

    _record: Record

    def __init__(self, admission: Admission) -> None:
        super().__init__()
        self._admission = admission
        self._worker = admission.worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._record = record_of(scope)
        request = Request(scope, receive)
        error = await self._attempt(request, send)
        self._worker.metrics.responses.labels(error.status if error else 200).inc()
        if error is None:
            return
        self._record.status = error.status  # even for a stream that began with a 200
        self._record.error_code = error.code or error.param
        if error.status != CLIENT_LEFT:
            # A client that does not read can keep this waiting until the server stops.
            with contextlib.suppress(asyncio.CancelledError, ClientDisconnect):
                await self._report(error, request, send)

    async def _attempt(self, request: Request, send: Send) -> ApiError | None:
        """Serves the request, and gives what went wrong, if anything."""
        try:
            await self._serve(request, send)
        except ApiError as error:
            # Or the error's frames would keep the body until the next garbage collection.
            return ApiError(error.status, str(error), error.param, error.code)
        except ClientDisconnect:
            return client_left()
        except asyncio.CancelledError:  # by uvicorn, when the time to drain is over
            return ApiError(503, "The server is shutting down. Send the request again.", code="shutting_down")
        except Exception as error:
            log_failure(f"Request {self._record.id} failed", error)
            return internal_error(error)
        return None

    @abstractmethod
    async def _serve(self, request: Request, send: Send) -> None:
        """Read the request and send its reply, or raise an ApiError."""

    async def _report(self, error: ApiError, request: Request, send: Send) -> None:
        await error_response(error)(request.scope, request.receive, send)

    @contextlib.asynccontextmanager
    async def _watching(self, request: Request) -> AsyncIterator[asyncio.Event]:
        """Gives an event that is set once the client has left, or nobody waits for the work any more."""
        has_left = asyncio.Event()
        watcher = asyncio.create_task(wait_for_leaving(request.receive))
        watcher.add_done_callback(lambda _: has_left.set())
        try:
            yield has_left
        finally:
            watcher.cancel()


class JsonExchange(Exchange):
    """`data` is the request's body, if that has been read already."""

    _may_have_pictures = False

    def __init__(self, admission: Admission, data: bytes | None = None) -> None:
        super().__init__(admission)
        self._data = data

    async def _serve(self, request: Request, send: Send) -> None:
        picture_bytes = self._worker.room_for_pictures if self._may_have_pictures else 0
        data = self._data or await receive_body(request, self._worker.settings.max_body_bytes, picture_bytes)
        await self._answer(data, request, send)

    @abstractmethod
    async def _answer(self, data: bytes, request: Request, send: Send) -> None: ...


def error_response(error: ApiError) -> JSONResponse:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return JSONResponse(error.body, error.status, headers)


async def wait_for_leaving(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
