"""Beam search: transformers' own loop, one prompt at a time, over a model that keeps each beam in a slot."""

import dataclasses
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.generation import GenerateBeamDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutput

from ..engine.request import Request
from ..runners.base import Row, Runner
from ..sampling.params import SamplingParams
from ..stats import Stats
from .options import SAMPLING_ONLY, Options

# Ours alone, so transformers' loop knows nothing of them.
_WITHOUT_BEAMS = (
    "presence_penalty",
    "frequency_penalty",
    "output_logprobs",
    "enable_conf",
    "output_confidences",
    "guidance_scale",
)


@dataclass
class BeamOutput(GenerateBeamDecoderOnlyOutput):
    finish_reasons: list[str] | None = None
    stats: Stats | None = None


class SlotModel(PreTrainedModel, GenerationMixin):
    """It is shown each beam whole, finds the slot with the beam's parent, and feeds only the last token."""

    config_class = PretrainedConfig
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, runner: Runner, stats: Stats) -> None:
        super().__init__(PretrainedConfig(vocab_size=runner.vocab_size))
        self.runner, self.stats = runner, stats
        self._slots: dict[tuple[int, ...], int] = {}

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Any = None, **unused: Any
    ) -> dict[str, Any]:
        return {"input_ids": input_ids}

    def forward(self, input_ids: Tensor, **unused: Any) -> CausalLMOutput:
        began, is_decode = time.perf_counter(), bool(self._slots)
        beams = [tuple(row) for row in input_ids.tolist()]
        distinct, call = list(dict.fromkeys(beams)), self.runner.decode if self._slots else self.runner.prefill
        start = len(beams[0]) - 1 if self._slots else 0
        self._slots = self._place(distinct) if self._slots else {beams[0]: 0}
        rows = [Row(self._slots[beam], list(beam), start, SamplingParams(), wants_logits=True) for beam in distinct]
        logits = {beam: outcome.logits for beam, outcome in zip(distinct, call(rows, self.stats), strict=True)}
        self.stats.host_sampled_steps += 1
        seconds = time.perf_counter() - began
        self.stats.decode_seconds += seconds * is_decode
        self.stats.prefill_seconds += seconds * (not is_decode)
        return CausalLMOutput(logits=torch.stack([x for beam in beams if (x := logits[beam]) is not None]))

    def _place(self, beams: list[tuple[int, ...]]) -> dict[tuple[int, ...], int]:
        """A parent's first child stays in its slot. The others copy it to slots whose beams have no child."""
        parents = [self._slots[beam[:-1]] for beam in beams]
        free, slots = [slot for slot in range(self.runner.num_slots) if slot not in parents], {}
        for index, (beam, parent) in enumerate(zip(beams, parents, strict=True)):
            slots[beam] = free.pop(0) if parent in parents[:index] else parent
            if slots[beam] != parent:
                self.runner.copy(parent, slots[beam], len(beam) - 1, self.stats)
        return slots


def check_beams(runner: Runner, options: Options, streamer: Any, has_draft: bool) -> None:
    if options.num_beams > runner.num_slots or not runner.copies:
        raise ValueError(
            f"`num_beams` is {options.num_beams}, and each beam needs a slot that can be copied. Compile a "
            "NeuronModelForCausalLM with at least that `batch_size`."
        )
    names = [f"`{name}`" for name in _WITHOUT_BEAMS if getattr(options, name) != getattr(Options, name)]
    names += ["`streamer`"] * (streamer is not None) + ["a draft (`num_assistant_tokens=0` turns it off)"] * has_draft
    if names:
        raise ValueError(f"`num_beams` cannot be used with {' or '.join(names)}.")


def search(runner: Runner, request: Request, options: Options, stats: Stats, **hooks: Any) -> Any:
    """One prompt's output, as transformers gives it."""
    known = vars(GenerationConfig()).keys() - {"max_length", "bos_token_id", "eos_token_id", "pad_token_id"}
    known -= {name for name in known if "assistant" in name} | (set() if options.is_sampled else set(SAMPLING_ONLY))
    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(options) if field.name in known}
    values = {name: value for name, value in values.items() if value != getattr(Options, name) or name == "top_k"}
    # transformers' processors insist on floats, and on a top-k that is not negative.
    values |= {name: float(x) for name, x in values.items() if isinstance(getattr(Options, name), float)}
    values |= {"top_k": max(options.top_k, 0)} if "top_k" in values else {}
    values |= {"max_new_tokens": request.max_length - len(request.tokens), "do_sample": options.is_sampled}
    values |= {"eos_token_id": list(options.eos_token_id) or None, "pad_token_id": 0, "use_cache": False}
    ids = torch.tensor([request.tokens])
    with torch.random.fork_rng([], enabled=options.is_sampled):
        if options.is_sampled:
            torch.default_generator.manual_seed(request.params.seed % 2**63)
        values |= {"return_dict_in_generate": True, "output_scores": True}
        return SlotModel(runner, stats).generate(ids, attention_mask=torch.ones_like(ids), **values, **hooks)


def join(input_ids: Tensor, requests: Sequence[Request], outputs: Sequence[Any], options: Options, stats: Stats) -> Any:
    """input_ids: (prompts, width), as the user padded them."""
    answers, reasons, indices = [], [], []
    time_limit = math.inf if options.max_time is None else options.max_time
    for number, (request, output) in enumerate(zip(requests, outputs, strict=True)):
        start = len(request.tokens)
        for sequence, path in zip(output.sequences, output.beam_indices, strict=True):
            indices.append(path[path >= 0] + number * options.num_beams)
            answers.append(sequence[start : start + len(indices[-1])])
            is_full = start + len(answers[-1]) >= request.max_length or stats.total_seconds > time_limit
            reasons.append("eos" if int(answers[-1][-1]) in options.eos_token_id else "length" if is_full else "stop")

    def table(rows: list[Tensor], filler: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)

    def steps(name: str) -> tuple[Tensor, ...]:
        stacks, longest = (
            [torch.stack(getattr(each, name)) for each in outputs],
            max(len(each.scores) for each in outputs),
        )
        return tuple(torch.cat([F.pad(stack, (0, 0, 0, 0, 0, longest - len(stack))) for stack in stacks], 1))

    sequences = torch.cat(
        [input_ids.repeat_interleave(options.num_return_sequences, 0), table(answers, options.padding)], 1
    )
    if not options.returns_dict:
        return sequences
    stats.generated_tokens = sum(map(len, answers))
    return BeamOutput(
        sequences=sequences,
        sequences_scores=torch.cat([output.sequences_scores for output in outputs]),
        scores=steps("scores") if options.output_scores else None,
        logits=steps("logits") if options.output_logits else None,
        beam_indices=table(indices, -1),
        finish_reasons=reasons,
        stats=stats,
    )
