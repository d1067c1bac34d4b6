"""One generate() call, from checked options to its output."""

import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import MaxLengthCriteria

from ..engine.engine import Engine
from ..engine.request import Request
from ..runners.base import Runner
from ..stats import Stats
from .assistants import Assistant
from .lockstep import Lockstep
from .options import Options
from .outputs import make_output
from .prompts import check_token_ids, pad_left, read_prompts
from .requests import make_requests


@dataclass
class Hooks:
    """The arguments of generate() that are objects and not settings."""

    logits_processor: Iterable[Any] = ()
    stopping_criteria: Iterable[Any] = ()
    prefix_allowed_tokens_fn: Callable[[int, Tensor], list[int]] | None = None
    streamer: Any = None
    tokenizer: Any = None
    # Internal. Called after each step with the engine, all requests, and those that the step moved on.
    supervisor: Callable[[Engine, Sequence[Request], Sequence[Request]], None] | None = None


def run_call(
    runner: Runner, input_ids: Any, attention_mask: Any, options: Options, hooks: Hooks, assistant: Assistant
) -> Any:
    began = time.perf_counter()
    input_ids, mask = read_prompts(input_ids, attention_mask, options, runner)
    check_token_ids("eos_token_id", torch.tensor(options.eos_token_id), runner.vocab_size)
    left_padded = pad_left(input_ids, mask)
    if options.max_new_tokens is None and options.max_length is None:
        # As in transformers, the user's own length limit replaces the default budget.
        limits = [each.max_length for each in hooks.stopping_criteria if isinstance(each, MaxLengthCriteria)]
        options = replace(options, max_new_tokens=max(min(limits) - mask.shape[1], 1)) if limits else options
    lengths = mask.sum(1).tolist()
    requests = make_requests(left_padded, lengths, options, runner, hooks.tokenizer, hooks.prefix_allowed_tokens_fn)
    input_ids, left_padded = (
        ids.repeat_interleave(options.num_return_sequences, 0) for ids in (input_ids, left_padded)
    )
    lockstep = Lockstep(
        requests, left_padded, options.padding, hooks.logits_processor, hooks.stopping_criteria, hooks.streamer
    )
    _check_runnable(runner, requests, options, lockstep)

    speculation, stats = None, Stats()
    if not lockstep.processors or len(requests) == 1:
        speculation = assistant.speculation(runner, requests, options, stats)
    elif assistant.is_wanted(options):
        warnings.warn(
            "Decoding without the draft: `logits_processor` has to see all rows in step, and drafts move them apart.",
            stacklevel=3,
        )

    runner.load()
    engine = Engine(runner, lockstep if lockstep.processors else None, speculation, stats)
    for request in requests:
        engine.add(request)
    if hooks.streamer is not None:
        hooks.streamer.put(left_padded)
    started = time.perf_counter()
    while engine.has_work:
        stepped = engine.step()
        engine.stats.first_token_seconds = engine.stats.first_token_seconds or time.perf_counter() - began
        if options.max_time is not None and runner.agree(time.perf_counter() - started > options.max_time):
            for request in requests:
                engine.abort(request, "length")
        lockstep.advance(engine)
        if hooks.supervisor:
            hooks.supervisor(engine, requests, stepped)
    engine.stats.total_seconds = time.perf_counter() - began
    return make_output(input_ids, requests, options, engine.stats)


def _check_runnable(runner: Runner, requests: Sequence[Request], options: Options, lockstep: Lockstep) -> None:
    if lockstep.processors and len(requests) > runner.num_slots:
        raise ValueError(
            f"`logits_processor` has to see all {len(requests)} rows at once, but the model has {runner.num_slots} "
            "slots. Lower `num_return_sequences`, or compile with a larger `batch_size`."
        )
    if runner.returns_logits:
        return
    beyond = {
        "logits_processor": lockstep.processors,
        "output_scores": options.output_scores,
        "output_logits": options.output_logits,
        "seed": options.seed is not None and options.is_sampled,
    }
    names = [name for name, is_used in beyond.items() if is_used]
    names += dict.fromkeys(name for request in requests for name in runner.beyond_device(request.params))
    if names:
        raise ValueError(
            f"This model samples on the device from (top_k, top_p, temperature) and returns only tokens, so it cannot "
            f"apply: {', '.join(names)}. Leave that out, or compile the model with `on_device_sampling=False`."
        )
