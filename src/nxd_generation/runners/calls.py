"""Calls a graph and reads its outputs: the counting, and what a failure or a NaN means for the slots."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..backends.base import Backend
from ..graphs.base import Graph, SampledOutputs
from ..graphs.fused import FusedOutputs
from ..modeling.decoder import Activations
from ..modeling.lora import Adapter
from ..sampling.device import ResultColumn
from ..stats import Stats
from .activations import ActivationLog
from .adapters import DeviceAdapters
from .base import Outcome, Row, Runner
from .errors import NanLogitsError
from .packing import unpack_draft, unpack_outcome


class Launch(NamedTuple):
    """A decode step that has been started."""

    outputs: SampledOutputs
    slots: list[int]


class GraphCaller(Runner):
    """The half of GraphRunner that does not choose graphs or fill their inputs."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.graphs_used: set[Graph] = set()  # those that have served a call
        self._is_state_corrupt = False
        self._unread: dict[int, Launch] = {}  # by the `id` of their outputs
        self._adapters = DeviceAdapters(backend)

    def recover(self) -> bool:
        """Wait for unread launches, and zero every slot if a failure or a NaN corrupted one. Says whether it did."""
        while self._unread:
            _, launch = self._unread.popitem()
            with contextlib.suppress(RuntimeError):  # nobody needed that step
                self._look_for_nan(launch, Stats())
        if not self._is_state_corrupt:
            return False
        with torch.inference_mode(False):
            self.backend.clear_state()
        self._is_state_corrupt = False
        return True

    def use_adapters(self, by_slot: Mapping[int, Adapter]) -> None:
        self._adapters.use(by_slot)

    def _run(self, graph: Graph, inputs: Any, stats: Stats) -> Any:
        signature = self.backend.signatures[graph]
        if signature.takes_adapters:
            self._adapters.name_entries(inputs.adapters)
        began = time.perf_counter()
        try:
            outputs = self.backend.run(graph, inputs)
        except BaseException:  # an interrupt too leaves the state half written
            self._is_state_corrupt = True
            raise
        stats.graph_seconds += time.perf_counter() - began
        stats.graph_calls += 1
        stats.bytes_to_device += signature.input_bytes
        self.graphs_used.add(graph)
        return outputs

    def _fetch(self, output: Any, stats: Stats, is_sharded: bool = False) -> Tensor:
        began = time.perf_counter()
        try:
            tensor = self.backend.fetch(output, is_sharded)
        except RuntimeError:  # a device reports a failed call when it is waited for
            self._is_state_corrupt = True
            raise
        stats.graph_seconds += time.perf_counter() - began  # a device may only now finish the call
        stats.bytes_to_host += tensor.nbytes
        return tensor[..., : self.capabilities.vocab_size] if is_sharded else tensor

    def _log_activations(self, outputs: Any, rows: Sequence[tuple[Row, int, range]], stats: Stats) -> None:
        """`rows` has each row with its index in the batch, and the positions that it ran."""
        seen = None
        for row, index, span in rows:
            if row.activations is not None:
                seen = seen or self._fetch_activations(outputs, row.activations, stats)
                source_length = row.encoder_input.length if row.encoder_input else 0
                row.activations.record(seen, index, span.start, len(span), source_length, row.images)

    def _fetch_activations(self, outputs: Any, log: ActivationLog, stats: Stats) -> Activations:
        fetched = {}
        # In a fixed order, since each fetch may be a collective that all ranks have to make together.
        for name in (name for name in log.names if name in outputs._fields):
            has_heads = name != "hidden_states"
            tensor = self._fetch(getattr(outputs, name), stats, is_sharded=has_heads)
            fetched[name] = tensor[..., self.backend.meta_model.target.real_heads()] if has_heads else tensor
        return Activations(**fetched)

    def _read(self, outputs: SampledOutputs, rows: Sequence[Row], indices: list[int], stats: Stats) -> list[Outcome]:
        """The outcomes of `rows`, which sit at these indices of the batch."""
        if all(row.wants_logits for row in rows):
            outcomes = [Outcome() for _ in rows]
        else:
            result = self._fetch(outputs.result, stats).tolist()
            outcomes = [
                Outcome() if row.wants_logits else unpack_outcome(result[index])
                for row, index in zip(rows, indices, strict=True)
            ]
        if not all(outcome.tokens for outcome in outcomes):
            self._add_logits(outcomes, outputs.logits, rows, indices, stats)
        return outcomes

    def _read_fused(self, outputs: FusedOutputs, rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        """The outcomes of `rows`. Each row also gets the draft that the graph made for it."""
        result = self._fetch(outputs.result, stats).tolist()
        outcomes = []
        for row in rows:
            row.draft = unpack_draft(result[row.slot])
            outcomes.append(Outcome() if row.wants_logits else unpack_outcome(result[row.slot]))
        nan_slots = [row.slot for row in rows if -1 in row.draft.confidences]
        if nan_slots:
            self._raise_nan("draft", nan_slots)
        if all(outcome.tokens for outcome in outcomes):
            return outcomes

        self._add_logits(outcomes, outputs.logits, rows, [row.slot for row in rows], stats)
        if any(row.params.is_sampled or row.params.fsd_threshold for row in rows):
            probs = self._fetch(outputs.draft_probs, stats, is_sharded=True)
            logits = self._fetch(outputs.draft_logits, stats, is_sharded=True)
            for row in rows:
                row.draft.probs = list(probs[row.slot])
                row.draft.logits = list(logits[row.slot])
        return outcomes

    def _add_logits(
        self, outcomes: list[Outcome], output: Any, rows: Sequence[Row], indices: list[int], stats: Stats
    ) -> None:
        """Fetch the logits, for the host to choose from. A NaN in the model reaches all of them, so one tells."""
        logits = self._fetch(output, stats, is_sharded=True)
        is_nan = logits[indices, :, 0].isnan()
        if is_nan.any():
            self._raise_nan("model", [row.slot for row, steps in zip(rows, is_nan, strict=True) if steps.any()])
        for outcome, index in zip(outcomes, indices, strict=True):
            outcome.logits = logits[index]

    def _look_for_nan(self, launch: Launch, stats: Stats) -> None:
        """Check a step whose rows are not all read. A NaN there is no error, but would reach the slot's next user."""
        result = self._fetch(launch.outputs.result, stats)
        if result[launch.slots, :, ResultColumn.OVERFLOW].any():
            logits = self._fetch(launch.outputs.logits, stats, is_sharded=True)
            if logits[launch.slots, :, 0].isnan().any():
                self._is_state_corrupt = True

    def _raise_nan(self, source: str, slots: list[int]) -> NoReturn:
        self._is_state_corrupt = True
        raise NanLogitsError(
            f"The {source}'s logits are NaN. Check its weights; if `torch_dtype` is float16, try bfloat16.", slots
        )
