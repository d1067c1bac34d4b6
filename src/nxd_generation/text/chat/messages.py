"""Checks a conversation in OpenAI's form, and gives it as chat templates take it."""

import json
from collections.abc import Sequence
from typing import Any

from .content import TEXT_ONLY, PartTypes, PicturePart, read_content

MAX_MESSAGES = 4096  # some chat templates take time quadratic in this
MAX_CALLS = 128  # of one message; Gemma 4's template takes time more than quadratic in this

Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEMPLATE_ROLES = {role: role for role in ("function", "ipython", "observation", "model")}
_PARTS = PartTypes(picture=("image_url",))
_LOCAL_PARTS = PartTypes(picture=("image_url", "image"), is_local=True)
_UNSUPPORTED_KEYS = {"function_call": "use `tool_calls`", "audio": "leave it out"}
REASONING_KEYS = ("reasoning", "reasoning_content")  # vLLM's, and transformers'


def read_messages(messages: Any, is_local: bool = False) -> list[Message]:
    """Each has a role and content, and perhaps reasoning, calls with their arguments as a dict, or a call's id.

    `is_local` says that they come from the user of this process, and not in a request. Then the roles and keys that
    only some templates know stay as they are, and a picture may be a file or a PIL image.
    """
    if not isinstance(messages, list) or not messages:
        raise ValueError("`messages` must be a list of one or more objects, each with a `role` and a `content`.")
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"`messages` has {len(messages)} entries; the limit is {MAX_MESSAGES}.")
    return [_read_message(message, f"messages.{index}", is_local) for index, message in enumerate(messages)]


def user_message(text: str, pictures: Sequence[PicturePart] = ()) -> Message:
    """The pictures come first, which is how the models were trained."""
    return {"role": "user", "content": [*pictures, {"type": "text", "text": text}] if pictures else text}


def _read_message(message: Any, path: str, is_local: bool) -> Message:
    if not isinstance(message, dict):
        raise ValueError(f"`{path}` must be an object with a `role` and a `content`.")
    roles = _ROLES | _TEMPLATE_ROLES if is_local else _ROLES
    role = message.get("role")
    if not isinstance(role, str) or role not in roles:
        raise ValueError(f"`{path}.role` must be one of {', '.join(roles)}; got {role!r:.40}.")
    for key, cure in _UNSUPPORTED_KEYS.items():
        if message.get(key) and not is_local:
            raise ValueError(f"`{path}.{key}` is not supported; {cure}.")
    if message.get("images"):  # Ollama's form
        raise ValueError(f"`{path}.images` is not supported; put each picture in `content`, as an `image_url` part.")

    content = message.get("content")
    if content is None and role in ("assistant", "tool"):
        content = ""
    part_types = TEXT_ONLY if role not in ("user", "tool") else _LOCAL_PARTS if is_local else _PARTS
    read: Message = {"role": roles[role], "content": read_content(content, f"{path}.content", part_types)}
    read |= {key: message[key] for key in ("name", "tool_call_id") if isinstance(message.get(key), str)}
    for key in REASONING_KEYS:
        if message.get(key):
            read |= dict.fromkeys(REASONING_KEYS, read_content(message[key], f"{path}.{key}"))
    if message.get("tool_calls"):
        read["tool_calls"] = _read_calls(message["tool_calls"], f"{path}.tool_calls")
    if is_local:
        return {key: value for key, value in message.items() if value is not None and key != "tool_calls"} | read
    return read


def _read_calls(calls: Any, path: str) -> list[dict[str, Any]]:
    if not isinstance(calls, list) or len(calls) > MAX_CALLS:
        raise ValueError(f"`{path}` must be a list of at most {MAX_CALLS} calls.")
    return [read_call(call, f"{path}.{index}") for index, call in enumerate(calls)]


def read_call(call: Any, path: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"`{path}` must have a function's `name` and its `arguments`.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(f"`{path}` must have a JSON object as its `arguments`.")
    read = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call["id"], **read} if isinstance(call.get("id"), str) else read
