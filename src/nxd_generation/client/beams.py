"""Beam search: transformers' own loop, one prompt at a time, over a model that keeps each beam in a slot."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PretrainedConfig,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.modeling_outputs import CausalLMOutput

from ..engine.engine import Engine
from ..engine.request import Request
from ..requests.kinds import TokenIds
from ..requests.options import SAMPLING_ONLY, SPECS, Options, Scope
from ..runners.base import Row
from ..sampling.params import GREEDY

Beam = tuple[int, ...]
# transformers' loop sees a decoder alone, so it could not make these for a model with an encoder.
_NEED_ENCODER = ("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "timestamps")


class _DrawFrom(TorchFunctionMode):
    """Gives `torch.multinomial` a generator in this thread. transformers would use the one that all threads share."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.multinomial:
            kwargs["generator"] = self.generator
        return func(*args, **kwargs)


class SlotModel(PreTrainedModel, GenerationMixin):
    """It is shown each beam whole, finds the slot with the beam's parent, and feeds only the last token."""

    config_class = PretrainedConfig
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, engine: Engine, request: Request) -> None:
        super().__init__(PretrainedConfig(vocab_size=engine.runner.capabilities.vocab_size))
        self.engine = engine
        self._generator = torch.Generator().manual_seed(request.params.seed % 2**63)
        self._request = request
        self._slots: dict[Beam, int] = {}

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Any = None, **unused: Any
    ) -> dict[str, Any]:
        return {"input_ids": input_ids}

    def _get_top_k_continuations(self, *args: Any, **kwargs: Any) -> Any:
        with _DrawFrom(self._generator):
            return super()._get_top_k_continuations(*args, **kwargs)

    def forward(self, input_ids: Tensor, **unused: Any) -> CausalLMOutput:
        """input_ids: (beams, length). Gives the logits (beams, 1, vocabulary)."""
        began = time.perf_counter()
        runner = self.engine.runner
        stats = self.engine.stats
        beams = [tuple(row) for row in input_ids.tolist()]
        if self._slots:
            self._slots = self._place(list(dict.fromkeys(beams)))
            outcomes = runner.decode(self._rows(start=len(beams[0]) - 1), stats)
            stats.decode_seconds += time.perf_counter() - began
        else:
            self._slots = {beams[0]: 0}
            outcomes = runner.prefill(self._rows(start=0), stats)
            stats.prefill_seconds += time.perf_counter() - began
        stats.host_sampled_steps += 1
        logits: dict[Beam, Any] = {beam: each.logits for beam, each in zip(self._slots, outcomes, strict=True)}
        return CausalLMOutput(logits=torch.stack([logits[beam] for beam in beams]))

    def _rows(self, start: int) -> list[Row]:
        given: dict[str, Any] = {"encoder_input": self._request.encoder_input, "images": self._request.images}
        return [Row(slot, list(beam), start, GREEDY, wants_logits=True, **given) for beam, slot in self._slots.items()]

    def _place(self, beams: list[Beam]) -> dict[Beam, int]:
        """A parent's first child stays in its slot. The others copy it to slots whose beams have no child."""
        parents = [self._slots[beam[:-1]] for beam in beams]
        free = [slot for slot in range(self.engine.runner.capabilities.num_slots) if slot not in parents]
        slots: dict[Beam, int] = {}
        for beam, parent in zip(beams, parents, strict=True):
            if parent in slots.values():
                slots[beam] = free.pop(0)
                self.engine.runner.copy(parent, slots[beam], len(beam) - 1, self.engine.stats)
            else:
                slots[beam] = parent
        return slots


class Deadline:
    """A stopping criterion that several searches share, so that `max_time` holds for all of them together."""

    def __init__(self, engine: Engine, seconds: float | None) -> None:
        self._runner = engine.runner
        self._end = None if seconds is None else time.perf_counter() + seconds
        self.has_passed = False

    def __call__(self, input_ids: Tensor, scores: Any, **unused: Any) -> Tensor:
        if self._end is not None:
            self.has_passed = self._runner.broadcast(time.perf_counter() > self._end)
        return torch.full((len(input_ids),), self.has_passed)


def search_beams(engine: Engine, answers: Sequence[Request], options: Options, deadline: Deadline, **hooks: Any) -> Any:
    """Finish `answers`, the requests of one prompt, with its best beams. Gives transformers' own output.

    Call it within a session. `hooks` are transformers' arguments, such as `logits_processor`.
    """
    first = answers[0]
    prompt_length = len(first.tokens)
    if first.max_length <= prompt_length:
        raise ValueError("`num_beams` needs a `max_new_tokens` of at least 1.")
    for slot in range(options.num_beams):
        engine.slots.forget(slot)
    engine.use_adapters(dict.fromkeys(range(options.num_beams), first.adapter) if first.adapter else {})

    input_ids = torch.tensor([first.tokens])
    hooks["stopping_criteria"] = StoppingCriteriaList([*hooks.get("stopping_criteria", ()), deadline])
    processors = first.params.processors
    own = {name: processors[name] for name in _NEED_ENCODER if name in processors and first.encoder_input}
    hooks["logits_processor"] = LogitsProcessorList([*own.values(), *hooks.get("logits_processor", ())])
    output = SlotModel(engine, first).generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=first.max_length - prompt_length,
        **{name: value for name, value in _transformers_options(options).items() if name not in own},
        **hooks,
    )

    for request, sequence, path in zip(answers, output.sequences, output.beam_indices, strict=True):
        request.tokens = sequence[: prompt_length + int((path >= 0).sum())].tolist()
        if request.tokens[-1] in options.eos_token_id:
            request.finish_reason = "eos"
        elif len(request.tokens) >= request.max_length or deadline.has_passed:
            request.finish_reason = "length"
        else:
            request.finish_reason = "stop"
    return output


def _transformers_options(options: Options) -> dict[str, Any]:
    theirs = vars(GenerationConfig()).keys() & SPECS.keys()
    theirs -= {"max_new_tokens", "max_length", "max_time", "bos_token_id", "decoder_start_token_id"}
    theirs -= {name for name in theirs if SPECS[name].scope is Scope.SESSION and name != "watermarking_config"}
    if not options.is_sampled:
        theirs -= set(SAMPLING_ONLY)
    values = {name: getattr(options, name) for name in theirs if options.is_on(name)}
    values |= {name: list(values[name]) for name in values if isinstance(SPECS[name].kind, TokenIds)}
    if options.is_sampled:
        values["top_k"] = max(options.top_k, 0)  # or theirs would be 50
    return values | {
        "do_sample": options.is_sampled,
        "pad_token_id": 0,
        "use_cache": False,
        "return_dict_in_generate": True,
        "output_scores": True,
    }
