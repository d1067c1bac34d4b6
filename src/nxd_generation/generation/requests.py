"""Turns one generate() call into the engine's requests."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import StopStringCriteria

from ..engine.confidence import ConfidenceWatch
from ..engine.request import Request
from ..messages import check_integer
from ..runners.base import Runner
from ..sampling.params import SamplingParams
from .early_stopping import stopping_threshold
from .options import Options
from .processors import host_processors, prefix_constraint

DEFAULT_NEW_TOKENS = 20  # as in transformers
FLOAT32_MAX = torch.finfo(torch.float32).max
COLDEST = 1e-30  # float32 would round a lower temperature to 0


def make_requests(
    left_padded: Tensor,
    lengths: list[int],
    options: Options,
    runner: Runner,
    tokenizer: Any,
    prefix_allowed_tokens_fn: Callable[[int, Tensor], list[int]] | None,
) -> list[Request]:
    """`num_return_sequences` requests for each row of left_padded (batch, width), whose prompts have `lengths`."""
    stop = _stop_rule(options.stop_strings, tokenizer)
    seeds = runner.agree(_seeds(options, len(lengths)))
    limits = _length_limits(lengths, options, runner.capacity)
    threshold = stopping_threshold(options, max(limit - length for limit, length in zip(limits, lengths, strict=True)))
    requests = []
    for index, (row, length, limit, seed) in enumerate(zip(left_padded, lengths, limits, seeds, strict=True)):
        prompt = row[-length:].tolist()
        for sample in range(options.num_return_sequences):
            processors = host_processors(options, prompt, limit, runner.vocab_size)
            if prefix_allowed_tokens_fn is not None:
                constraint = prefix_constraint(prefix_allowed_tokens_fn, index, row[:-length])
                processors["prefix_allowed_tokens_fn"] = constraint
            params = SamplingParams(
                **_filters(options, runner.vocab_size),
                repetition_penalty=options.repetition_penalty,
                presence_penalty=options.presence_penalty,
                frequency_penalty=options.frequency_penalty,
                prompt_length=length,
                min_length=options.min_length if options.min_new_tokens is None else length + options.min_new_tokens,
                eos_token_ids=options.eos_token_id,
                logprobs=options.output_logprobs,
                confidence_measure=options.confidence_measure if options.tracks_confidence else None,
                block_verification=options.block_verification,
                fsd_threshold=min(options.fsd_threshold, FLOAT32_MAX),
                fsd_div_type=options.fsd_div_type,
                seed=seed,
                sample_index=sample,
                processors=processors,
            )
            requests.append(
                Request(
                    list(prompt),
                    params,
                    limit,
                    stop,
                    keep_scores=options.returns_dict and options.output_scores,
                    keep_logits=options.returns_dict and options.output_logits,
                    watch=None if threshold is None else ConfidenceWatch(options.window_size, threshold),
                    reuses_prefix=options.num_return_sequences > 1,
                    must_repeat=options.must_repeat,
                )
            )
    return requests


def _filters(options: Options, vocab_size: int | None) -> dict[str, Any]:
    if not options.is_sampled:
        return {}
    keeps_all = options.top_k <= 0 or (vocab_size is not None and options.top_k >= vocab_size)
    return {
        "is_sampled": True,
        "temperature": max(options.temperature, COLDEST),
        "top_k": 0 if keeps_all else options.top_k,
        "top_p": options.top_p,
        "min_p": options.min_p,
    }


def _seeds(options: Options, batch: int) -> list[int]:
    if options.seed is None:
        # From torch's generator, so that torch.manual_seed and transformers.set_seed make a call repeat.
        return torch.randint(2**62, (batch,)).tolist() if options.is_sampled else [0] * batch
    seeds = list(options.seed) if isinstance(options.seed, list | tuple) else [options.seed] * batch
    if len(seeds) != batch:
        raise ValueError(f"`seed` has {len(seeds)} values; give one, or one for each of the {batch} prompts.")
    for seed in seeds:
        check_integer("seed", seed)
    return seeds


def _length_limits(lengths: list[int], options: Options, capacity: int) -> list[int]:
    """Each row's greatest length. Pads never count, so a row ends where it would end alone."""
    if options.max_new_tokens is not None:
        limits = [length + options.max_new_tokens for length in lengths]
    elif options.max_length is not None:
        if max(lengths) >= options.max_length:
            raise ValueError(
                f"A prompt has {max(lengths)} tokens, but `max_length` is {options.max_length}. "
                "Raise it, or set `max_new_tokens`."
            )
        limits = [options.max_length] * len(lengths)
    else:
        budget = max(DEFAULT_NEW_TOKENS, options.min_new_tokens or 0)
        limits = [min(max(length + budget, options.min_length), capacity) for length in lengths]
    if max(limits) > capacity:
        warnings.warn(
            f"The prompt and its budget come to {max(limits)} tokens, but the model's `sequence_length` is {capacity}. "
            "Generation stops there, with the reason `length`.",
            stacklevel=4,
        )
    return [min(limit, capacity) for limit in limits]


def _stop_rule(stop_strings: Any, tokenizer: Any) -> Callable[[list[int]], bool] | None:
    if stop_strings is None or stop_strings in ([], ()):
        return None
    strings = list(stop_strings) if isinstance(stop_strings, list | tuple) else [stop_strings]
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"`stop_strings` must be a string or a list of strings, none empty; got {stop_strings!r}.")
    if tokenizer is None:
        raise ValueError("`stop_strings` needs a tokenizer: pass `tokenizer=` to generate().")
    criteria = StopStringCriteria(tokenizer, strings)
    return lambda tokens: bool(criteria(torch.tensor([tokens[-criteria.maximum_token_len :]]), None))
