"""`nxd-generation generate`"""

from argparse import ArgumentParser, Namespace

from ..compile_flags import UNUSED_GRAPHS, add_compile_flags
from ..flags import Flag, add_flags, warn_about_idle_flags
from ..generation_flags import add_generation_flags
from ..one_prompt import PROMPT_FLAGS, given_pictures, read_prompt

SUMMARY = "Stream the answer to one prompt, or answer a file of them."
MAX_FILE_SLOTS = 8
FILE_FLAGS = (
    Flag(
        "input", "many prompts: JSON Lines, CSV or TSV with a `prompt` column, or text with one a line", metavar="FILE"
    ),
    Flag("output", "a new or empty file for their results, as JSON Lines", "standard output", metavar="FILE"),
    Flag("resume", "go on with the job that --output holds the start of, if there is one", action="store_true"),
)


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, (*PROMPT_FLAGS, *FILE_FLAGS))
    add_generation_flags(parser)
    slots = f"up to {MAX_FILE_SLOTS} with --input, one for each beam, else 1"
    add_compile_flags(parser, {"batch_size": slots}, hidden=UNUSED_GRAPHS, loads=True)


def run(args: Namespace) -> int:
    from ..answering import Answerer
    from ..batch import answer_file
    from ..loading import open_source

    warn_about_idle_flags(args, UNUSED_GRAPHS)
    if args.resume and args.output is None:
        raise ValueError("--resume needs --input, and the --output to go on with.")
    if args.input is not None:
        if args.prompt is not None:
            raise ValueError("Give --prompt or --input, not both.")
        if args.image:
            raise ValueError("--image is for one prompt. With --input, name each row's picture under the key `image`.")
        return 1 if answer_file(args, MAX_FILE_SLOTS) else 0
    if args.output is not None:
        raise ValueError("--output needs --input. For one prompt, redirect standard output.")
    text = read_prompt(args)
    answerer = Answerer(args, open_source(args))
    answerer.answer(answerer.question(text, given_pictures(args)))
    return 0
