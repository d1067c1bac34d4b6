"""From the options and an assistant to the engine's speculation."""

import weakref
from typing import Any

from ..drafters.base import BuiltinDrafter, Drafter
from ..drafters.candidates import CandidateDrafter, clone_factory, is_generator
from ..drafters.fused import FusedDrafter, InGraphDrafter
from ..drafters.lookup import LookupDrafter
from ..drafters.payoff import Payoff
from ..drafters.schedule import ConfidenceGate, DraftLength, Pacer
from ..drafters.speculator import Speculator
from ..drafters.user import CheckedDrafter
from ..engine.engine import Engine
from ..engine.speculation import Speculation
from ..modeling.support import max_positions
from ..requests.options import DEFAULT_CONFIDENCE, Options
from ..runners.base import Runner
from ..stats import Stats
from .assistant import Assistant
from .draft_models import Workload, model_drafter, translating_drafter
from .engines import graph_runner_of, is_compiled

# The `heuristic` schedule's memory, by target, draft and the length that was asked for.
_LAST_LENGTHS: dict[tuple[int, ...], DraftLength] = {}


def make_speculation(
    assistant: Assistant, engine: Engine, options: Options, workload: Workload, stats: Stats
) -> Speculation:
    if not assistant.drafts.are_used(options):
        return Speculation()
    _check_target(assistant, engine.runner, options)
    drafter = _make_drafter(assistant, engine, options, workload, stats)
    _check_gate(assistant, drafter, options)

    adapts = not options.must_repeat
    schedule = options.num_assistant_tokens_schedule if adapts else "constant"
    limit = engine.runner.capabilities.speculation_length - 1
    wanted = options.prompt_lookup_num_tokens or options.num_assistant_tokens or limit
    length = DraftLength(wanted, limit, adapts=schedule.startswith("heuristic"))
    if schedule == "heuristic":
        _carry_over(length, assistant)
    gate = ConfidenceGate(options.assistant_confidence_threshold if drafter.has_confidence else 0, adapts)
    pacer = Pacer() if schedule == "auto" else None
    costs = engine.runner.costs
    payoff = None
    if schedule == "adaptive" and costs is not None and not costs.target.is_toy:
        payoff = Payoff(costs, drafter, length.initial)

    speculator = Speculator(drafter, length, gate, pacer, payoff, engine.runner, stats)
    check_fuzzy(speculator, options)
    return speculator


def check_fuzzy(speculation: Speculation, options: Options) -> None:
    if not options.fsd_threshold or not isinstance(speculation, Speculator):
        return
    if not (speculation.drafter.has_logits and speculation.target.capabilities.returns_logits):
        raise ValueError(
            "`fsd_threshold` needs both models' logits over the target's vocabulary, and one of them "
            "returns only tokens."
        )


def _check_target(assistant: Assistant, runner: Runner, options: Options) -> None:
    capabilities = runner.capabilities
    if options.assistant_early_exit:
        _check_early_exit(assistant.target, options.assistant_early_exit)
    if assistant.drafter is not None:
        name = "drafter"
    else:
        name = "prompt_lookup_num_tokens" if options.prompt_lookup_num_tokens else "assistant_model"
    if not capabilities.speculation_length:
        raise ValueError(f"`{name}` needs a verify graph: compile the target with `speculation_length`, such as 5.")
    if options.is_sampled and not capabilities.returns_logits:
        raise ValueError(f"`{name}` with `do_sample` needs the target's logits, and it returns only tokens.")
    if options.assistant_prune_lm_head and not assistant.tokenizers:
        raise ValueError("`assistant_prune_lm_head` has nothing to prune: the two tokenizers are the same.")
    if assistant.model is assistant.target and not capabilities.can_extend:
        raise ValueError("`assistant_model` is the target itself, and would reset its cache. Make a second one.")


def _check_early_exit(target: Any, layer: int) -> None:
    compiled_for = getattr(target.neuron_config, "assistant_early_exit", None)
    if layer == compiled_for and is_compiled(target):
        return
    layers = getattr(getattr(target, "config", None), "num_hidden_layers", None)
    choices = f", from 1 to {layers - 1}" if layers else ""
    raise ValueError(
        f"`assistant_early_exit={layer}` needs a graph that exits there, and this model was compiled for "
        f"{compiled_for or 'no exit'}. Compile a NeuronModelForCausalLM with `assistant_early_exit` in its config"
        f"{choices}."
    )


def _check_gate(assistant: Assistant, drafter: BuiltinDrafter, options: Options) -> None:
    if options.assistant_confidence_threshold in (0, DEFAULT_CONFIDENCE):
        return
    if assistant.drafter is not None:
        raise ValueError("`assistant_confidence_threshold` does not apply to a `drafter`, which ends its own drafts.")
    if not (drafter.has_confidence or options.prompt_lookup_num_tokens):
        raise ValueError("`assistant_confidence_threshold` needs the draft's logits, and it returns only tokens.")


def _make_drafter(
    assistant: Assistant, engine: Engine, options: Options, workload: Workload, stats: Stats
) -> BuiltinDrafter:
    if options.prompt_lookup_num_tokens:
        return LookupDrafter(options.max_matching_ngram_size)
    if assistant.drafter is not None:
        return CheckedDrafter(_users_drafter(assistant.drafter, engine.runner, workload), engine.runner)
    if assistant.tokenizers:
        return translating_drafter(assistant.model, assistant.tokenizers, engine, options, workload, stats)
    if assistant.model is not None:
        return model_drafter(assistant.model, engine, options, workload, stats)

    runner = graph_runner_of(assistant.target)
    blueprint = runner.backend.blueprint
    if blueprint.draft is None or not blueprint.has_draft_model:
        return InGraphDrafter(runner.costs)
    return FusedDrafter(runner, engine.draft_slots, max_positions(blueprint.draft.config), stats)


def _users_drafter(given: Any, target: Runner, workload: Workload) -> Drafter:
    if isinstance(given, Drafter):
        return given
    if not is_generator(given):
        return CandidateDrafter(given, target)
    return CandidateDrafter(clone_factory(given) if workload.num_requests > 1 else lambda: given, target)


def _carry_over(length: DraftLength, assistant: Assistant) -> None:
    """Start where the last such call ended. transformers writes that into the draft's config."""
    models = (assistant.target, assistant.target if assistant.model is None else assistant.model)
    key = (*map(id, models), length.initial)
    if key in _LAST_LENGTHS:
        length.initial = length.latest = _LAST_LENGTHS[key].latest
    else:
        for model in models:
            weakref.finalize(model, _LAST_LENGTHS.pop, key, None)
    _LAST_LENGTHS[key] = length
