"""Greedy prefill and decode speed on random prompts, beside transformers."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ...loading.configs import read_config
from ...messages import progress
from ...modeling.families import auto_class

OURS = "nxd_generation"
BASELINE = "transformers float32"


@dataclass(frozen=True)
class Rates:
    """Tokens/s over all rows."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class PlainReport:
    prompt_length: int
    tokens_per_second: dict[str, Rates]  # for OURS and, if it ran, BASELINE
    time_to_first_token_ms: float
    time_per_token_ms: float


class Clock:
    """A streamer that notes when the prompt and each token arrive. It times both sides the same way."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        """`tokens` is the prompt, then (batch,) for a step or (batch, count) for a round of accepted drafts."""
        is_round = bool(self.times) and tokens.ndim == 2
        count = tokens.shape[1] if is_round else 1
        self.times += [time.perf_counter()] * count

    def end(self) -> None:
        pass


def warm_up(model: Any, prompt_length: int, new_tokens: int) -> None:
    _time_call(model, _random_prompts(model, prompt_length), new_tokens)


def measure_plain(
    model: Any, prompt_length: int, new_tokens: int, runs: int, baseline_folder: Path | None = None
) -> PlainReport:
    """Time a warmed-up model, in turn with transformers on the checkpoint in `baseline_folder` if there is one."""
    input_ids = _random_prompts(model, prompt_length)
    contenders = {OURS: model}
    if baseline_folder is not None:
        transformers.logging.disable_progress_bar()
        kind = auto_class(read_config(baseline_folder))
        contenders[BASELINE] = kind.from_pretrained(baseline_folder, dtype=torch.float32)
        _time_call(contenders[BASELINE], input_ids, new_tokens=2)

    samples: dict[str, list[Rates]] = {name: [] for name in contenders}
    for _ in progress(range(runs), "Measuring"):
        for name, contender in contenders.items():
            samples[name].append(_time_call(contender, input_ids, new_tokens))
    medians = {name: _median(rates) for name, rates in samples.items()}
    return PlainReport(
        prompt_length=prompt_length,
        tokens_per_second=medians,
        time_to_first_token_ms=1000 * input_ids.numel() / medians[OURS].prefill,
        time_per_token_ms=1000 * len(input_ids) / medians[OURS].decode,
    )


def _random_prompts(model: Any, length: int) -> Tensor:
    """(batch, length), the same every time."""
    shape = (model.neuron_config.batch_size, length)
    return torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))


def _time_call(model: Any, input_ids: Tensor, new_tokens: int) -> Rates:
    """`input_ids` is (batch, length)."""
    clock = Clock()
    began = time.perf_counter()
    model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        streamer=clock,
        max_new_tokens=new_tokens,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )
    _, first_token, *later_tokens = clock.times
    return Rates(
        prefill=input_ids.numel() / (first_token - began),
        decode=len(input_ids) * len(later_tokens) / (later_tokens[-1] - first_token),
    )


def _median(samples: list[Rates]) -> Rates:
    return Rates(
        prefill=statistics.median(rates.prefill for rates in samples),
        decode=statistics.median(rates.decode for rates in samples),
    )
