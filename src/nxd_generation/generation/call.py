"""One generate() call, from checked options to its output."""

import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList

from ..engine.engine import Engine
from ..engine.request import Request
from ..runners.base import Runner
from ..stats import Stats
from . import beams, embeddings
from .assistants import Assistant
from .guidance import guide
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
    runner: Runner,
    input_ids: Any,
    attention_mask: Any,
    options: Options,
    hooks: Hooks,
    assistant: Assistant,
    embeds: Any = None,
) -> Any:
    began = time.perf_counter()
    has_ids = embeds is None or input_ids is not None
    if embeds is not None:
        input_ids = embeddings.stand_in_ids(embeds, input_ids, options, runner)
        attention_mask = torch.ones(embeds.shape[:2]) if attention_mask is None else attention_mask
    input_ids, mask = read_prompts(input_ids, attention_mask, options, runner)
    check_token_ids("eos_token_id", torch.tensor(options.eos_token_id), runner.vocab_size)
    left_padded = pad_left(input_ids, mask)
    if options.max_new_tokens is None and options.max_length is None:
        # As in transformers, the user's own length limit replaces the default budget.
        limits = [each.max_length for each in hooks.stopping_criteria if isinstance(each, MaxLengthCriteria)]
        options = replace(options, max_new_tokens=max(min(limits) - mask.shape[1] * has_ids, 1)) if limits else options
    lengths = mask.sum(1).tolist()
    if options.num_beams > 1:
        beams.check_beams(runner, options, hooks.streamer, assistant.is_wanted(options))
        return _run_beams(runner, input_ids, lengths, left_padded, options, hooks)
    requests = make_requests(left_padded, lengths, options, runner, hooks.tokenizer, hooks.prefix_allowed_tokens_fn)
    if embeds is not None:
        embeddings.attach(requests, embeds, mask, has_ids)
    if not has_ids:  # as in transformers, the output then holds only the new tokens
        input_ids, left_padded = input_ids[:, :0], left_padded[:, :0]
    if options.guidance_scale != 1:
        runner = guide(runner, requests, options)
    if assistant.is_wanted(options) and (options.guidance_scale != 1 or not has_ids):
        name = "`guidance_scale`" if has_ids else "`inputs_embeds` without `input_ids`"
        raise ValueError(f"{name} cannot be used with a draft. `num_assistant_tokens=0` turns it off.")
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
    _drive(engine, requests, lockstep, options, hooks, began)
    return make_output(input_ids, requests, options, engine.stats)


def _drive(
    engine: Engine, requests: Sequence[Request], lockstep: Lockstep, options: Options, hooks: Hooks, began: float
) -> None:
    runner, started = engine.runner, time.perf_counter()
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


def _run_beams(
    runner: Runner, input_ids: Tensor, lengths: list[int], left_padded: Tensor, options: Options, hooks: Hooks
) -> Any:
    began, stats, outputs = time.perf_counter(), Stats(), []
    requests = make_requests(
        left_padded, lengths, replace(options, num_return_sequences=1), runner, hooks.tokenizer, None
    )
    if any(request.max_length <= len(request.tokens) for request in requests):
        raise ValueError("`num_beams` needs a `max_new_tokens` of at least 1.")
    runner.load()
    for index, request in enumerate(requests):
        given = {
            "logits_processor": LogitsProcessorList(hooks.logits_processor),
            "stopping_criteria": StoppingCriteriaList(hooks.stopping_criteria),
            "tokenizer": hooks.tokenizer,
        }
        if allowed := hooks.prefix_allowed_tokens_fn:
            pads = left_padded[index, : -lengths[index]]
            given["prefix_allowed_tokens_fn"] = lambda _, ids, i=index, pads=pads, f=allowed: f(
                i, torch.cat([pads, ids])
            )
        outputs.append(beams.search(runner, request, options, stats, **given))
    stats.total_seconds = time.perf_counter() - began
    return beams.join(input_ids, requests, outputs, options, stats)


def _check_runnable(runner: Runner, requests: Sequence[Request], options: Options, lockstep: Lockstep) -> None:
    if lockstep.processors and len(requests) > runner.num_slots:
        raise ValueError(
            f"`logits_processor` has to see all {len(requests)} rows at once, but the model has room for "
            f"{runner.num_slots}. Send fewer, lower `num_return_sequences`, or raise `batch_size`."
        )
    if runner.returns_logits:
        return
    beyond = {
        "logits_processor": lockstep.processors,
        "output_scores": options.output_scores,
        "output_logits": options.output_logits,
        "seed": options.must_repeat,
    }
    names = [name for name, is_used in beyond.items() if is_used]
    names += dict.fromkeys(name for request in requests for name in runner.beyond_device(request.params))
    if names:
        raise ValueError(
            f"This model samples on the device from (top_k, top_p, temperature) and returns only tokens, so it cannot "
            f"apply: {', '.join(names)}. Leave that out, or compile the model with `on_device_sampling=False`."
        )
