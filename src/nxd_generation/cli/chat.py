"""`nxd-generation chat`"""

import sys
from argparse import Namespace
from collections.abc import Iterator

from .answering import DEFAULT_NEW_TOKENS, Answerer
from .loading import model_id, say


def run(args: Namespace) -> None:
    answerer = Answerer(args)
    if not answerer.tokenizer.chat_template:
        raise ValueError(f"{model_id(args)} has no chat template. Use `nxd-generation generate` to continue a text.")
    answerer.start()
    messages: list[dict[str, str]] = []
    for line in _lines():
        if line == "/clear":
            messages = []
            continue
        turn = _fit(answerer, [*messages, {"role": "user", "content": line}])
        try:
            messages = [*turn, {"role": "assistant", "content": answerer.answer(answerer.encode_chat(turn))}]
        except KeyboardInterrupt:
            say("[interrupted; that turn is forgotten]")
        except ValueError as error:
            say(f"[{error}]")


def _lines() -> Iterator[str]:
    while True:
        try:
            line = input(">>> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line:
            yield line


def _fit(answerer: Answerer, messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """Drop the oldest turns until the answer has room."""
    capacity = answerer.config.sequence_length
    limit = capacity - min(answerer.options.get("max_new_tokens", DEFAULT_NEW_TOKENS), capacity // 2)
    start = 0
    while start + 1 < len(messages) and len(answerer.encode_chat(messages[start:])) > limit:
        start += 2
    if start:
        say(f"[leaving out the oldest {start // 2} turn(s), to fit {capacity} tokens]")
    return messages[start:]
