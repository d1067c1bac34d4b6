"""Runs rows on our own graphs: picks the bucket, fills the inputs and reads the result."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..backends.base import Backend
from ..graphs.inputs import UNREAD, GraphInputs
from ..graphs.shapes import GraphShape, GraphTable
from ..sampling.choose import Result
from ..sampling.constraints import pack_constraints
from ..sampling.params import MIN_CONFIDENCE, SETTINGS_WIDTH, SamplingParams
from ..stats import Stats
from .base import Draft, Outcome, Reader, Row, Runner, Scored


class GraphRunner(Runner):
    def __init__(self, backend: Backend) -> None:
        self.backend, self.config = backend, backend.config
        self.num_slots, self.capacity = self.config.batch_size, self.config.sequence_length
        self.max_prompt_length = self.config.max_context_length or self.capacity
        self.vocab_size = backend.blueprint.checkpoint.config.vocab_size
        self.speculation_length = self.config.speculation_length
        self.embedding_size = backend.blueprint.checkpoint.config.hidden_size if self.config.inputs_embeds else None
        self.copies, self.runs_ahead = self.num_slots > 1, self.config.async_mode
        self.graphs_used: set[GraphShape] = set()
        self._table = GraphTable(backend.shapes)
        self._is_loaded = self._is_spoilt = self._holds_nan = False
        self._unread: dict[int, tuple[Sequence[Any], list[int]]] = {}  # launched calls' outputs and slots

    def load(self) -> None:
        if not self._is_loaded:
            self.backend.check_host()
            # What is made in inference mode could not be traced, nor written to outside it.
            with torch.inference_mode(False):
                self.backend.load()
            self._is_loaded = True
        while self._unread:
            with contextlib.suppress(RuntimeError):  # nobody needed that step
                self._look_for_nan(*self._unread.popitem()[1], Stats())
        if self._is_spoilt or self._holds_nan:
            with torch.inference_mode(False):
                self.backend.clear_state()
            self._is_spoilt = self._holds_nan = False

    def samples(self, params: SamplingParams) -> bool:
        return self.config.on_device_sampling and params.fits_graph(self.config.max_topk, self.config.token_masks)

    def agree(self, value: Any) -> Any:
        return self.backend.agree(value)

    def prefill(self, rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        return [self._read(self.prefill_chunks("prefill", row, stats), [row], [0], stats)[0] for row in rows]

    def extend(self, row: Row, stats: Stats) -> None:
        self.prefill_chunks("prefill", row, stats)

    def copy(self, source: int, slot: int, length: int, stats: Stats) -> None:
        shape = self._table.find("copy", 1, 1, length)
        inputs = self.backend.blueprint.idle_inputs(shape)
        inputs.spans[0] = slot, source, length
        self._call(shape, inputs, stats)

    def score(self, row: Row, top: int, stats: Stats) -> list[Scored]:
        scored: list[Scored] = []
        while (start := row.start + len(scored)) < len(row.tokens) - 1:
            if not self.config.prompt_scoring:
                (outcome,) = self.decode([Row(row.slot, row.tokens[: start + 1], start, row.params, True)], stats)
                assert outcome.logits is not None
                scored.append(Scored.of(row.tokens[start + 1], outcome.logits[0], top))
                continue
            shape = self._table.find("score", 1, 1, 1)
            inputs, tokens = self.backend.blueprint.idle_inputs(shape), row.tokens[start : start + shape.width]
            inputs.tokens[0, : len(tokens)], inputs.spans[0] = tokens, (row.slot, start, len(tokens) - 1)
            outputs = self._call(shape, inputs, stats)
            stats.prefill_positions += shape.width
            logprobs = self._fetch(outputs[1], stats)[0, : len(tokens) - 1, 0]
            if logprobs.isnan().any():
                self._report_nan("model")
            if top:
                logits = self._fetch(outputs[0], stats, is_sharded=True)[0]
                scored += [Scored.of(token, each, top) for token, each in zip(tokens[1:], logits, strict=False)]
            else:
                scored += [Scored(logprob, []) for logprob in logprobs.tolist()]
        return scored

    def prefill_chunks(self, kind: str, row: Row, stats: Stats) -> Sequence[Any]:
        """Gives the last chunk's outputs."""
        start, kind = row.start, kind if row.embeds is None else "embeds_prefill"
        while True:
            shape, count = self._table.next_chunk(kind, start, len(row.tokens))
            inputs = self.backend.blueprint.idle_inputs(shape)
            inputs.spans[0], ids = (row.slot, start, count), row.tokens[start : start + count]
            if row.embeds is None:
                inputs.tokens[0, :count] = ids
            else:
                inputs.tokens[0, :count, :-1] = row.embeds[start : start + count].numpy()
                inputs.tokens[0, :count, -1] = -1 if row.params.unknown_tokens else ids
            start += count
            if start == len(row.tokens) and not row.wants_logits:
                _set_sampling(inputs, [0], [row], shape)
            outputs = self._call(shape, inputs, stats)
            stats.prefill_positions += shape.width
            if start == len(row.tokens):
                return outputs

    def decode(self, rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        return self.launch(rows, stats)(rows)

    def launch(self, rows: Sequence[Row], stats: Stats) -> Reader:
        counts = [1 + len(row.draft.tokens) for row in rows]
        kind = "verify" if max(counts) > 1 else "decode"
        if any(row.drafts_in_graph for row in rows):
            kind, counts = "fused", [1 + row.max_drafts for row in rows]
        slots = [row.slot for row in rows]
        context = max(row.start + count for row, count in zip(rows, counts, strict=True))
        shape = self._table.find(kind, max(slots) + 1, max(counts), context)

        inputs = self.backend.blueprint.idle_inputs(shape)
        width, index, chosen = inputs.tokens.shape[1], _as_index(slots), []
        for row in rows:
            row.wants_logits |= bool(row.draft.probs)  # the draft's distributions are on the host
            if kind == "fused" or not row.wants_logits:
                chosen.append(row)
        # One assignment for all rows: numpy's cost is in the call.
        if kind == "decode":
            inputs.tokens[index, 0] = [UNREAD if row.is_ahead else row.tokens[-1] for row in rows]
        else:
            fed = (row.tokens[-2:] if kind == "fused" else row.tokens[-1:] + row.draft.tokens for row in rows)
            inputs.tokens[index] = [tokens + [0] * (width - len(tokens)) for tokens in fed]
        inputs.spans[index] = [(row.slot, row.start, count) for row, count in zip(rows, counts, strict=True)]
        _set_sampling(inputs, [row.slot for row in chosen], chosen, shape)
        outputs = self._call(shape, inputs, stats)
        if shape.is_chained(self.config):
            self._unread[id(outputs)] = outputs, slots

        def read(wanted: Sequence[Row]) -> list[Outcome]:
            self._unread.pop(id(outputs), None)
            if len(wanted) < len(rows):
                self._look_for_nan(outputs, slots, stats)
            return self._read(outputs, wanted, [row.slot for row in wanted], stats, is_fused=kind == "fused")

        return read

    def _look_for_nan(self, outputs: Sequence[Any], slots: list[int], stats: Stats) -> None:
        """A wasted step's NaN is no error, but no mask would hide it from the slot's next user."""
        if self._fetch(outputs[1], stats)[slots, :, Result.OVERFLOW].any():
            self._holds_nan |= bool(self._fetch(outputs[0], stats, is_sharded=True)[slots, :, 0].isnan().any())

    def _call(self, shape: GraphShape, inputs: GraphInputs, stats: Stats) -> Sequence[Any]:
        tensors = inputs.tensors(self.backend.blueprint.has_sampler)
        began = time.perf_counter()
        self._is_spoilt = True  # unless the call returns
        outputs = self.backend.run(shape, tensors)
        self._is_spoilt = False
        stats.graph_seconds += time.perf_counter() - began
        stats.graph_calls += 1
        self.graphs_used.add(shape)
        stats.bytes_to_device += sum(tensor.nbytes for tensor in tensors)
        return outputs

    def _fetch(self, output: Any, stats: Stats, is_sharded: bool = False) -> Tensor:
        began = time.perf_counter()
        try:
            tensor = self.backend.fetch(output, is_sharded)
        except RuntimeError:  # a device reports a failed call when it is waited for
            self._is_spoilt = True
            raise
        stats.graph_seconds += time.perf_counter() - began  # a device may only now finish the call
        stats.bytes_to_host += tensor.nbytes
        return tensor[..., : self.vocab_size] if is_sharded else tensor

    def _read(
        self, outputs: Sequence[Any], rows: Sequence[Row], indices: Sequence[int], stats: Stats, is_fused: bool = False
    ) -> list[Outcome]:
        """Fetch the small result, and the logits only if some row is left without a token."""
        if not is_fused and all(row.wants_logits for row in rows):
            outcomes = [Outcome() for _ in rows]
        else:
            result = self._fetch(outputs[1], stats).tolist()
            outcomes = [_parse(result[index], row, is_fused) for row, index in zip(rows, indices, strict=True)]
        if is_fused and any(confidence < 0 for row in rows for confidence in row.draft.confidences):
            self._report_nan("draft")
        if all(outcome.tokens for outcome in outcomes):
            return outcomes

        logits = self._fetch(outputs[0], stats, is_sharded=True)
        if logits[indices, :, 0].isnan().any():
            self._report_nan("model")
        for outcome, index in zip(outcomes, indices, strict=True):
            outcome.logits = logits[index]
        if is_fused and any(row.params.is_sampled or row.params.fsd_threshold for row in rows):
            probs, draft_logits = self._fetch(outputs[2], stats, is_sharded=True).chunk(2, 1)
            for row, index in zip(rows, indices, strict=True):
                row.draft.probs, row.draft.logits = list(probs[index]), list(draft_logits[index])
        return outcomes

    def _report_nan(self, name: str) -> NoReturn:
        self._is_spoilt = True
        raise RuntimeError(
            f"The {name}'s logits are NaN. Check its weights; if `torch_dtype` is float16, try bfloat16."
        )


def _as_index(rows: list[int]) -> slice | list[int]:
    """numpy takes a slice much faster than a list."""
    return slice(len(rows)) if rows == list(range(len(rows))) else rows


def _set_sampling(inputs: GraphInputs, indices: list[int], rows: Sequence[Row], shape: GraphShape) -> None:
    drafts, sampled, uniforms = shape.drafts, [], []
    purposes = [f"draft {step}" for step in range(drafts if shape.kind == "fused" else 0)]
    settings = np.frombuffer(b"".join([row.params.packed_bytes for row in rows]), np.float32)
    inputs.settings[_as_index(indices)] = settings.reshape(-1, SETTINGS_WIDTH)
    for index, row in zip(indices, rows, strict=True):
        params, position = row.params, len(row.tokens) + row.is_ahead
        if row.min_confidence:
            inputs.settings[index, MIN_CONFIDENCE] = row.min_confidence
        if (params.logit_bias or params.is_masked) and not row.wants_logits:
            pack_constraints(inputs.constraints[index], params.logit_bias, row.mask)
        if params.is_sampled:
            sampled.append(index)
            uniforms += params.uniforms(position, drafts)
            for purpose in purposes:
                uniforms.append(params.uniform(position, purpose))
    if sampled:
        inputs.uniforms[_as_index(sampled)] = np.array(uniforms).reshape(len(sampled), -1)


def _parse(steps: list[list[float]], row: Row, is_fused: bool) -> Outcome:
    """One row of a graph's result."""
    if is_fused:
        drafted = [step for step in steps if step[Result.DRAFT] >= 0]
        row.draft = Draft([int(step[Result.DRAFT]) for step in drafted], [step[Result.CONFIDENCE] for step in drafted])
    outcome = Outcome([], [], [], [])
    for token, sampled_logprob, overflow, logprob, confidence, *_ in steps:  # in the order of Result
        if overflow or row.wants_logits:
            return Outcome()
        if token >= 0:
            outcome.tokens.append(int(token))
            outcome.logprobs.append(logprob)
            outcome.sampled_logprobs.append(sampled_logprob)
            outcome.confidences.append(confidence)
    return outcome
