"""The routes."""

import hmac
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from .errors import ApiError
from .exchange import Admission, Exchange
from .protocol import ChatBody, CompletionBody
from .worker import Worker


def make_app(worker: Worker) -> FastAPI:
    """The caller starts and stops the worker."""
    settings, admission = worker.settings, Admission(worker)
    card = {"id": settings.served_model_name, "object": "model", "created": int(time.time()), "owned_by": "nxd"}

    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if settings.api_key is None:
            return
        if not (hmac.compare_digest(key.encode("latin-1"), settings.api_key.encode()) and scheme.lower() == "bearer"):
            raise ApiError(401, "Send this server's API key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(check_key)])

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def report(request: Request, error: Any) -> Response:
        return (error if isinstance(error, ApiError) else ApiError(error.status_code, error.detail)).response()

    @app.get("/health")
    async def health() -> dict[str, str]:
        worker.check_ready()
        return {"status": "ready"}

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        worker.check_name(name)
        return card

    @guarded.post("/v1/completions")
    async def completions() -> Response:
        return Exchange(CompletionBody, admission)

    @guarded.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(ChatBody, admission)

    app.include_router(guarded)
    return app
