"""Puts the commands' flags together into one parser."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from ..messages import suggest
from .commands import bench, chat, check, export, generate, plan, serve, think, transcribe, verify
from .environment import flags_from_environment
from .terminal import PROGRAM, one_line
from .vllm_flags import cure_for

COMMANDS: dict[str, Any] = {
    "export": export,
    "generate": generate,
    "think": think,
    "chat": chat,
    "transcribe": transcribe,
    "serve": serve,
    "plan": plan,
    "check": check,
    "verify": verify,
    "bench": bench,
}
_PATHS = {
    "model": "a checkpoint or a saved model: a folder, or a name on the Hugging Face Hub",
    "output": "then the folder to save in",
    "file...": "then audio files: WAV, FLAC, MP3, M4A, Ogg or WebM",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {one_line(message)} (see --help)\n")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    words = list(sys.argv[1:] if argv is None else argv)
    top, parsers = _build_parsers()
    # argparse takes positional arguments in one run, so those after a flag come back as unknown.
    args, rest = top.parse_known_args(words)
    parser = parsers[args.command]
    _refuse_unknown_flags(parser, args.command, rest)
    if args.command == "serve":
        args = _with_environment(parser, words[1:], args, rest)
    paths = [*args.paths, *rest]
    if args.model is not None:
        paths.insert(0, args.model)
    names = _path_names(args.command)
    if args.command == "transcribe" and len(paths) > 1:
        args.model, *args.files = paths
        return args
    if len(paths) != len(names):
        hint = " A prompt goes after --prompt." if "prompt" in args and len(paths) > len(names) else ""
        if getattr(args, "image", None) and len(paths) > len(names):
            hint += " Each picture needs its own --image."
        parser.error(f"{args.command} takes {' and '.join(map(str.upper, names))}; got {paths}.{hint}")
    for name, path in zip(names, paths, strict=True):
        setattr(args, name, path)
    return args


def _refuse_unknown_flags(parser: argparse.ArgumentParser, command: str, rest: list[str], source: str = "") -> None:
    """`source` is the variable that they came from. Their values are not shown, since one may be a secret."""
    for flag in (word.partition("=")[0] for word in rest if word.startswith("-")):
        if command == "serve" and (cure := cure_for(flag)):
            parser.error(f"{source or flag} is vLLM's, and does not work here: {cure}.")
        if flag.replace("-", "_") == "__lora_modules":
            parser.error(f"`{command}` loads no adapter. Make room for them with --max_loras and --max_lora_rank.")
        known = [each for each in parser._option_string_actions if "-" not in each[2:]]
        parser.error(f"unrecognized arguments: {source or flag}.{suggest(flag, known)}")


def _with_environment(
    parser: argparse.ArgumentParser, words: list[str], args: argparse.Namespace, rest: list[str]
) -> argparse.Namespace:
    """The command line's `args` again, over the flags that variables stand for."""
    has_model = bool(args.paths or rest or args.model)
    # A flag that takes several words has taken MODEL too, if that came after it.
    lists = [name for name in (*serve.SEVERAL_WORDS, "allowed_media_domains") if len(getattr(args, name) or ()) > 1]

    merged = argparse.Namespace(command=args.command)
    for variable, own_words in flags_from_environment(parser, has_model):
        _refuse_unknown_flags(parser, args.command, parser.parse_known_args(own_words, merged)[1], variable)
    parser.parse_known_args(words, merged)
    if lists and not has_model:
        if len(lists) > 1 or merged.model is not None:
            parser.error(f"The last word after --{lists[0]} may be meant as MODEL. Give MODEL before the flags.")
        merged.model = getattr(merged, lists[0]).pop()
    return merged


def _path_names(command: str) -> list[str]:
    return {"export": ["model", "output"], "transcribe": ["model", "file..."]}.get(command, ["model"])


def _build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The program's, and each command's."""
    parser = _Parser(prog=PROGRAM, description="Language models on static graphs, for AWS Neuron and for CPUs.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        metavar = " ".join(_path_names(name)).upper()
        subparser = subparsers.add_parser(
            name,
            help=command.SUMMARY,
            description=command.SUMMARY,
            usage=f"%(prog)s [flags] {metavar}",
            epilog="In a flag's name, dashes work in place of underscores.",
            allow_abbrev=False,
        )
        _add_arguments(subparser, name)
    return parser, dict(subparsers.choices)


def _add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    paths = _path_names(command)
    about = "; ".join(_PATHS[path] for path in paths)
    parser.add_argument("paths", nargs="*", metavar=" ".join(paths).upper(), help=about)
    parser.add_argument("-m", "--model", help="another way to give MODEL")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    COMMANDS[command].add_arguments(parser)
