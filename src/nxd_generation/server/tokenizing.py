"""vLLM's /tokenize and /detokenize"""

import contextlib
from typing import Annotated, Any

from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import PlainValidator
from starlette.requests import Request
from starlette.types import Send

from ..api.bodies import StrictModel, is_list_of, validate
from ..api.errors import refusing
from ..api.fields import BodyOptions
from ..requests.options import Options
from ..requests.prompts import check_token_ids
from ..text.chat.content import pictures_in
from ..text.chat.messages import read_messages
from .exchange import JsonExchange
from .json_body import read_json

MAX_TOKENS = 2**17  # or a slot's length, if that is more


def _read_tokens(value: Any) -> list[int]:
    if not is_list_of(value, int):
        raise ValueError("`tokens` must be a list of token ids.")
    return value


class TokenizeBody(StrictModel, extra="forbid"):
    model: str | None = None
    prompt: str | None = None
    messages: Any = None
    return_token_strs: bool | None = None


class DetokenizeBody(StrictModel, extra="forbid"):
    model: str | None = None
    tokens: Annotated[list[int], PlainValidator(_read_tokens)]


class TokenizeExchange(JsonExchange):
    _may_have_pictures = True

    async def _answer(self, data: bytes, request: Request, send: Send) -> None:
        self._worker.check_ready()
        async with contextlib.AsyncExitStack() as turn:
            await turn.enter_async_context(self._admission.turn_for(data))
            body, prompt, options = await run_in_threadpool(self._read, data)
            if pictures_in(prompt):
                await turn.aclose()
                await turn.enter_async_context(self._admission.turn_for_pictures(data))
            response = await run_in_threadpool(self._tokenize, body, prompt, options)
        await response(request.scope, request.receive, send)

    def _read(self, data: bytes) -> tuple[TokenizeBody, Any, Options]:
        fields = read_json(data)
        given = BodyOptions()
        with refusing("messages" if "messages" in fields else "prompt"):
            given.take_from(fields)
            body = validate(TokenizeBody, fields)
            self._worker.adapter_for(body.model)
            if (body.prompt is None) == (body.messages is None):
                raise ValueError("Give either `prompt` or `messages`.")
            options = self._worker.preparer.text_requests.options(body.prompt is None, given.values)
            return body, read_messages(body.messages) if body.prompt is None else body.prompt, options

    def _tokenize(self, body: TokenizeBody, prompt: Any, options: Options) -> JSONResponse:
        text_requests = self._worker.preparer.text_requests
        capacity = self._worker.preparer.capabilities.capacity
        with refusing("messages" if body.prompt is None else "prompt"):
            tokens = text_requests.tokenize(prompt, options, max(MAX_TOKENS, capacity)).tokens
        names = text_requests.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return JSONResponse({"count": len(tokens), "max_model_len": capacity, "tokens": tokens, "token_strs": names})


class DetokenizeExchange(JsonExchange):
    async def _answer(self, data: bytes, request: Request, send: Send) -> None:
        self._worker.check_ready()
        async with self._admission.turn_for(data):
            response = await run_in_threadpool(lambda: JSONResponse(self._convert(read_json(data))))
        await response(request.scope, request.receive, send)

    def _convert(self, fields: dict[str, Any]) -> dict[str, Any]:
        body = validate(DetokenizeBody, fields)
        self._worker.adapter_for(body.model)
        preparer = self._worker.preparer
        limit = max(MAX_TOKENS, preparer.capabilities.capacity)
        with refusing("tokens"):
            if len(body.tokens) > limit:
                raise ValueError(f"`tokens` has {len(body.tokens)} entries; the limit is {limit}.")
            check_token_ids("tokens", body.tokens, preparer.capabilities.vocab_size)
        text, _ = preparer.text_requests.builder.detokenizer.decode_prompt(body.tokens)
        return {"prompt": text}
