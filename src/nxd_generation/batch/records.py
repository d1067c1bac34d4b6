"""What one record of a prompt file may hold."""

from typing import Any, NamedTuple

from ..messages import suggest
from ..text.chat.messages import Message, read_messages
from .settings import is_empty, is_nan

RESULT_KEYS = ("line", "text", "finish_reason", "prompt_tokens", "new_tokens", "assistant_message", "row_digest")
_API_KEYS = ("custom_id", "method", "url", "body")


class Entry(NamedTuple):
    line: int
    prompt: str | list[Message]  # a text, or messages
    extras: dict[str, Any]  # the record's other keys, which its result keeps. Some may be settings.


class ApiEntry(NamedTuple):
    """A record in OpenAI's batch format."""

    line: int
    custom_id: str
    url: str
    body: dict[str, Any]


def read_record(line: int, record: Any) -> Entry | ApiEntry:
    """`record` is a line's JSON value, or a table's row."""
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise ValueError("It must be an object with either `prompt` or `messages`.")
    if "body" in record and record.keys() & {"custom_id", "url"} and not record.keys() & {"prompt", "messages"}:
        return _read_request(line, record)
    # JSON has no NaN, which pandas writes for a gap.
    extras = {
        key: None if is_nan(value) else value for key, value in record.items() if key not in ("prompt", "messages")
    }
    prompt = _read_prompt(record)
    for key in RESULT_KEYS:
        if not is_empty(extras.get(key)):
            raise ValueError(f"The key `{key}` is part of the result. Remove or rename it.")
    return Entry(line, prompt, extras)


def _read_request(line: int, record: dict[str, Any]) -> ApiEntry:
    for key in record.keys() - _API_KEYS:
        raise ValueError(f"`{key:.80}` is not a key of OpenAI's batch format, which has {', '.join(_API_KEYS)}.")
    if record.get("method", "POST") != "POST":
        raise ValueError("`method` must be POST.")
    for key, kind, words in (("custom_id", str, "a string"), ("url", str, "a string"), ("body", dict, "an object")):
        if not isinstance(record.get(key), kind):
            raise ValueError(f"`{key}` must be {words}, in OpenAI's batch format.")
    return ApiEntry(line, record["custom_id"], record["url"], record["body"])


def _read_prompt(record: dict[str, Any]) -> str | list[Message]:
    prompt = record.get("prompt")
    messages = record.get("messages")
    if not is_empty(messages):
        if not is_empty(prompt):
            raise ValueError("It has both `prompt` and `messages`. Keep one.")
        return read_messages(messages, is_local=True)
    if "prompt" not in record and "messages" not in record:
        raise ValueError(f"It must be an object with either `prompt` or `messages`.{_hint(record)}")
    if not isinstance(prompt, str) or not prompt:
        raise ValueError("`prompt` must be a string, and not empty.")
    return prompt


def _hint(record: dict[str, Any]) -> str:
    for key in record:
        hint = suggest(key[:80].lower(), ("prompt", "messages"))
        if hint:
            return hint
    return ""
