"""The body of /v1/responses, which is a chat's in other words."""

import json
from typing import Annotated, Any

from pydantic import PlainValidator, PrivateAttr

from ...text.chat.messages import Message
from ..bodies import ChatBody
from ..fields import BodyOptions
from .items import read_input

# A response repeats these of its request's fields. Each has the value for when it was left out.
_REPEATED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_NO_STATE = "this server stores nothing, so send the whole conversation as `input`"
_ONLY_CHAT = "use /v1/chat/completions for it"
# Name: the values that ask for nothing, besides null, and what to do instead.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "previous_response_id": ((), _NO_STATE),
    "conversation": ((), _NO_STATE),
    "prompt": ((), _NO_STATE),
    "store": ((False,), _NO_STATE),
    "background": ((False,), "stream the response"),
    "truncation": (("disabled",), "use `truncate_prompt_tokens`"),
    # The reasoning comes in plain text, which can be sent back as well.
    "include": (([], ["reasoning.encrypted_content"]), "leave it out"),
    "messages": ((), "send them as `input`"),
    **dict.fromkeys(("n", "num_return_sequences"), ((1,), _ONLY_CHAT)),
    **dict.fromkeys(("top_logprobs", "logprobs", "output_logprobs", "output_confidences"), ((0,), _ONLY_CHAT)),
    **dict.fromkeys(("prompt_logprobs", "return_token_ids"), ((), _ONLY_CHAT)),
}


class ResponsesBody(ChatBody):
    prompt_field = "input"

    messages: Annotated[list[Message], PlainValidator(lambda read: read)]  # by `read_input`
    _repeated: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def repeated(self) -> dict[str, Any]:
        return self._repeated

    @classmethod
    def read(cls, fields: dict[str, Any], options: BodyOptions) -> "ResponsesBody":
        repeated = _REPEATED | {name: fields[name] for name in _REPEATED if fields.get(name) is not None}
        for name, value in repeated.items():
            _check_finite(name, value)
        for name, (neutral, cure) in _REFUSED.items():
            if fields.pop(name, None) not in (None, *neutral):
                raise ValueError(f"`{name}` is not supported: {cure}.")
        fields["messages"] = read_input(fields.pop("input", None), fields.pop("instructions", None))
        if isinstance(fields.get("tools"), list):
            fields["tools"] = list(map(_nested, fields["tools"]))
        fields["tool_choice"] = _nested(fields.get("tool_choice"))

        effort = _take(fields, "reasoning", "effort", {"summary": "auto", "generate_summary": "auto"})
        if effort is not None:
            options.set("reasoning_effort", effort, "reasoning.effort")
        text_format = _take(fields, "text", "format", {"verbosity": "medium"})
        if text_format is not None:
            options.set("json_schema", _schema_of(text_format), "text.format")

        body = super().read(fields, options)
        assert isinstance(body, ResponsesBody)
        body._repeated = repeated
        return body


def _check_finite(name: str, value: Any) -> None:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ValueError(f"`{name}` holds NaN or an infinity, which is not JSON.") from None


def _nested(tool: Any) -> Any:
    """A chat's form of a tool, or of the choice of one."""
    if not isinstance(tool, dict) or tool.get("type") != "function" or "function" in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _take(fields: dict[str, Any], name: str, key: str, neutral: dict[str, Any]) -> Any:
    """One key of an object, whose others must ask for nothing."""
    given = fields.pop(name, None) or {}
    if not isinstance(given, dict):
        raise ValueError(f"`{name}` must be an object.")
    for other, value in given.items():
        if other != key and value not in (None, neutral.get(other)):
            raise ValueError(f"`{name}.{other:.80}` is not supported; leave it out.")
    return given.get(key)


def _schema_of(text_format: Any) -> dict[str, Any] | None:
    match text_format:
        case {"type": "json_schema", "schema": dict(schema)}:
            return schema
        case {"type": "json_object" | "text" as kind} if "schema" not in text_format:
            return {"type": "object"} if kind == "json_object" else None
    raise ValueError("`text.format` must have the `type` text, json_object, or json_schema with a `schema`.")
