"""Every subcommand's flags, spelt as optimum-cli spells them. Dashes work in place of underscores."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from ..server.settings import ServerSettings

PROGRAM = "nxd-generation"
BACKENDS = ("auto", "neuron", "xla", "cpu", "eager")

# Flags that are named after a field of NxDNeuronConfig.
CONFIG_FLAGS: dict[str, dict[str, Any]] = {
    "batch_size": {"type": int, "help": "sequences at a time (default: 1)"},
    "sequence_length": {"type": int, "help": "prompt plus answer (default: the model's, up to 4096)"},
    "torch_dtype": {"help": "float32, bfloat16 or float16 (default: the checkpoint's)"},
    "quantization": {"choices": ("int8",), "help": "8-bit weights, which is lossy (default: none)"},
    "draft_quantization": {"choices": ("int8",), "help": "the same for --draft_model alone, which is lossless"},
    "on_device_sampling": {"action": argparse.BooleanOptionalAction, "help": "sample inside the graph (default: yes)"},
    "async_mode": {"action": argparse.BooleanOptionalAction, "help": "launch a step before reading the last one"},
    "speculation_length": {"type": int, "help": "tokens that a round verifies (default with a draft: 5)"},
    "assistant_early_exit": {"type": int, "metavar": "N", "help": "draft with the model's own first N layers"},
    "token_masks": {"action": argparse.BooleanOptionalAction, "help": "apply masks and logit_bias in the graph"},
    "prompt_scoring": {"action": argparse.BooleanOptionalAction, "help": "add a graph that scores given text"},
    "inputs_embeds": {"action": argparse.BooleanOptionalAction, "help": "add a graph that takes embeddings"},
    "allow_unlisted_family": {
        "action": argparse.BooleanOptionalAction,
        "help": "compare it with transformers, and run it",
    },
    "max_topk": {"type": int, "help": "how many tokens the graph ranks (default: 256)"},
    "prefill_buckets": {"type": int, "nargs": "+", "metavar": "N", "help": "widths of the prefill graphs"},
    "cache_buckets": {"type": int, "nargs": "+", "metavar": "N", "help": "cache lengths that graphs read"},
    "batch_buckets": {"type": int, "nargs": "+", "metavar": "N", "help": "row counts of the decode graphs"},
    "compiler_args": {"metavar": "FLAGS", "help": "more flags for neuronx-cc, written --compiler_args='...'"},
    "optimize_weight_layout": {"action": argparse.BooleanOptionalAction, "help": "default: yes, except on Trn2"},
}
# Flags that are named after an option of generate().
GENERATE_FLAGS: dict[str, dict[str, Any]] = {
    "max_new_tokens": {"type": int, "help": "default: 256, or what the cache has room for"},
    "do_sample": {"action": argparse.BooleanOptionalAction, "help": "implied by the next five flags"},
    "temperature": {"type": float},
    "top_k": {"type": int},
    "top_p": {"type": float},
    "min_p": {"type": float},
    "seed": {"type": int},
    "repetition_penalty": {"type": float},
    "num_beams": {"type": int, "metavar": "N", "help": "beam search, which does not stream"},
    "stop_strings": {"action": "append", "metavar": "TEXT", "help": "may be repeated"},
    "num_assistant_tokens": {"type": int, "help": "drafts a round; 0 turns the draft off"},
    "num_assistant_tokens_schedule": {"metavar": "NAME", "help": "constant, heuristic, heuristic_transient or auto"},
    "assistant_confidence_threshold": {"type": float, "metavar": "P", "help": "end a draft below this (default: 0.4)"},
    "prompt_lookup_num_tokens": {"type": int, "metavar": "N", "help": "draft from the text so far, with no model"},
    "max_matching_ngram_size": {"type": int, "metavar": "N", "help": "for prompt lookup (default: 2)"},
    "block_verification": {"action": argparse.BooleanOptionalAction, "help": "for sampled drafts (default: yes)"},
    "fsd_threshold": {"type": float, "help": "fuzzy acceptance, which is lossy (default: 0, off)"},
    "fsd_div_type": {"metavar": "NAME", "help": "kl, js, draft_tokens or tv"},
}
# Flags that are named after an argument of deep_think().
THINK_FLAGS: dict[str, dict[str, Any]] = {
    "mode": {"choices": ("online", "offline"), "help": "default: online, which stops unsure traces early"},
    "budget": {"type": int, "default": 64, "metavar": "N", "help": "the most traces to sample (default: 64)"},
    "warmup_traces": {"type": int, "metavar": "N", "help": "complete traces that set the threshold (default: 16)"},
    "variant": {"choices": ("low", "high"), "help": "keep the best 10%% or 90%% of traces (default online: high)"},
    "eta": {"type": float, "help": "the share of traces to keep, in place of --variant"},
    "threshold": {"type": float, "help": "in place of the warm-up's"},
    "window_size": {"type": int, "metavar": "N", "help": "default: a sixteenth of --max_new_tokens"},
    "consensus": {"type": float, "metavar": "SHARE", "help": "stop when one answer has this weight (default: 0.95)"},
    "score": {"metavar": "NAME", "help": "offline: mean, tail, lowest_group or bottom_10"},
    "extract_answer": {"metavar": "NAME", "help": "auto, boxed or last_number"},
}
# Flags that are named after a field of ServerSettings.
SERVER_FLAGS: dict[str, dict[str, Any]] = {
    "served_model_name": {"metavar": "NAME", "help": "what clients call the model (default: MODEL)"},
    "api_key": {"metavar": "KEY", "help": "or set NXD_API_KEY, which other users of this machine cannot see"},
    "max_body_bytes": {"type": int, "metavar": "N", "help": "larger requests get a 413"},
    "max_n": {"type": int, "metavar": "N", "help": "the most sequences in one request"},
    "max_queue": {"type": int, "metavar": "N", "help": "sequences that may wait for a slot; more get a 429"},
    "prefix_reuse": {"action": argparse.BooleanOptionalAction, "help": "start from what a slot already holds"},
    "prefill_budget": {"type": int, "metavar": "N", "help": "prompt tokens between two decode steps"},
    "drain_seconds": {"type": int, "metavar": "N", "help": "how long SIGTERM waits for open requests"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _flag(parser: Any, name: str, *aliases: str, **settings: Any) -> None:
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", *aliases])
    parser.add_argument(*spellings, **settings)


def _command(commands: Any, name: str, summary: str, paths: str = "MODEL") -> argparse.ArgumentParser:
    """A subcommand that takes a model, and the flags that say how to compile it."""
    parser = commands.add_parser(
        name, help=summary, description=summary, usage=f"%(prog)s [flags] {paths}", allow_abbrev=False
    )
    about = "a checkpoint or a saved model: a folder, or a name on the Hugging Face Hub"
    parser.add_argument(
        "paths", nargs="*", metavar=paths, help=about if paths == "MODEL" else f"{about}; then the folder to save in"
    )
    parser.add_argument("-m", "--model", help="another way to give MODEL")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    group = parser.add_argument_group("compiling")
    _flag(group, "backend", choices=BACKENDS, default="auto", help="default: Neuron if there is a device, else cpu")
    _flag(
        group, "instance_type", dest="target", metavar="TYPE", help="inf2, trn1 or trn2, or a type such as inf2.xlarge"
    )
    _flag(
        group,
        "tensor_parallel_size",
        "--num_cores",
        dest="tp_degree",
        type=int,
        metavar="N",
        help="default: all NeuronCores, or 1",
    )
    for flag, settings in CONFIG_FLAGS.items():
        _flag(group, flag, **settings)
    _flag(group, "draft_model", metavar="MODEL", help="a smaller model to fuse in, for speculative decoding")
    _flag(group, "revision", help="a branch, tag or commit on the Hub")
    _flag(group, "cache_dir", help="where Hub downloads go")
    return parser


def _add_generation_flags(
    parser: argparse.ArgumentParser, about: str = "Defaults come from the checkpoint's generation config."
) -> None:
    group = parser.add_argument_group("generating", about)
    _flag(group, "system", metavar="TEXT", help="a system message for the chat template")
    _flag(group, "assistant_model", metavar="MODEL", help="a draft that runs on its own, with any tokenizer")
    for flag, settings in GENERATE_FLAGS.items():
        _flag(group, flag, **settings)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=PROGRAM, description="Language models on static graphs, for AWS Neuron and for CPUs.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    export = _command(commands, "export", "Compile a model and save it.", "MODEL OUTPUT")
    export.add_argument("--task", choices=("auto", "text-generation"), help="as in optimum-cli; both mean the same")

    generate = _command(commands, "generate", "Stream the answer to one prompt, or answer a file of them.")
    think = _command(commands, "think", "Sample many answers to one prompt, drop the unsure ones, and vote.")
    for each in (generate, think):
        each.add_argument("-p", "--prompt", help="default: standard input")
        each.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    generate.add_argument("--input", metavar="FILE", help="many prompts: JSON Lines, or plain text with one a line")
    generate.add_argument(
        "--output", metavar="FILE", help="for their results, as JSON Lines (default: standard output)"
    )
    _add_generation_flags(generate)
    _add_generation_flags(think, "Defaults: 8 slots, temperature 0.6, top-p 0.95 and up to 1024 tokens a trace.")
    for flag, settings in THINK_FLAGS.items():
        _flag(think, flag, **settings)
    _flag(think, "plot", metavar="FILE", help="draw each trace's confidence against the threshold, such as plot.png")

    _add_generation_flags(_command(commands, "chat", "Talk to a model. /clear starts again, and Ctrl-D leaves."))

    serve = _command(commands, "serve", "Run an OpenAI-compatible server. A checkpoint gets 8 slots by default.")
    group = serve.add_argument_group("serving")
    _flag(group, "host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    _flag(group, "port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    for flag, settings in SERVER_FLAGS.items():
        default = getattr(ServerSettings, flag)
        _flag(group, flag, **settings | {"help": settings["help"] + f" (default: {default})" * bool(default)})
    _add_generation_flags(serve, "The drafter, and defaults for what a request leaves out.")

    plan = _command(commands, "plan", "Say whether a model fits an instance, from its config alone.")
    _flag(plan, "json", action="store_true", help="print JSON in place of text")

    check = _command(commands, "check", "Check every graph against the Neuron compiler's known rules. Needs no chip.")
    _flag(check, "compile", action="store_true", help="also run the real compiler, which needs the Neuron SDK")

    verify = _command(commands, "verify", "Compare a compiled model with transformers, and print a report.")
    _flag(verify, "new_tokens", type=int, default=16, metavar="N", help="for each prompt (default: 16)")
    _flag(verify, "max_length", type=int, default=1100, metavar="N", help="the longest sequence (default: 1100)")

    bench = _command(commands, "bench", "Measure speed and memory: beside transformers, or with and without a draft.")
    _add_generation_flags(bench, "With a draft: it answers a fixed set of prompts.")
    _flag(bench, "prompt_length", type=int, default=128, metavar="N", help="default: 128")
    _flag(bench, "new_tokens", type=int, metavar="N", help="default: 64, or 256 with a draft")
    _flag(bench, "workload", choices=("chat", "edit"), default="chat", help="the prompts to draft on (default: chat)")
    _flag(bench, "deepconf", action="store_true", help="measure what DeepConf costs")
    _flag(bench, "server", action="store_true", help="measure the server, on loopback, beside the engine alone")
    _flag(bench, "runs", type=int, default=3, metavar="N", help="interleaved runs to take the median of (default: 3)")
    _flag(bench, "baseline", action=argparse.BooleanOptionalAction, default=True, help="run transformers too")
    _flag(bench, "json", action="store_true", help="print JSON in place of a table")
    return parser


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _build_parser()
    # argparse takes positional arguments in one run, so those after a flag come back as unknown.
    args, rest = parser.parse_known_args(argv)
    if any(word.startswith("-") for word in rest):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    paths = [args.model] * (args.model is not None) + args.paths + rest
    wanted = ["model", "output"] if args.command == "export" else ["model"]
    if len(paths) != len(wanted):
        parser.error(f"{args.command} takes {' and '.join(map(str.upper, wanted))}; got {paths}")
    vars(args).update(zip(wanted, paths, strict=True))
    return args
