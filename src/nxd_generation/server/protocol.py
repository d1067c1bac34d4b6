"""The bodies of OpenAI's two routes. A field is honoured, has no effect on an answer, or is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..messages import suggest
from .errors import ApiError

MAX_TOP_LOGPROBS, MAX_STOPS, MAX_STOP_LENGTH = 20, 16, 256

# They label a request, or are hints that change no answer.
_HARMLESS = ("user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
# Name: the values that ask for nothing, besides null.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "best_of": (1,),
    "suffix": ("",),
    "modalities": (["text"],),
    "store": (False,),
    **dict.fromkeys(("audio", "prediction", "reasoning_effort", "verbosity", "web_search_options"), ()),
}

Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class StreamOptions(_Strict, extra="forbid"):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding, which changes no answer


class JsonSchema(_Strict):
    rules: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerateFields(_Strict):
    """Those that are options of generate() under the same name."""

    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: float | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int | None = None
    top_k: Annotated[int, Field(lt=2**31)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    fsd_threshold: float | None = None
    fsd_div_type: str | None = None
    enable_conf: bool | None = None
    output_confidences: bool | None = None
    window_size: int | None = None
    threshold: float | None = None
    confidence_measure: str | None = None
    deepconf_variant: str | None = None
    deepconf_eta: float | None = None
    deepconf_warmup_confidences: list[float] | list[list[float]] | None = None


class Body(GenerateFields):
    model: str | None = None
    n: Annotated[int, Field(ge=1)] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count | None = None
    ignore_eos: bool | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def num_prompts(self) -> int:
        return 1

    @property
    def num_top_logprobs(self) -> int | None:
        """None if no log-probabilities are wanted."""
        raise NotImplementedError


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: TopLogprobs | None = None
    echo: bool | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def num_prompts(self) -> int:
        return len(self.prompts)

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs


class Part(_Strict):
    type: str
    text: str | None = None


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None

    @property
    def num_top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        return self.top_logprobs or 0 if self.logprobs else None

    def plain_messages(self) -> list[dict[str, str]]:
        """As a chat template takes them."""
        messages = []
        for message in self.messages:
            extra = message.model_extra or {}
            for name in ("tool_calls", "function_call", "audio"):
                if extra.get(name):
                    raise ApiError(400, f"`{name}` in a message is not supported.", "messages")
            parts = [Part(type="text", text=message.content)] if isinstance(message.content, str) else message.content
            for part in parts:
                if part.type != "text" or part.text is None:
                    raise ApiError(400, f"A content part of type `{part.type:.40}` has no text to read.", "messages")
            role = "system" if message.role == "developer" else message.role
            named = {"name": extra["name"]} if isinstance(extra.get("name"), str) else {}
            messages.append({"role": role, "content": "\n".join(part.text or "" for part in parts), **named})
        return messages


Kind = TypeVar("Kind", bound=Body)


def parse(kind: type[Kind], data: bytes) -> Kind:
    try:
        body = kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        # Of a union's alternatives, the one that got furthest explains best.
        problems = error.errors(include_input=False)
        first = max(
            (each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]), key=lambda e: len(e["loc"])
        )
        if not first["loc"]:
            raise ApiError(400, f"The body must be a JSON object. {first['msg']}.") from None
        path = ".".join(str(step) for step in first["loc"] if "[" not in str(step) and "constrained" not in str(step))
        raise ApiError(400, f"`{path:.200}`: {first['msg']}.", str(first["loc"][0])) from None
    for name, value in (body.model_extra or {}).items():
        if value is None or name in _HARMLESS or value in _UNSUPPORTED.get(name, ()):
            continue
        hint = "" if name in _UNSUPPORTED else suggest(name[:80], kind.model_fields)
        raise ApiError(
            400, f"`{name:.80}` is not supported here; leave it out.{hint}", name[:80], "unsupported_parameter"
        )
    return body
