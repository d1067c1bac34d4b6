"""From `assistant_model=` and the draft options of a call to the engine's speculation."""

import weakref
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel

from ..backends.eager import EagerBackend
from ..config import NxDNeuronConfig
from ..drafters.base import Drafter
from ..drafters.fused import FusedDrafter
from ..drafters.lookup import LookupDrafter
from ..drafters.model import ModelDrafter
from ..drafters.schedule import ConfidenceGate, DraftLength, Pacer
from ..engine.request import Request
from ..engine.speculation import Speculation
from ..runners.base import Runner
from ..runners.graph import GraphRunner
from .options import DEFAULT_CONFIDENCE, Options
from .sources import MemorySource, check_same_tokens, tokenizer_of

# The `heuristic` schedule's memory, by target, draft and the length that was asked for.
_LAST_LENGTHS: dict[tuple[int, ...], DraftLength] = {}


class Assistant:
    """The draft model of one call: `model`, or else the one that is fused into the target."""

    def __init__(self, target: Any, model: Any) -> None:
        self.target, self.model = target, model
        if model is not None and not isinstance(model, PreTrainedModel) and not hasattr(model, "_make_runner"):
            raise TypeError(
                "`assistant_model` must be one of our models, a subclass of NxDGenerationMixin or a transformers "
                f"model; got {type(model).__name__}. Load a name with `from_pretrained`, and wrap "
                "optimum-neuron's model with `from_optimum`."
            )
        if model is not None and target._has_fused_draft:
            raise ValueError("`assistant_model` cannot be used: the model has its own, compiled in with `draft_model`.")
        if getattr(target, "tokenizer", None) is not None:
            check_same_tokens(target.tokenizer, tokenizer_of(model))

    @property
    def exists(self) -> bool:
        return self.model is not None or self.target._has_fused_draft

    @property
    def stateful_models(self) -> list[Any]:
        """Those whose cache the call writes to."""
        return [self.target] + [self.model] * hasattr(self.model, "_make_runner")

    def is_wanted(self, options: Options) -> bool:
        return bool(self.exists or options.prompt_lookup_num_tokens) and options.num_assistant_tokens != 0

    def speculation(self, runner: Runner, requests: Sequence[Request], options: Options) -> Speculation | None:
        lookup = options.prompt_lookup_num_tokens
        if not self.is_wanted(options):
            return None
        name = "prompt_lookup_num_tokens" if lookup else "assistant_model"
        if not runner.speculation_length:
            raise ValueError(f"`{name}` needs a verify graph: compile the target with `speculation_length`, such as 5.")
        if options.is_sampled and not runner.returns_logits:
            raise ValueError(f"`{name}` with `do_sample` needs the target's logits, and it returns only tokens.")
        drafter = self._drafter(runner, requests, options)
        if options.fsd_threshold and not (drafter.has_logits and runner.returns_logits):
            raise ValueError("`fsd_threshold` needs both models' logits, and one of them returns only tokens.")

        if options.assistant_confidence_threshold not in (0, DEFAULT_CONFIDENCE) and not (drafter.has_logits or lookup):
            raise ValueError("`assistant_confidence_threshold` needs the draft's logits, and it returns only tokens.")

        # Seeded tokens depend on where rounds end, so nothing may adapt.
        adapts = not (options.is_sampled and options.seed is not None)
        schedule = options.num_assistant_tokens_schedule if adapts else "constant"
        limit = runner.speculation_length - 1
        length = DraftLength(lookup or options.num_assistant_tokens or limit, limit, schedule.startswith("heuristic"))
        if schedule == "heuristic":
            self._carry_over(length)
        gate = ConfidenceGate(options.assistant_confidence_threshold if drafter.has_logits else 0, adapts)
        return Speculation(drafter, length, gate, Pacer() if schedule == "auto" else None)

    def _carry_over(self, length: DraftLength) -> None:
        """Start where the last such call ended. transformers writes that into the draft's config."""
        models = (self.target, self.target if self.model is None else self.model)
        key = (*map(id, models), length.initial)
        if key in _LAST_LENGTHS:
            length.initial = length.latest = _LAST_LENGTHS[key].latest
        else:
            for model in models:
                weakref.finalize(model, _LAST_LENGTHS.pop, key, None)
        _LAST_LENGTHS[key] = length

    def _drafter(self, runner: Runner, requests: Sequence[Request], options: Options) -> Drafter:
        if options.prompt_lookup_num_tokens:
            return LookupDrafter(options.max_matching_ngram_size, runner.capacity)
        if self.model is None:
            assert isinstance(runner, GraphRunner) and runner.backend.blueprint.draft is not None
            return FusedDrafter(runner, runner.backend.blueprint.draft.config.max_position_embeddings)
        slots = min(len(requests), runner.num_slots)
        if hasattr(self.model, "_make_runner"):
            own = self.model._make_runner(options, {})
        else:
            own = _run_eagerly(self.model, slots, max(request.max_length for request in requests))
        if own.num_slots < slots:
            raise ValueError(f"`assistant_model` has {own.num_slots} slot(s) for {slots} rows. Raise its `batch_size`.")
        if self.model is self.target and not own.continues:
            raise ValueError("`assistant_model` is the target itself, and would reset its cache. Make a second one.")
        own.load()
        return ModelDrafter(own, runner)


def _run_eagerly(model: PreTrainedModel, slots: int, length: int) -> Runner:
    """A transformers model on our eager graphs: nothing compiles, and its weights are shared, not copied."""
    source = MemorySource(model)
    length = max(2, min(length, getattr(model.config, "max_position_embeddings", length)))
    config = NxDNeuronConfig(batch_size=slots, sequence_length=length, torch_dtype=model.dtype, on_device_sampling=True)
    return GraphRunner(source.compile(config, EagerBackend, will_load=True))
