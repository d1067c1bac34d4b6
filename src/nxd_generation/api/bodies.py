"""The bodies of the routes for text. A field is honoured, has no effect on an answer, or is refused by name."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, PrivateAttr, ValidationError, model_validator

from ..messages import suggest
from ..requests.options import MAX_TOP_LOGPROBS, SPECS, Scope
from ..text.chat.content import pictures_in
from ..text.chat.messages import Message, read_messages
from . import vllm_fields
from .errors import ApiError, bad_request
from .fields import OPTION_FIELDS, BodyOptions

MAX_FIELDS = 256  # of one object

# They label a request, or are hints that change no answer.
_HARMLESS = (
    "user",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "session_id",
)
_LEAVE_OUT = "leave it out"
# Name: the values that ask for nothing, besides null, and what to do instead.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "functions": (([],), "use `tools`"),
    "function_call": (("none", "auto"), "use `tool_choice`"),
    "best_of": ((1,), "ask for `n` answers with `logprobs`, and choose among them"),
    "suffix": (("",), _LEAVE_OUT),
    "echo": ((False,), "only a completion repeats its prompt"),
    "modalities": ((["text"],), _LEAVE_OUT),
    "store": ((False,), _LEAVE_OUT),
    **dict.fromkeys(("audio", "prediction", "verbosity", "web_search_options"), ((), _LEAVE_OUT)),
    **vllm_fields.REFUSED,
}


# Lists and maps are read by hand, up to the first mistake. pydantic would make an error for each item, in each branch
# of a union, and hold the GIL for seconds.


def is_list_of(value: Any, *types: type) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= set(types)


def read_texts(value: Any, field: str = "prompt") -> list[Any]:
    if isinstance(value, str) or is_list_of(value, int):
        return [value]
    if is_list_of(value, str):
        return value
    if is_list_of(value, list) and all(is_list_of(prompt, int) for prompt in value):
        return value
    raise ValueError(f"`{field}` must be a string, a list of token ids, or a list of either.")


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _limit_fields(cls, value: Any) -> Any:
        if isinstance(value, dict) and len(value) > MAX_FIELDS:
            raise ValueError(f"An object in the body has {len(value)} fields; the limit is {MAX_FIELDS}.")
        return value


class StreamOptions(StrictModel, extra="forbid"):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding, which changes no answer


class Body(StrictModel):
    """The fields that are not options. Those are in `options`; see fields.py."""

    prompt_field: ClassVar[str]

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # vLLM's
    prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    request_id: str | None = None
    _options: BodyOptions = PrivateAttr(default_factory=BodyOptions)

    @classmethod
    def read(cls, fields: dict[str, Any], options: BodyOptions) -> "Body":
        """Uses up `fields`. Those that are options are added to `options`."""
        for name in _HARMLESS:
            fields.pop(name, None)
        options.take_from(fields)
        body = validate(cls, fields)
        body._options = options
        body._add_logprobs(options)
        if body.stream and body.prompt_logprobs is not None:
            raise ValueError("`prompt_logprobs` do not come in a stream. Leave out `stream`.")
        return body

    @property
    def options(self) -> BodyOptions:
        return self._options

    @property
    def all_prompts(self) -> list[Any]:
        """Each a string, token ids or messages."""
        raise NotImplementedError

    @property
    def has_pictures(self) -> bool:
        return any(map(pictures_in, self.all_prompts))

    @property
    def echoes(self) -> bool:
        return False

    def _add_logprobs(self, options: BodyOptions) -> None:
        """The options that the route's `logprobs` stands for."""
        raise NotImplementedError


class CompletionBody(Body):
    prompt_field = "prompt"

    prompts: Annotated[list[Any], PlainValidator(lambda value: read_texts(value)), Field(alias="prompt")]
    logprobs: int | None = None
    echo: bool | None = None

    @property
    def all_prompts(self) -> list[Any]:
        return self.prompts

    @property
    def echoes(self) -> bool:
        return bool(self.echo)

    def _add_logprobs(self, options: BodyOptions) -> None:
        if self.logprobs is not None:
            options.set("output_logprobs", True, "logprobs")
            options.set("top_logprobs", self.logprobs, "logprobs")


class ChatBody(Body):
    prompt_field = "messages"

    messages: Annotated[list[Message], PlainValidator(lambda value: read_messages(value))]
    logprobs: bool | None = None

    @property
    def all_prompts(self) -> list[Any]:
        return [self.messages]

    def _add_logprobs(self, options: BodyOptions) -> None:
        if self.logprobs is not None:
            options.set("output_logprobs", self.logprobs, "logprobs")
        if options.values.get("top_logprobs") and not options.values.get("output_logprobs"):
            raise ValueError("`top_logprobs` needs `logprobs` to be true.")


Strict = TypeVar("Strict", bound=StrictModel)


def parse(kind: type[Body], fields: dict[str, Any]) -> Body:
    """The checked body of a request, or a 400 that names the first mistake."""
    try:
        body = kind.read(fields, BodyOptions())
    except ValueError as error:
        raise bad_request(str(error)) from None
    for name, value in (body.model_extra or {}).items():
        neutral, _ = _UNSUPPORTED.get(name, ((), ""))
        if value is not None and value not in neutral:
            raise _unsupported(name[:80], kind)
    return body


def validate(kind: type[Strict], fields: dict[str, Any]) -> Strict:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _first_problem(error) from None


def _first_problem(error: ValidationError) -> ApiError:
    problem = error.errors(include_input=False)[0]
    path = [f"{step!s:.80}" for step in problem["loc"]]
    if problem["type"] == "value_error":  # one of ours, which names its field
        message = str(problem["ctx"]["error"])
    elif problem["type"] == "extra_forbidden" and len(path) == 1:
        return ApiError(400, f"`{path[0]}` is not supported here; leave it out.", path[0], "unsupported_parameter")
    else:
        message = f"`{'.'.join(path)}`: {problem['msg']}."
    return ApiError(400, message, path[0] if path else None)


def _unsupported(name: str, kind: type[Body]) -> ApiError:
    if name in SPECS and SPECS[name].scope is Scope.SESSION:
        message = f"`{name}` holds for all requests. Leave it out, and start the server with --{name}."
    elif name in _UNSUPPORTED:
        message = f"`{name}` is not supported here; {_UNSUPPORTED[name][1]}."
    else:
        known = [field.alias or own_name for own_name, field in kind.model_fields.items()]
        hint = "" if name in SPECS else suggest(name, [*known, *OPTION_FIELDS])
        message = f"`{name}` is not supported here; leave it out.{hint}"
    return ApiError(400, message, name, "unsupported_parameter")
