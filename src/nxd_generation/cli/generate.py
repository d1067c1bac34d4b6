"""`nxd-generation generate`"""

import sys
from argparse import Namespace

from .answering import Answerer


def run(args: Namespace) -> None:
    text = args.prompt if args.prompt is not None or sys.stdin.isatty() else sys.stdin.read().rstrip("\r\n")
    if not text:
        raise ValueError("The prompt is empty. Give one with --prompt, or on standard input.")
    answerer = Answerer(args)
    if answerer.tokenizer.chat_template and not args.raw:
        answerer.answer(answerer.encode_chat([{"role": "user", "content": text}]))
    elif args.system is not None:
        raise ValueError("--system needs a chat template, and this model has none or --raw is set.")
    else:
        answerer.answer(answerer.tokenizer.encode(text))
