"""Reads a request's JSON, within limits that are checked before it is parsed."""

import asyncio
import codecs
from typing import Any

from fastapi.concurrency import run_in_threadpool
from pydantic_core import from_json
from starlette.requests import Request

from ..api.errors import ApiError

BODY_SECONDS = 60
# Strings (keys too), lists and objects. Parsed, each takes some 60 bytes, though it can be written in three.
MAX_ITEMS = 200_000
MAX_DATA_URLS = 4096  # far more than any model takes


async def receive_body(request: Request, max_bytes: int, picture_bytes: int = 0) -> bytes:
    """`picture_bytes` is further room, for `data:` URLs alone. They parse far faster than other JSON of their size."""
    for_pictures = f", and {picture_bytes} more for pictures" if picture_bytes else ""
    message = f"The body is larger than the limit of {max_bytes} bytes{for_pictures}."
    too_large = ApiError(413, message, code="request_too_large")
    try:
        data = await asyncio.wait_for(_receive(request, max_bytes + picture_bytes, too_large), BODY_SECONDS)
    except asyncio.TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    if len(data) > max_bytes and len(data) - await run_in_threadpool(_bytes_of_data_urls, data) > max_bytes:
        raise too_large
    return data


def _bytes_of_data_urls(data: bytes) -> int:
    total = end = 0
    for _ in range(MAX_DATA_URLS):
        start = data.find(b'"data:', end)
        end = data.find(b'"', start + 1)
        if start < 0 or end < 0:
            break
        total += end - start
    return total


async def _receive(request: Request, max_bytes: int, too_large: ApiError) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdigit() and int(declared) > max_bytes:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > max_bytes:
            raise too_large
    return bytes(data)


def read_json(data: bytes) -> dict[str, Any]:
    if _has_too_many_items(data):
        raise ApiError(400, f"The body has more than the limit of {MAX_ITEMS} strings, lists and objects.")
    try:
        fields = from_json(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise ApiError(400, f"The body must be a JSON object. Invalid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return fields


def _has_too_many_items(data: bytes) -> bool:
    # With the escapes gone, each quote opens or closes a string.
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    num_strings = data.count(b'"') // 2
    if num_strings > MAX_ITEMS:
        return True
    outside_strings = b"".join(data.split(b'"')[::2])
    return num_strings + outside_strings.count(b"[") + outside_strings.count(b"{") > MAX_ITEMS
