"""Classifier-free guidance (Sanchez et al. 2023, arXiv 2306.17806): each row has a twin on its negative prompt."""

from collections.abc import Callable, Sequence
from typing import Any

from ..sampling.params import SamplingParams
from ..stats import Stats
from .base import Outcome, Row, Runner


class GuidedRunner(Runner):
    """A row and its twin take neighbouring slots of `runner`, and share its calls."""

    speculation_length, continues = 0, False

    def __init__(self, runner: Runner, scale: float) -> None:
        self.runner, self.scale, self.refills = runner, scale, runner.refills
        self.num_slots, self.capacity, self.vocab_size = runner.num_slots // 2, runner.capacity, runner.vocab_size

    def samples(self, params: SamplingParams) -> bool:
        return False

    def load(self) -> None:
        self.runner.load()

    def agree(self, value: Any) -> Any:
        return self.runner.agree(value)

    def prefill(self, rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        return self._run(self.runner.prefill, rows, stats)

    def decode(self, rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        return self._run(self.runner.decode, rows, stats)

    def _run(self, call: Callable[..., list[Any]], rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        both, plain = [], SamplingParams()
        for row in rows:
            twin = [*row.params.negative_prompt, *row.tokens[row.params.prompt_length :]]
            start = len(twin) - 1 if len(row.tokens) > row.params.prompt_length else 0
            both.append(Row(2 * row.slot, row.tokens, row.start, plain, True, embeds=row.embeds))
            both.append(Row(2 * row.slot + 1, twin, start, plain, True))
        outcomes = call(both, stats)
        for own, twin in zip(outcomes[::2], outcomes[1::2], strict=True):
            wanted, unwanted = own.logits[0].log_softmax(-1), twin.logits[0].log_softmax(-1)
            own.scores = self.scale * (wanted - unwanted) + unwanted
        return outcomes[::2]
