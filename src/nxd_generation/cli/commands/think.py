"""`nxd-generation think`"""

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from ...requests.options import PICTURE_OPTIONS, TEXT_OPTIONS
from ..compile_flags import UNUSED_GRAPHS, add_compile_flags
from ..flags import Flag, add_flags, given, names_of, warn_about_idle_flags
from ..generation_flags import BEAM_OPTIONS, DEEPCONF_OPTIONS, OUTPUT_OPTIONS, add_generation_flags
from ..one_prompt import PROMPT_FLAGS, given_pictures, read_prompt
from ..terminal import one_line, print_report

if TYPE_CHECKING:
    from ...deepconf.voting import DeepThinkResult

SUMMARY = "Sample many answers to one prompt, drop the unsure ones, and vote."
BATCH_SIZE = 8
MAX_SEQUENCE_LENGTH = 2048
NEW_TOKENS = 1024
MAX_WINDOW = 2048  # the paper's, which suits traces of tens of thousands of tokens

# Each sets the argument of deep_think() of the same name.
THINK_FLAGS = (
    Flag("mode", "online stops unsure traces early; offline finishes all", "online", choices=("online", "offline")),
    Flag("budget", "the most traces to sample", type=int, default=64, metavar="N"),
    Flag("warmup_traces", "online: complete traces that set the threshold", 16, type=int, metavar="N"),
    Flag("variant", "keep the best 10% of traces, or 90%", "high online, and all offline", choices=("low", "high")),
    Flag("eta", "the share of traces to keep, in place of --variant", type=float, metavar="SHARE"),
    Flag("threshold", "the confidence that a trace has to keep", "from the warm-up", type=float, metavar="X"),
    Flag("window_size", "tokens to average confidence over", "a sixteenth of the longest trace", type=int, metavar="N"),
    Flag("consensus", "online: stop when one answer has this weight", 0.95, type=float, metavar="SHARE"),
    Flag("score", "a trace's weight: lowest_group, or offline mean, tail or bottom_10", "lowest_group", metavar="NAME"),
    Flag("extract_answer", "how to find a trace's answer: auto, boxed or last_number", "auto", metavar="NAME"),
)
PLOT_FLAG = Flag("plot", "draw each trace's confidence against the threshold, such as plot.png", metavar="FILE")
IDLE_FLAGS = {**UNUSED_GRAPHS, "do_sample": "traces are always sampled"}
_ABOUT_TEXT = [name for name in TEXT_OPTIONS if name not in PICTURE_OPTIONS]
OMITTED = (*BEAM_OPTIONS, *DEEPCONF_OPTIONS, *OUTPUT_OPTIONS, *_ABOUT_TEXT, "max_length", "prefix_reuse")
ABOUT_OPTIONS = "For each trace. The checkpoint's defaults come first, except for length, temperature, top-k and top-p."
IDLE_OFFLINE = dict.fromkeys(("warmup_traces", "consensus"), "--mode offline finishes every trace")


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, PROMPT_FLAGS)
    add_flags(parser.add_argument_group("voting"), (*THINK_FLAGS, PLOT_FLAG))
    sampling = {"max_new_tokens": NEW_TOKENS, "temperature": 0.6, "top_p": 0.95, "top_k": 0}
    add_generation_flags(parser, ABOUT_OPTIONS, sampling, hidden=(*IDLE_FLAGS, "num_beams"), omitted=OMITTED)
    shapes = {"batch_size": BATCH_SIZE, "sequence_length": f"the model's, up to {MAX_SEQUENCE_LENGTH}"}
    add_compile_flags(parser, shapes, hidden=IDLE_FLAGS, loads=True)


def run(args: Namespace) -> int:
    from ...deepconf import plot
    from ...deepconf.think import check_settings, deep_think
    from ...modeling.support import max_positions
    from ..answering import Answerer
    from ..loading import open_source

    _check_flags(args)
    text = read_prompt(args)
    figure = plot.new_figure(Path(args.plot)) if args.plot else None
    source = open_source(args)
    sequence_length = min(MAX_SEQUENCE_LENGTH, max_positions(source.config))
    answerer = Answerer(args, source, batch_size=BATCH_SIZE, sequence_length=sequence_length)
    prompt = answerer.question(text, given_pictures(args))
    new_tokens = min(answerer.options.get("max_new_tokens", NEW_TOKENS), answerer.room_after(prompt))
    settings = given(args, names_of(THINK_FLAGS))
    settings.setdefault("window_size", max(1, min(MAX_WINDOW, new_tokens // 16)))
    check_settings(**settings)

    model = answerer.model
    options: dict[str, Any] = {"chat_turn": answerer.uses_template, **answerer.options, "max_new_tokens": new_tokens}
    with tqdm(total=args.budget, desc="Traces", disable=None, leave=False) as bar:
        result = deep_think(model, answerer.tokenizer, prompt, **settings, on_trace=lambda _: bar.update(), **options)
    print_report([*_vote_table(result), _describe_cost(result), *_explain_lost_votes(result), _verdict(result)])
    if figure is not None:
        plot.draw(figure, result, settings["window_size"])
        figure.savefig(args.plot)
    return 1 if result.answer is None else 0


def _check_flags(args: Namespace) -> None:
    if args.num_beams is not None:
        raise ValueError("`think` samples its traces. Leave out --num_beams.")
    if args.do_sample is False:
        raise ValueError("`think` samples its traces. Leave out --no-do_sample.")
    warn_about_idle_flags(args, IDLE_FLAGS)
    if args.mode == "offline":
        warn_about_idle_flags(args, IDLE_OFFLINE)


def _vote_table(result: "DeepThinkResult") -> list[str]:
    if not result.votes:
        return []
    counts = Counter(trace.answer for trace in result.traces if trace.has_vote)
    total_weight = sum(result.votes.values()) or 1
    labels = {answer: one_line(answer) for answer in result.votes}
    width = max(len(label) for label in ["answer", *labels.values()])
    lines = [f"{'answer':<{width}}  traces  share of the weight"]
    for answer, weight in result.votes.items():
        lines.append(f"{labels[answer]:<{width}}  {counts[answer]:6}  {weight / total_weight:5.0%}")
    return lines


def _describe_cost(result: "DeepThinkResult") -> str:
    endings = Counter(trace.finish_reason for trace in result.traces)
    reasons = ", ".join(f"{count} {reason}" for reason, count in endings.most_common())
    line = (
        f"{len(result.traces)} traces ({reasons}); {result.tokens_spent} tokens in {result.stats.total_seconds:.1f} s"
    )
    return line if result.threshold is None else f"{line}; threshold {result.threshold:.2f}"


def _explain_lost_votes(result: "DeepThinkResult") -> list[str]:
    endings = Counter(trace.finish_reason for trace in result.traces if trace.answer is None)
    lines = []
    if cut_off := endings["length"]:
        lines.append(f"Cut off without an answer: {cut_off}. For their votes, try a higher --max_new_tokens.")
    if finished := endings["eos"] + endings["stop"]:
        lines.append(f"Finished without an answer: {finished}. In the prompt, ask for the answer in \\boxed{{}}.")
    return lines


def _verdict(result: "DeepThinkResult") -> str:
    return "No trace with a vote had an answer." if result.answer is None else f"Answer: {one_line(result.answer)}"
