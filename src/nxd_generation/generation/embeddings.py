"""Prompts that come as `inputs_embeds`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..engine.request import Request
from ..runners.base import Runner
from .options import Options

_NEED_IDS = (
    "encoder_repetition_penalty",
    "encoder_no_repeat_ngram_size",
    "watermarking_config",
    "forced_bos_token_id",
    "guidance_scale",
)


def stand_in_ids(embeds: Any, input_ids: Any, options: Options, runner: Runner) -> Tensor:
    """Checks embeds (batch, width, size). Gives `input_ids`, or zeros of their shape."""
    if runner.embedding_size is None:
        raise ValueError("`inputs_embeds` needs a graph for them: compile with `inputs_embeds=True` in the config.")
    if not (isinstance(embeds, Tensor) and embeds.ndim == 3 and embeds.shape[2] == runner.embedding_size):
        got = tuple(embeds.shape) if isinstance(embeds, Tensor) else type(embeds).__name__
        raise ValueError(f"`inputs_embeds` must have shape (batch, length, {runner.embedding_size}); got {got}.")
    if not embeds.isfinite().all():
        raise ValueError("`inputs_embeds` holds a NaN or an infinity.")
    if options.num_beams > 1:
        raise ValueError("`inputs_embeds` cannot be used with `num_beams`. Pass `input_ids`.")
    if input_ids is not None:
        if torch.as_tensor(input_ids).shape != embeds.shape[:2]:
            raise ValueError("`inputs_embeds` and `input_ids` must have the same batch and length.")
        return input_ids
    for name in _NEED_IDS:
        if getattr(options, name) != getattr(Options, name):
            raise ValueError(f"`{name}` reads the prompt's tokens, so `inputs_embeds` need `input_ids` beside them.")
    return torch.zeros(embeds.shape[:2], dtype=torch.long)


def attach(requests: Sequence[Request], embeds: Tensor, mask: Tensor, has_ids: bool) -> None:
    """mask: (batch, width). Each prompt has the same number of requests."""
    rows = [row[kept] for row, kept in zip(embeds.detach().float().cpu(), mask, strict=True)]
    for index, request in enumerate(requests):
        request.embeds, request.reuses_prefix = rows[index * len(rows) // len(requests)], False
        request.params = dataclasses.replace(request.params, unknown_tokens=0 if has_ids else len(request.embeds))
