"""Parses the command line and reports a user's mistake in one line."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from .arguments import build_parser

PROGRAM = "nxd-generation"


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser(PROGRAM).parse_args(argv)
    warnings.formatwarning = lambda message, *_, **__: f"{PROGRAM}: warning: {message}\n"
    try:
        return importlib.import_module(f".{args.command}", __package__).run(args) or 0
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
        if args.debug:
            raise
        print(f"{PROGRAM}: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
