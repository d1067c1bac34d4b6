"""`nxd-generation chat`"""

import contextlib
import os
import sys
from argparse import Namespace

from .answering import DEFAULT_NEW_TOKENS, Answerer
from .loading import open_source, say


def run(args: Namespace) -> None:
    answerer = Answerer(args, open_source(args))
    if not answerer.tokenizer.chat_template:
        raise ValueError(f"{args.model} has no chat template. Use `nxd-generation generate` to continue a text.")
    agree = answerer.model._runner.agree
    messages: list[dict[str, str]] = []
    while (line := agree(_read_line() if os.environ.get("RANK", "0") == "0" else "")) != "/exit":
        if line == "/clear":
            messages = []
            continue
        try:
            turn = _fit(answerer, [*messages, {"role": "user", "content": line}])
            messages = [*turn, {"role": "assistant", "content": answerer.answer(answerer.encode_chat(turn))}]
        except KeyboardInterrupt:
            say("[interrupted; that turn is forgotten]")
        except ValueError as error:
            say(f"[{error}]")


def _read_line() -> str:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # gives input() its editing keys
    while True:
        try:
            if line := input(">>> " if sys.stdin.isatty() else "").strip():
                return line
        except EOFError:
            return "/exit"
        except KeyboardInterrupt:
            say("\n[/exit or Ctrl-D leaves]")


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
