"""Runs engines in turns on the same inputs. Compares their times with ours, and their tokens with transformers'."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

Engine = Callable[[Any], list[int]]  # from an input to the tokens of its text


def compare(engines: dict[str, Engine], inputs: Sequence[Any], runs: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    tokens: dict[str, list[list[int]]] = {name: [] for name in engines}
    for given in inputs[: runs + 1]:
        for name, engine in engines.items():
            began = time.perf_counter()
            tokens[name].append(engine(given))
            seconds[name].append(time.perf_counter() - began)
    for name in engines:
        timed = seconds[name][1:]  # the first run warms up
        ratios = [theirs / ours for theirs, ours in zip(timed, seconds["ours"][1:], strict=True)]
        same = sum(a == b for a, b in zip(tokens[name], tokens["transformers"], strict=True))
        print(
            f"  {name:18} {statistics.median(timed):6.2f} s, {statistics.median(ratios):.2f} x our time "
            f"({min(ratios):.2f} to {max(ratios):.2f}); tokens {[len(each) for each in tokens[name][1:]]}; "
            f"{same} of {runs + 1} answers are transformers'"
        )
