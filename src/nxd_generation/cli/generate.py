"""`nxd-generation generate`"""

import sys
from argparse import Namespace

from ..backends.distributed import count_processes
from . import batch
from .answering import Answerer
from .loading import open_source


def read_prompt(args: Namespace) -> str:
    if args.prompt is None and count_processes() > 1:
        raise ValueError("Under torchrun the ranks share standard input: give the prompt with --prompt.")
    text = args.prompt if args.prompt is not None or sys.stdin.isatty() else sys.stdin.read().rstrip("\r\n")
    if not text:
        raise ValueError("The prompt is empty. Give one with --prompt, or on standard input.")
    return text


def run(args: Namespace) -> None:
    if args.input is not None:
        return batch.run(args)
    if args.output is not None:
        raise ValueError("--output needs --input. For one prompt, redirect standard output.")
    text = read_prompt(args)
    answerer = Answerer(args, open_source(args))
    answerer.answer(answerer.encode_question(text))
