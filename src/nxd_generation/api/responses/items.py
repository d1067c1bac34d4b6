"""The items of a request's `input`, as the messages of a chat."""

from typing import Any

from ...text.chat.content import PartTypes, read_content
from ...text.chat.messages import MAX_CALLS, MAX_MESSAGES, REASONING_KEYS, Message, read_call

_ROLES = ("system", "developer", "user", "assistant")
_TEXT = PartTypes(("input_text", "output_text", "reasoning_text", "summary_text"))
_WITH_PICTURES = _TEXT._replace(picture=("input_image",))


def read_input(given: Any, instructions: Any) -> list[Message]:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list) or not items:
        raise ValueError("`input` must be a string, or a list of one or more items.")
    if len(items) >= MAX_MESSAGES:
        raise ValueError(f"`input` has {len(items)} items; the limit is {MAX_MESSAGES - 1}.")
    if not isinstance(instructions, str | None):
        raise ValueError("`instructions` must be a string.")

    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    for index, item in enumerate(items):
        _append(messages, _read_item(item, f"input.{index}"))
    return list(map(_completed, messages))


def _completed(message: Message) -> Message:
    """With the keys that a chat's message has."""
    if len(message.get("tool_calls", ())) > MAX_CALLS:
        raise ValueError(f"`input` has more than {MAX_CALLS} calls in a row.")
    if reasoning := message.pop("reasoning", ""):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    if not isinstance(message.get("tool_call_id"), str):
        message.pop("tool_call_id", None)
    return {"content": "", **message}


def _read_item(item: Any, path: str) -> Message:
    if not isinstance(item, dict):
        raise ValueError(f"`{path}` must be an object.")
    match item.get("type") or "message":
        case "message":
            if item.get("role") not in _ROLES:
                raise ValueError(f"`{path}.role` must be one of {', '.join(_ROLES)}; got {item.get('role')!r:.40}.")
            role = "system" if item["role"] == "developer" else item["role"]
            types = _WITH_PICTURES if role == "user" else _TEXT
            return {"role": role, "content": read_content(item.get("content"), f"{path}.content", types)}
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            return {"role": "assistant", "reasoning": read_content(item.get(key) or "", f"{path}.{key}", _TEXT)}
        case "function_call":
            return {"role": "assistant", "tool_calls": [read_call(item | {"id": item.get("call_id")}, path)]}
        case "function_call_output":
            output = read_content(item.get("output"), f"{path}.output", _WITH_PICTURES)
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
        case other:
            raise ValueError(
                f"`{path}` has the type {other!r:.40}. Only message, reasoning, function_call and function_call_output "
                "are supported, each given whole: this server stores nothing."
            )


def _append(messages: list[Message], message: Message) -> None:
    """A turn's reasoning, text and calls are items of their own here, and one message in a chat."""
    last = messages[-1] if messages else {}
    role = message["role"]
    if role != last.get("role"):
        messages.append(message)
    elif role == "system":  # many templates take only one
        last["content"] += "\n\n" + message["content"]
    elif "tool_calls" in message:
        last.setdefault("tool_calls", []).extend(message["tool_calls"])
    elif role == "assistant" and "content" in message and ("content" not in last or "tool_calls" in last):
        last["content"] = last.get("content", "") + message["content"]
    else:
        messages.append(message)
