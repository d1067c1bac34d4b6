"""A message's content: a string, or a list of parts where it has a picture."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

MAX_PARTS = 4096  # of one message

_DETAILS = (None, "auto", "high", "original", "low")
_LOCAL_KEYS = ("image", "path", "url", "base64")  # of a picture in transformers' form
_SCALING_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")  # as Qwen's examples have them


class PicturePart(TypedDict):
    """Where a picture is. Nothing has been read yet."""

    type: str  # always "image"
    source: Any  # a URL, or if it is local also a path, bytes or a PIL image
    is_local: bool  # the user of this process named it, and not a client of the server
    is_low_detail: bool
    field: str  # what errors call it


class PartTypes(NamedTuple):
    """The words that one API has for parts."""

    text: tuple[str, ...] = ("text",)
    picture: tuple[str, ...] = ()
    is_local: bool = False


TEXT_ONLY = PartTypes()


def local_picture(source: Any, field: str) -> PicturePart:
    return PicturePart(type="image", source=source, is_local=True, is_low_detail=False, field=field)


def read_content(content: Any, path: str, types: PartTypes = TEXT_ONLY) -> Any:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"`{path}` must be a string or a list of parts.")
    if len(content) > MAX_PARTS:
        raise ValueError(f"`{path}` has {len(content)} parts; the limit is {MAX_PARTS}.")
    parts = [_read_part(part, f"{path}.{index}", types) for index, part in enumerate(content)]
    return parts if any(map(_is_picture, parts)) else "\n".join(part["text"] for part in parts)


def _read_part(part: Any, path: str, types: PartTypes) -> Mapping[str, Any]:
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        raise ValueError(f'`{path}` must be an object such as {{"type": "{types.text[0]}", "text": "Hello"}}.')
    if part["type"] in types.picture:
        return _read_picture(part, path, types.is_local)
    if part["type"] not in types.text:
        known = f"text and {types.picture[0]} are supported" if types.picture else "text is supported there"
        hint = " A picture goes in a user's message or a tool's." if "image" in part["type"] else ""
        raise ValueError(
            f"`{path}` has the type {part['type']!r:.40}, and only {known}.{'' if types.picture else hint}"
        )
    if not isinstance(part.get("text"), str):
        raise ValueError(f"`{path}.text` must be a string.")
    return {"type": "text", "text": part["text"]}


def _read_picture(part: dict[str, Any], path: str, is_local: bool) -> PicturePart:
    # A chat has the URL and its detail in an object, and the Responses API has them bare.
    given = part.get("image_url")
    fields = part | (given if isinstance(given, dict) else {"url": given})
    for key in (key for key in _SCALING_KEYS if fields.get(key) is not None):
        raise ValueError(f"`{path}` has `{key}`, but all pictures are scaled alike. Set `mm_processor_kwargs`.")
    if fields.get("detail") not in _DETAILS:
        raise ValueError(f"`{path}` must have a `detail` of auto, high, original or low.")
    source = _local_source(part, path) if part["type"] == "image" else _url(fields, path)
    is_low = fields.get("detail") == "low"
    return PicturePart(type="image", source=source, is_local=is_local, is_low_detail=is_low, field=path)


def _local_source(part: dict[str, Any], path: str) -> Any:
    keys = [key for key in _LOCAL_KEYS if part.get(key) is not None]
    if len(keys) != 1:
        raise ValueError(f"`{path}` must have the picture under one of {', '.join(_LOCAL_KEYS)}.")
    source = part[keys[0]]
    if keys != ["base64"]:
        return source
    digits = source.decode("latin-1") if isinstance(source, bytes) else str(source)
    return digits if digits.startswith("data:") else f"data:;base64,{digits}"


def _url(fields: dict[str, Any], path: str) -> str:
    if not isinstance(url := fields.get("url"), str):
        reason = "Files are not stored here, so give" if fields.get("file_id") else "Give"
        raise ValueError(f"`{path}.image_url` has no URL. {reason} one such as `data:image/jpeg;base64,...`.")
    return url


def pictures_in(prompt: Any) -> list[PicturePart]:
    """Those of messages that have been read, in order. A text or tokens have none."""
    if not (prompt and isinstance(prompt[0], dict)):
        return []
    contents = (message.get("content") for message in prompt)
    return [part for content in contents if isinstance(content, list) for part in content if _is_picture(part)]


def without_sources(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """As a chat template takes them. It never sees a picture's data."""
    return [
        message | {"content": [{"type": "image"} if _is_picture(part) else part for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def as_strings(messages: Sequence[dict[str, Any]], picture: str) -> list[dict[str, Any]]:
    """With this text in place of each picture, for a template that knows no parts."""
    return [
        message | {"content": "".join(picture if _is_picture(part) else part["text"] for part in message["content"])}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def as_parts(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows no strings."""
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


def _is_picture(part: Mapping[str, Any]) -> bool:
    return bool(part["type"] == "image")
