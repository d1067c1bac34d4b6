"""`nxd-generation generate`"""

import sys
from argparse import Namespace

from ..backends.distributed import count_processes
from .answering import Answerer
from .loading import open_source


def run(args: Namespace) -> None:
    if args.prompt is None and count_processes() > 1:
        raise ValueError("Under torchrun the ranks share standard input: give the prompt with --prompt.")
    text = args.prompt if args.prompt is not None or sys.stdin.isatty() else sys.stdin.read().rstrip("\r\n")
    if not text:
        raise ValueError("The prompt is empty. Give one with --prompt, or on standard input.")
    answerer = Answerer(args, open_source(args))
    if answerer.tokenizer.chat_template and not args.raw:
        answerer.answer(answerer.encode_chat([{"role": "user", "content": text}]))
    elif args.system is not None:
        raise ValueError("--system needs a chat template, and this model has none or --raw is set.")
    else:
        answerer.answer(answerer.encode(text))
