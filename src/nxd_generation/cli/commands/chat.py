"""`nxd-generation chat`"""

import contextlib
import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from ...pictures.limits import TooManyPictures
from ...requests.options import COMMAND_NEW_TOKENS
from ...text.chat.content import PicturePart, local_picture, pictures_in
from ...text.chat.messages import Message, user_message
from ...text.prompts import PromptTooLong
from ..compile_flags import UNUSED_GRAPHS, add_compile_flags
from ..flags import add_flags, warn_about_idle_flags
from ..generation_flags import add_generation_flags
from ..one_prompt import BYTE_ORDER_MARK, IMAGE_FLAG
from ..terminal import one_line, say

if TYPE_CHECKING:
    from ...requests.prompts import Prompt
    from ..answering import Answerer

SUMMARY = "Talk to a model. /image FILE attaches a picture, /clear starts again, and /exit or Ctrl-D leaves."

# It runs no tools, and always starts a new turn.
_OMITTED = (
    "num_return_sequences",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "tool_call_parser",
    "add_generation_prompt",
    "continue_final_message",
)

Messages = list[Message]


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, [IMAGE_FLAG])
    add_generation_flags(parser, omitted=_OMITTED)
    add_compile_flags(parser, {"batch_size": "one for each beam, else 1"}, hidden=UNUSED_GRAPHS, loads=True)


def run(args: Namespace) -> int:
    from ..answering import Answerer
    from ..loading import open_source

    warn_about_idle_flags(args, UNUSED_GRAPHS)
    answerer = Answerer(args, open_source(args))
    if not answerer.uses_template:
        raise ValueError(f"{args.model} has no chat template. Use `nxd-generation generate` to continue a text.")
    pictures = [_attach(answerer, name, "--image") for name in args.image or ()]  # for the next message
    # Under torchrun the first rank reads, and tells the others.
    broadcast = answerer.model.engine.runner.broadcast
    is_first_rank = os.environ.get("RANK", "0") == "0"
    messages: Messages = []
    while True:
        line = broadcast(_read_line() if is_first_rank else "")
        if line == "/exit":
            return 0
        if line.split()[0] == "/image":
            pictures += _attach_typed(answerer, line.removeprefix("/image").strip())
        else:
            messages = [] if line == "/clear" else _take_turn(answerer, messages, user_message(line, pictures))
            pictures = []


def _read_line() -> str:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # gives input() its editing keys
    while True:
        try:
            line = input(">>> " if sys.stdin.isatty() else "").removeprefix(BYTE_ORDER_MARK).strip()
            if line:
                return line
        except EOFError:
            return "/exit"
        except KeyboardInterrupt:
            say("\n[/exit or Ctrl-D leaves]")


def _attach(answerer: "Answerer", source: str, field: str) -> PicturePart:
    """Read once, so that a mistake shows at once, and later turns do not need the file."""
    part = local_picture(source, field)
    return local_picture(answerer.requests.pictures.read(part, answerer.requests.base_options), field)


def _attach_typed(answerer: "Answerer", typed: str) -> list[PicturePart]:
    try:
        if not typed:
            raise ValueError("/image needs a file, such as /image photo.jpg")
        picture = _attach(answerer, _unquoted(typed), "/image")
    except ValueError as error:
        say(f"[{one_line(str(error))}]")
        return []
    say("[the picture goes with your next message]")
    return [picture]


def _unquoted(typed: str) -> str:
    """A terminal quotes the name of a file that is dropped on it."""
    with contextlib.suppress(ValueError):
        if not os.path.exists(typed) and len(words := shlex.split(typed)) == 1:  # noqa: PTH110  # never raises
            return words[0]
    return typed


def _take_turn(answerer: "Answerer", history: Messages, message: Message) -> Messages:
    """Answer `message`, and return the conversation. A turn that fails leaves it as it was."""
    try:
        messages, prompt = _latest_turns(answerer, [*history, message])
        return [*messages, answerer.answer(prompt, parts_reasoning=True)]
    except KeyboardInterrupt:
        say("[interrupted; that turn is forgotten]")
    except ValueError as error:
        say(f"[{one_line(str(error))}]")
    if pictures_in([message]):
        say("[its pictures are no longer attached]")
    return history


def _latest_turns(answerer: "Answerer", messages: Messages) -> tuple[Messages, "Prompt"]:
    """As many as leave room for the answer, and their prompt."""
    capacity = answerer.config.sequence_length
    answer_room = min(answerer.requests.base_options.max_new_tokens or COMMAND_NEW_TOKENS, capacity // 2)
    limit = f"{capacity} tokens"
    for start in range(0, len(messages) - 1, 2):
        try:
            prompt = answerer.encode_chat(messages[start:])
            if answerer.room_after(prompt) >= answer_room:
                break
        except TooManyPictures:
            limit = "the limits on pictures"
        except PromptTooLong:
            pass
    else:
        start = len(messages) - 1
        prompt = answerer.encode_chat(messages[start:])
    if start:
        say(f"[leaving out the oldest {start // 2} turn(s), to fit {limit}]")
    return messages[start:], prompt
