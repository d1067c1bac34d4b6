"""From an `assistant_model` to the drafter that runs it."""

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from ..backends.eager import EagerBackend
from ..config import NxDNeuronConfig
from ..drafters.base import BuiltinDrafter
from ..drafters.model import ModelDrafter
from ..drafters.shared_vocabulary import SharedVocabularyDrafter, shared_tokens
from ..drafters.translated import TranslatingDrafter
from ..engine.engine import Engine
from ..engine.slot_pool import SlotPool
from ..loading.sources import MemorySource
from ..modeling.checkpoint import PrunedHead
from ..modeling.families import recurrent_layers
from ..modeling.support import max_positions
from ..requests.options import Options
from ..runners.forward_hooks import ForwardHooks
from ..runners.graph import GraphRunner
from ..stats import Stats
from ..text.token_bytes import token_bytes_of
from .engines import engine_of

# A draft with another tokenizer gets room for this many tokens to each of the target's.
TRANSLATION_ROOM = 4


class Workload(NamedTuple):
    """The most that a draft has to keep up with."""

    num_requests: int
    max_length: int


def model_drafter(model: Any, target: Engine, options: Options, workload: Workload, stats: Stats) -> BuiltinDrafter:
    engine = _draft_engine(model, target, options, workload)
    # A model that drafts for itself writes what the target would, so the target's own record stays true.
    slots = SlotPool(engine.runner.capabilities, engine.runner.earliest_restart) if engine is target else engine.slots
    return ModelDrafter(engine, slots, target.runner, stats)


def translating_drafter(
    model: Any, tokenizers: tuple[Any, Any], target: Engine, options: Options, workload: Workload, stats: Stats
) -> BuiltinDrafter:
    """`tokenizers` are the draft's and the target's."""
    own_tokenizer, target_tokenizer = tokenizers
    own_size = getattr(getattr(model, "config", None), "vocab_size", len(own_tokenizer))
    _check_translation(model, own_tokenizer, own_size, options)
    target_size = target.runner.capabilities.vocab_size
    own = token_bytes_of(own_tokenizer, own_size)
    theirs = token_bytes_of(target_tokenizer, target_size)
    lookbehinds = (options.assistant_lookbehind, options.target_lookbehind)
    workload = workload._replace(max_length=workload.max_length * TRANSLATION_ROOM)
    if not options.is_sampled:
        return TranslatingDrafter(_draft_engine(model, target, options, workload), own, theirs, lookbehinds, stats)

    is_pruned = options.assistant_prune_lm_head
    shared = shared_tokens(own, theirs, own_size, target_size or len(theirs.pieces))
    engine = _draft_engine(model, target, options, workload, head_tokens=shared.own if is_pruned else None)
    if not engine.runner.capabilities.returns_logits:  # it drafts greedily then, which is lossless too
        return TranslatingDrafter(engine, own, theirs, lookbehinds, stats)
    return SharedVocabularyDrafter(engine, own, theirs, lookbehinds, stats, shared=shared, is_pruned=is_pruned)


def _check_translation(model: Any, tokenizer: Any, vocab_size: int, options: Options) -> None:
    if tokenizer.vocab_size > vocab_size:
        raise ValueError(
            f"`assistant_tokenizer` has {tokenizer.vocab_size} tokens, but `assistant_model` has {vocab_size}. "
            "Pass the draft's own tokenizer."
        )
    if options.assistant_prune_lm_head and not (options.is_sampled and isinstance(model, PreTrainedModel)):
        raise ValueError(
            "`assistant_prune_lm_head` needs `do_sample=True`, and a transformers model as `assistant_model`: "
            "a compiled head cannot change."
        )
    if options.fsd_threshold and not options.is_sampled:
        raise ValueError("`fsd_threshold` needs `do_sample=True` if the draft has another tokenizer.")


def _draft_engine(
    model: Any, target: Engine, options: Options, workload: Workload, head_tokens: Tensor | None = None
) -> Engine:
    encoder_length = target.runner.capabilities.max_encoder_length
    needed = min(workload.num_requests, target.runner.capabilities.num_slots)
    round_length = target.runner.capabilities.speculation_length
    if isinstance(model, ForwardHooks):
        engine = engine_of(model, options.padding)
    else:
        engine = Engine(eager_runner(model, needed, workload.max_length, head_tokens, encoder_length, round_length))
    if engine.runner.capabilities.is_recurrent and engine.runner.capabilities.speculation_length < round_length:
        raise ValueError(
            "`assistant_model` has recurrent layers, which can take back only as many drafts as it was compiled for. "
            f"Compile it with the target's `speculation_length`, {round_length}."
        )
    num_slots = engine.runner.capabilities.num_slots
    if num_slots < needed:
        raise ValueError(f"`assistant_model` has {num_slots} slot(s) for {needed} rows. Raise its `batch_size`.")
    if engine.runner.capabilities.max_encoder_length < encoder_length:
        raise ValueError(f"`assistant_model` needs a `max_encoder_length` of at least the target's, {encoder_length}.")
    return engine


def eager_runner(
    model: PreTrainedModel,
    num_slots: int,
    length: int,
    head_tokens: Tensor | None,
    encoder_length: int = 0,
    round_length: int = 0,
) -> GraphRunner:
    """A transformers model on our eager graphs: nothing compiles, and its weights are shared, not copied.

    With head_tokens (n,), its head scores those tokens alone. Recurrent layers can take back `round_length` tokens.
    """
    source = MemorySource(model)
    round_length = round_length if recurrent_layers(source.config) else 0
    length = max(2, round_length + 1, min(length, max_positions(source.config)))
    config = NxDNeuronConfig(
        batch_size=num_slots,
        sequence_length=length,
        torch_dtype=model.dtype,
        speculation_length=round_length,
        on_device_sampling=head_tokens is None,
        max_encoder_length=encoder_length or None,
    )
    backend = source.compile(config, EagerBackend, will_load=True)
    if head_tokens is not None:
        pruned = PrunedHead(backend.blueprint.checkpoint, head_tokens)
        backend = EagerBackend(dataclasses.replace(backend.blueprint, checkpoint=pruned))
    return GraphRunner(backend)
