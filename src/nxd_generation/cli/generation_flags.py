"""The flags of the commands that generate text. Each option of the table has one, of the same name."""

import argparse
import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..requests import kinds
from ..requests.options import CHAT_OPTIONS, COMMAND_NEW_TOKENS, DEFAULTS, SPECS, TEXT_DEFAULTS, Options, Scope
from ..text.chat.template import BUILT_IN
from ..text.chat.tools import MODES
from .adapters import MODULES_FLAG
from .flags import YES_OR_NO, Flag, add_flags, given

CHECKPOINT_FIRST = "The checkpoint's generation config outranks these defaults."

SYSTEM_FLAG = Flag("system", "a system message for the chat template", metavar="TEXT")
ASSISTANT_FLAG = Flag("assistant_model", "a draft that runs on its own, with any tokenizer", metavar="MODEL")
UNSET_FLAG = Flag("unset", "turn off an option that the checkpoint sets", action="append", metavar="NAME")

# Options that some commands have no use for.
BEAM_OPTIONS = ("length_penalty", "early_stopping")
OUTPUT_OPTIONS = ("num_return_sequences", "output_logprobs", "top_logprobs", "output_confidences")
DEEPCONF_OPTIONS = (
    "enable_conf",
    "window_size",
    "threshold",
    "deepconf_variant",
    "deepconf_eta",
    "deepconf_warmup_confidences",
)

_FALLBACKS = {
    **DEFAULTS,
    **TEXT_DEFAULTS,
    "max_new_tokens": COMMAND_NEW_TOKENS,
    "chat_turn": "yes with the chat template",
    "do_sample": "yes with a temperature, a filter or a seed, else no",
    "num_assistant_tokens": "all that fit",
    "adapter_names": "that of --lora_modules, if it has one",
}


def json_or_file(text: str) -> Any:
    try:
        is_inline = text.lstrip().startswith(("{", "["))
        return json.loads(text if is_inline else Path(text).expanduser().read_bytes())
    except OSError as error:
        raise argparse.ArgumentTypeError(f"give JSON, or a file that holds it ({error.strerror}: {text})") from None
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON ({error})") from None


def _text_or_file(text: str) -> str:
    """What has no line break, brace or colon in it cannot be a template or a grammar, and so is a name."""
    if text in BUILT_IN or (re.search(r"[\n{:]", text) and not os.path.isfile(text)):  # noqa: PTH113  # never raises
        return text
    try:
        content = Path(text).expanduser().read_text("utf-8-sig")
        return json.loads(content)["chat_template"] if text.lower().endswith(".json") else content
    except OSError as error:
        raise argparse.ArgumentTypeError(f"give the text, or a file that holds it ({error.strerror}: {text})") from None
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{text} is not valid UTF-8. Save it as that") from None
    except (ValueError, LookupError, TypeError):
        raise argparse.ArgumentTypeError(f"{text} is no JSON object with a `chat_template`") from None


def _tool_choice(word: str) -> Any:
    if word.lstrip().startswith("{"):
        return json_or_file(word)
    return word if word in MODES else {"type": "function", "function": {"name": word}}


def _argparse_settings(kind: kinds.Kind) -> dict[str, Any]:
    match kind:
        case kinds.Integer() | kinds.Seeds():
            return {"type": int, "metavar": "N"}
        case kinds.Number():
            return {"type": float, "metavar": "X"}
        case kinds.Flag():
            return {"action": YES_OR_NO}
        case kinds.Choice(choices):
            by_word = {str(choice).lower(): choice for choice in choices}
            return {"type": lambda word: by_word.get(word.lower(), word), "metavar": "|".join(by_word)}
        case kinds.Source():
            return {"type": _text_or_file, "metavar": "FILE"}
        case kinds.Text():
            return {"metavar": "TEXT"}
        case kinds.ToolChoice():
            return {"type": _tool_choice, "metavar": "NAME"}
        case kinds.Hosts():
            return {"nargs": "+", "metavar": "HOST"}
        case kinds.Strings():
            return {"action": "append", "metavar": "TEXT"}
        case kinds.TokenIds():
            return {"type": int, "nargs": "+", "metavar": "ID"}
    return {"type": json_or_file, "metavar": "JSON"}


def _flag(name: str) -> Flag:
    off = getattr(Options, name)
    fallback = _FALLBACKS.get(name, None if off == () else off)
    return Flag(name, SPECS[name].help, fallback, **_argparse_settings(SPECS[name].kind))


_WITHOUT_FLAG = (
    "assistant_early_exit",  # it is among the compile flags, since it needs a graph
    "assistant_prune_lm_head",  # it needs a draft that is not compiled, and the command compiles its draft
)
OPTION_FLAGS = (
    *(_flag(name) for name, spec in SPECS.items() if spec.scope is not Scope.TENSORS and name not in _WITHOUT_FLAG),
    Flag("response_format", "OpenAI's way to give --json_schema", type=json_or_file, metavar="JSON"),
)


def add_generation_flags(
    parser: argparse.ArgumentParser,
    about: str = CHECKPOINT_FIRST,
    defaults: Mapping[str, Any] | None = None,
    hidden: Collection[str] = (),
    omitted: Collection[str] = (),
) -> None:
    """`defaults` are the command's own, by option, for its help to show. It has no use for the `omitted` options."""
    flags = [flag for flag in OPTION_FLAGS if flag.dest not in omitted]
    parser.set_defaults(option_names=[flag.dest for flag in flags])
    for_chat = [flag for flag in flags if flag.dest in CHAT_OPTIONS]
    others = [flag for flag in flags if flag not in for_chat]
    for_session = [flag for flag in others if flag.dest in SPECS and SPECS[flag.dest].scope is Scope.SESSION]
    for_request = [flag for flag in others if flag not in for_session]

    generating = parser.add_argument_group("generating", f"{about} JSON may also be the name of a file.")
    add_flags(generating, (SYSTEM_FLAG, *for_request, MODULES_FLAG, UNSET_FLAG), defaults, hidden)
    add_flags(parser.add_argument_group("templates, tools, reasoning and pictures"), for_chat, defaults, hidden)
    add_flags(
        parser.add_argument_group("drafting, reuse and watermarks"), (ASSISTANT_FLAG, *for_session), defaults, hidden
    )


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of generate() that the command line stands for."""
    return dict.fromkeys(args.unset or ()) | given(args, args.option_names)
