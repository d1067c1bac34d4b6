"""The prompt of `generate` and `think`, from a flag or from standard input."""

import sys
from argparse import Namespace

from ..text.chat.content import PicturePart, local_picture
from .flags import Flag

BYTE_ORDER_MARK = "\ufeff"
IMAGE_FLAG = Flag("image", "a picture to ask about; repeat the flag for several", action="append", metavar="FILE")
PROMPT_FLAGS = (
    Flag("prompt", "the question, or the text to continue", "standard input", alias="-p", metavar="TEXT"),
    Flag("raw", "continue the text, without the chat template", action="store_true"),
    IMAGE_FLAG,
)


def read_prompt(args: Namespace) -> str:
    text = _read_standard_input() if args.prompt is None else args.prompt
    text = text.removeprefix(BYTE_ORDER_MARK)
    if not text:
        raise ValueError("The prompt is empty. Give one with --prompt, or on standard input.")
    return text


def given_pictures(args: Namespace) -> list[PicturePart]:
    return [local_picture(name, "--image") for name in args.image or ()]


def _read_standard_input() -> str:
    from ..backends.distributed import count_processes

    if count_processes() > 1:
        raise ValueError("Under torchrun the ranks share standard input: give the prompt with --prompt.")
    if sys.stdin.isatty():
        return ""
    try:
        return sys.stdin.read().rstrip("\r\n")
    except UnicodeDecodeError as error:
        encoding = error.encoding.upper()
        raise ValueError(f"Standard input is not valid {encoding}. Convert it, for example with iconv.") from None
