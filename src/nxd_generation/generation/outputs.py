"""What generate() returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from ..engine.request import Request
from ..stats import Stats
from .options import Options


@dataclass
class GenerateOutput(GenerateDecoderOnlyOutput):
    """transformers' output, with these fields added."""

    logprobs: Tensor | None = None  # (batch, steps), the model's
    sampled_logprobs: Tensor | None = None  # (batch, steps), after penalties, temperature and filters
    confidences: Tensor | None = None  # (batch, steps), NaN after a row's end
    finish_reasons: list[str] | None = None
    stats: Stats | None = None


def stack_step(rows: Sequence[Sequence[Tensor]], step: int) -> Tensor:
    """(batch, vocabulary) from each row's list of (vocabulary,) tensors; zeros for a row that ended earlier."""
    zeros = torch.zeros_like(next(row[step] for row in rows if step < len(row)))
    return torch.stack([row[step] if step < len(row) else zeros for row in rows])


def make_output(input_ids: Tensor, requests: Sequence[Request], options: Options, stats: Stats) -> Any:
    """input_ids: (requests, width), as the user padded them."""
    steps = max(request.num_generated for request in requests)

    def table(rows: Sequence[list[Any]], filler: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor([row + [filler] * (steps - len(row)) for row in rows], dtype=dtype)

    answers = [request.tokens[request.params.prompt_length :] for request in requests]
    sequences = torch.cat([input_ids, table(answers, options.padding, torch.long)], 1)
    if not options.returns_dict:
        return sequences

    stats.generated_tokens = sum(map(len, answers))
    extras: dict[str, Any] = {"finish_reasons": [request.finish_reason for request in requests], "stats": stats}
    if options.output_scores:
        extras["scores"] = tuple(stack_step([request.scores for request in requests], step) for step in range(steps))
    if options.output_logits:
        extras["logits"] = tuple(stack_step([request.logits for request in requests], step) for step in range(steps))
    if options.output_logprobs:
        extras["logprobs"] = table([request.logprobs for request in requests], 0.0)
        extras["sampled_logprobs"] = table([request.sampled_logprobs for request in requests], 0.0)
    if options.tracks_confidence:
        extras["confidences"] = table([request.confidences for request in requests], torch.nan)
    return GenerateOutput(sequences=sequences, **extras)
