"""`guidance_scale` and `negative_prompt_ids`."""

import dataclasses
from collections.abc import Sequence

from ..engine.request import Request
from ..runners.base import Runner
from ..runners.guided import GuidedRunner
from .options import Options
from .prompts import read_prompts


def guide(runner: Runner, requests: Sequence[Request], options: Options) -> Runner:
    """Gives each request its negative prompt: as in transformers, its own last token unless there is one."""
    if runner.num_slots < 2 or not runner.returns_logits:
        raise ValueError("`guidance_scale` needs logits and two slots a row. Compile with a `batch_size` of 2 or more.")
    negatives = [request.tokens[-1:] for request in requests]
    if options.negative_prompt_ids is not None:
        try:
            unpadded = dataclasses.replace(options, pad_token_id=None)  # as in transformers, only a mask makes padding
            ids, mask = read_prompts(
                options.negative_prompt_ids, options.negative_prompt_attention_mask, unpadded, runner
            )
        except ValueError as error:
            raise ValueError(f"`negative_prompt_ids`: {error}") from None
        if len(ids) not in (1, prompts := len(requests) // options.num_return_sequences):
            raise ValueError(
                f"`negative_prompt_ids` has {len(ids)} rows. Give one, or one for each of {prompts} prompts."
            )
        rows = [row[kept].tolist() for row, kept in zip(ids, mask, strict=True)]
        negatives = [rows[index * len(rows) // len(requests)] for index in range(len(requests))]
    for request, negative in zip(requests, negatives, strict=True):
        request.params = dataclasses.replace(request.params, negative_prompt=tuple(negative))
        request.max_length = min(request.max_length, runner.capacity + len(request.tokens) - len(negative))
    return GuidedRunner(runner, options.guidance_scale)
