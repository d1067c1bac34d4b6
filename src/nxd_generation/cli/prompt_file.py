"""Reads a file of prompts, as people really save them."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..messages import suggest

_MARKS = (
    ("utf-32", codecs.BOM_UTF32_LE),
    ("utf-32", codecs.BOM_UTF32_BE),
    ("utf-16", codecs.BOM_UTF16_LE),
    ("utf-16", codecs.BOM_UTF16_BE),
)
_LINE_END = re.compile("\r\n|\n|\r")  # `splitlines` would also cut at separators that text may hold


class Entry(NamedTuple):
    line: int
    prompt: str | list[dict[str, str]]
    extras: dict[str, Any]  # a record's other keys, which its result keeps


def read_entries(path: Path) -> list[Entry]:
    """JSON Lines if the name or the first line says so, and otherwise one prompt a line. Blank lines do not count."""
    # Files that were joined have a byte-order mark in the middle.
    numbered = enumerate((line.lstrip("\ufeff") for line in _LINE_END.split(_decode(path))), 1)
    lines = [(number, line) for number, line in numbered if line.strip()]
    if not lines:
        raise ValueError(f"{path} holds no prompt.")
    suffix = path.suffix.lower()
    if suffix not in (".jsonl", ".ndjson", ".json") and (suffix == ".txt" or not re.match(r'\s*\{\s*"', lines[0][1])):
        return [Entry(number, line.rstrip(), {}) for number, line in lines]
    entries = []
    for number, line in lines:
        try:
            entries.append(_parse(number, line))
        except (ValueError, RecursionError) as error:
            cause = f"it is not one JSON object ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(f"{path}, line {number}: {cause}.") from None
    return entries


def _decode(path: Path) -> str:
    data = path.read_bytes()
    encoding = next((name for name, mark in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data:
        line = data.count(b"\n", 0, data.index(b"\0")) + 1
        raise ValueError(
            f"{path}, line {line}: it holds a NUL, as UTF-16 without a byte-order mark does. Save as UTF-8."
        )
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(data[: error.start].decode(encoding, "replace")))
        raise ValueError(f"{path}, line {line}: it is not valid {encoding.upper()}. Save the file as UTF-8.") from None


def _parse(number: int, line: str) -> Entry:
    record = json.loads(line)
    record = {"prompt": record} if isinstance(record, str) else record
    if not isinstance(record, dict) or ("prompt" in record) == ("messages" in record):
        hints = (suggest(key, ("prompt", "messages")) for key in record) if isinstance(record, dict) else ()
        raise ValueError(
            f"it must be an object with either `prompt` or `messages`.{next(filter(None, hints), '')}".rstrip(".")
        )
    if "prompt" in record:
        prompt = record.pop("prompt")
        if not (isinstance(prompt, str) and prompt):
            raise ValueError("`prompt` must be a string, and not empty")
        return Entry(number, prompt, record)
    messages = record.pop("messages")
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError("`messages` must be a list of objects, each with a string `role` and `content`")
    return Entry(number, messages, record)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
