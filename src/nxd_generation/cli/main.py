"""Parses the command line and reports a user's mistake in one line."""

import contextlib
import importlib
import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence

from .arguments import PROGRAM, parse_arguments


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    warnings.formatwarning = lambda message, *_, **__: f"{PROGRAM}: warning: {message}\n"
    try:
        return _run(args) or 0
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if args.debug:
            raise
        is_ours = isinstance(error, ValueError | OSError | ImportError | RuntimeError)
        message = str(error) if is_ours else f"{type(error).__name__}: {error} (--debug shows where)"
        print(f"{PROGRAM}: error: {' '.join(message.split())}", file=sys.stderr)
        return 2


def _run(args: Namespace) -> int | None:
    command = importlib.import_module(f".{args.command}", __package__)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        return command.run(args)
    # Under torchrun every rank computes the same, and the first speaks for all.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return command.run(args)
