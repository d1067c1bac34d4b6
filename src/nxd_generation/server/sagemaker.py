"""SageMaker's /invocations, which stands for whichever route its body fits."""

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from ..api.errors import ApiError
from .admission import Admission
from .json_body import read_json, receive_body

_ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
_FIELDS_OF_EMBEDDINGS = {"input", "model", "dimensions", "encoding_format", "user", "prompt_name", "truncate"}


async def find_route(request: Request, admission: Admission) -> tuple[str, bytes | None]:
    """The route's path, and the body if it had to be read."""
    worker = admission.worker
    if _ADAPTER_HEADER in request.headers:
        raise ApiError(400, f"The header {_ADAPTER_HEADER} is not supported. Name the adapter in `model`.", "model")
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        return "/v1/audio/transcriptions", None
    data = await receive_body(request, worker.settings.max_body_bytes, worker.room_for_pictures)
    async with admission.turn_for(data):
        fields = await run_in_threadpool(lambda: set(read_json(data)))
    worker.check_ready()
    if "messages" in fields:
        return "/v1/chat/completions", data
    if "prompt" in fields:
        return "/v1/completions", data
    if "input" not in fields:
        raise ApiError(400, "The body must have `messages`, `prompt` or `input`, as in OpenAI's API.")
    embeds = worker.preparer.capabilities.can_embed and fields <= _FIELDS_OF_EMBEDDINGS
    return "/v1/embeddings" if embeds else "/v1/responses", data
