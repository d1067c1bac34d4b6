"""`nxd-generation think`"""

from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..deepconf import plot
from ..deepconf.think import check_settings, deep_think
from ..deepconf.voting import DeepThinkResult
from .answering import Answerer
from .arguments import THINK_FLAGS
from .generate import read_prompt
from .loading import given, open_source

BATCH_SIZE, MAX_LENGTH, NEW_TOKENS = 8, 2048, 1024


def run(args: Namespace) -> int:
    settings, text = given(args, THINK_FLAGS), read_prompt(args)
    figure = plot.new_figure(Path(args.plot)) if args.plot else None
    source = open_source(args)
    answerer = Answerer(
        args, source, batch_size=BATCH_SIZE, sequence_length=min(MAX_LENGTH, source.config.max_position_embeddings)
    )
    prompt = answerer.encode_question(text)
    room = min(answerer.options.get("max_new_tokens", NEW_TOKENS), answerer.room_after(prompt))
    # The paper's window of 2048 suits traces of tens of thousands of tokens.
    settings.setdefault("window_size", max(1, min(2048, room // 16)))
    check_settings(**settings)
    model = answerer.model
    with tqdm(total=args.budget, desc="Traces", disable=None, leave=False) as bar:
        options: dict[str, Any] = answerer.options | {"max_new_tokens": room}
        result = deep_think(model, answerer.tokenizer, prompt, **settings, on_trace=lambda _: bar.update(), **options)
    print("\n".join(_report(result)))
    if figure is not None:
        plot.draw(figure, result, settings["window_size"])
        figure.savefig(args.plot)
    return int(result.answer is None)


def _report(result: DeepThinkResult) -> list[str]:
    counts = Counter(trace.answer for trace in result.traces if trace.has_vote)
    total, width = sum(result.votes.values()) or 1, max(map(len, ["answer", *result.votes]))
    lines = [f"{'answer':<{width}}  traces  share of the weight"] * bool(result.votes)
    lines += [
        f"{answer:<{width}}  {counts[answer]:6}  {weight / total:5.0%}" for answer, weight in result.votes.items()
    ]
    reasons = ", ".join(f"{n} {reason}" for reason, n in Counter(t.finish_reason for t in result.traces).most_common())
    threshold = "" if result.threshold is None else f"; threshold {result.threshold:.2f}"
    spent = f"{result.tokens_spent} tokens in {result.stats.total_seconds:.1f} s"
    lines.append(f"{len(result.traces)} traces ({reasons}); {spent}{threshold}")
    return [*lines, "No trace with a vote had an answer." if result.answer is None else f"Answer: {result.answer}"]
