"""Runs rows on our own graphs: picks the bucket, fills the inputs and reads the result."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.base import Backend
from ..graphs.inputs import GraphInputs
from ..graphs.shapes import GraphShape, GraphTable
from ..sampling.choose import Result
from ..sampling.params import SamplingParams
from ..stats import Stats
from .base import Outcome, Row, Runner


class GraphRunner(Runner):
    def __init__(self, backend: Backend) -> None:
        self.backend, self.config = backend, backend.config
        self.num_slots, self.capacity = self.config.batch_size, self.config.sequence_length
        self.max_prompt_length = self.config.max_context_length or self.capacity
        self.vocab_size = backend.blueprint.checkpoint.config.vocab_size
        self._table = GraphTable(backend.shapes)
        self._is_loaded = self._is_spoilt = False

    def load(self) -> None:
        if not self._is_loaded:
            self.backend.check_host()
            # What is made in inference mode could not be traced, nor written to outside it.
            with torch.inference_mode(False):
                self.backend.load()
            self._is_loaded = True
        if self._is_spoilt:
            with torch.inference_mode(False):
                self.backend.clear_state()
            self._is_spoilt = False

    def samples(self, params: SamplingParams) -> bool:
        return self.config.on_device_sampling and params.fits_graph(self.config.max_topk)

    def agree(self, value: Any) -> Any:
        return self.backend.agree(value)

    def prefill(self, rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        return [self._read(self._prefill_chunks(row, stats), [row], [0], stats)[0] for row in rows]

    def _prefill_chunks(self, row: Row, stats: Stats) -> Sequence[Any]:
        start = row.start
        while True:
            shape, count = self._table.next_chunk("prefill", start, len(row.tokens))
            inputs = GraphInputs.idle(shape)
            self._place(inputs, 0, row, start, row.tokens[start : start + count])
            outputs = self._call(shape, inputs, stats)
            stats.prefill_positions += shape.width
            start += count
            if start == len(row.tokens):
                return outputs

    def decode(self, rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        slots = [row.slot for row in rows]
        shape = self._table.find("decode", max(slots) + 1, 1, max(len(row.tokens) for row in rows))
        inputs = GraphInputs.idle(shape)
        for row in rows:
            self._place(inputs, row.slot, row, row.start, row.tokens[row.start :])
        return self._read(self._call(shape, inputs, stats), rows, slots, stats)

    def _place(self, inputs: GraphInputs, index: int, row: Row, start: int, tokens: list[int]) -> None:
        inputs.tokens[index, : len(tokens)] = tokens
        inputs.spans[index] = row.slot, start, len(tokens)
        if not row.wants_logits:
            inputs.settings[index] = row.params.packed
            if row.params.is_sampled:
                inputs.uniforms[index] = row.params.uniform(len(row.tokens))

    def _call(self, shape: GraphShape, inputs: GraphInputs, stats: Stats) -> Sequence[Any]:
        tensors = inputs.tensors(self.backend.blueprint.has_sampler)
        began = time.perf_counter()
        self._is_spoilt = True  # unless the call returns
        outputs = self.backend.run(shape, tensors)
        self._is_spoilt = False
        stats.graph_seconds += time.perf_counter() - began
        stats.graph_calls += 1
        stats.bytes_to_device += sum(tensor.nbytes for tensor in tensors)
        return outputs

    def _fetch(self, output: Any, stats: Stats, is_sharded: bool = False) -> Tensor:
        began = time.perf_counter()
        tensor = self.backend.fetch(output, is_sharded)
        stats.graph_seconds += time.perf_counter() - began  # a device may only now finish the call
        stats.bytes_to_host += tensor.nbytes
        return tensor[..., : self.vocab_size] if is_sharded else tensor

    def _read(self, outputs: Sequence[Any], rows: Sequence[Row], indices: Sequence[int], stats: Stats) -> list[Outcome]:
        """Fetch the small result, and the logits only if some row is left without a token."""
        outcomes = [Outcome() for _ in rows]
        if not all(row.wants_logits for row in rows):
            result = self._fetch(outputs[1], stats).tolist()
            for row, outcome, index in zip(rows, outcomes, indices, strict=True):
                if not row.wants_logits and not any(step[Result.OVERFLOW] for step in result[index]):
                    outcome.tokens = [int(step[Result.TOKEN]) for step in result[index]]
                    outcome.logprobs = [step[Result.LOGPROB] for step in result[index]]
                    outcome.sampled_logprobs = [step[Result.SAMPLED_LOGPROB] for step in result[index]]
        if not all(outcome.tokens for outcome in outcomes):
            logits = self._fetch(outputs[0], stats, is_sharded=True)
            for outcome, index in zip(outcomes, indices, strict=True):
                outcome.logits = logits[index]
                if outcome.logits[:, 0].isnan().any():
                    self._is_spoilt = True
                    raise RuntimeError(
                        "The model's logits are NaN. Check its weights; if `torch_dtype` is float16, try bfloat16."
                    )
        return outcomes
