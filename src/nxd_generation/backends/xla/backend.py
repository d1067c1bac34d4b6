"""The graphs compiled by XLA, each traced once. Weights and state stay on the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...graphs.blueprint import Blueprint
from ...graphs.module import Graphs
from ...graphs.shapes import GraphShape
from ...messages import progress
from ...ops import Ops
from ..base import Backend
from .runtime import XLAC, call, device, torch_xla, tracing


class _Executable(NamedTuple):
    key: Any  # in torch-xla's cache of compiled graphs
    arguments: list[Any]  # an input's index, a buffer's name, or a weight
    updates: list[str]  # the buffers that follow the outputs


class XlaBackend(Backend):
    name = "xla"
    _unread: Tensor | None = None  # with `async_mode`, the last decode step's result
    _copied: tuple[Tensor, Tensor] | None = None  # the one before it, on the device and on the host

    def __init__(self, blueprint: Blueprint) -> None:
        if blueprint.config.tp_degree > 1:
            raise ValueError("The `xla` back end drives one device: set `tp_degree=1`, or use `neuron` or `cpu`.")
        super().__init__(blueprint)

    def load(self) -> None:
        self._device = device()
        graphs = Graphs(self.blueprint, Ops(), self.config.torch_dtype).load(self.blueprint).to(self._device)
        torch_xla.sync(wait=True)
        self._state = dict(graphs.named_buffers())
        for buffer in self._state.values():
            XLAC._set_buffer_donation(buffer, True)  # so that XLA updates the cache in place
        self._executables = {shape: self._compile(graphs, shape) for shape in progress(self.shapes, "Compiling graphs")}
        self.warm_up()

    def _compile(self, graphs: Graphs, shape: GraphShape) -> _Executable:
        graphs.shape = shape
        inputs = [tensor.to(self._device) for tensor in self.blueprint.example_inputs(shape)]
        with torch.no_grad(), tracing(graphs):
            outputs, updates = call(graphs, inputs)
        results = [*outputs, *updates.values()]
        variables = {XLAC._xla_get_tensor_id(tensor): key for key, tensor in [*enumerate(inputs), *self._state.items()]}
        ids, tensors = XLAC._get_tensors_xla_device_data_node(results)
        donating = XLAC._xla_get_enable_alias_with_buffer_donor_config()
        XLAC._xla_set_enable_alias_with_buffer_donor_config(True)
        try:
            key = XLAC._get_graph_hash(results)
            XLAC._xla_warm_up_cache(results, [])
        finally:
            XLAC._xla_set_enable_alias_with_buffer_donor_config(donating)
        return _Executable(
            key, [variables.get(i, tensor) for i, tensor in zip(ids, tensors, strict=True)], list(updates)
        )

    def run(self, shape: GraphShape, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        key, arguments, updates = self._executables[shape]
        with torch.inference_mode(False):
            variables: dict[Any, Tensor] = {i: tensor.to(self._device) for i, tensor in enumerate(inputs)}
            variables |= self._state
            tensors = [argument if isinstance(argument, Tensor) else variables[argument] for argument in arguments]
            # torch-xla's copy to the host waits for every call under way, so it has to come before the next one.
            unread, self._unread = self._unread, None
            self._copied = None if unread is None else (unread, unread.cpu())
            results = XLAC._run_cached_graph(key, tensors)
        self._unread = results[1] if shape.is_chained(self.config) else None
        self._state.update(zip(updates, results[-len(updates) :], strict=True))
        return results[: -len(updates)]

    def fetch(self, output: Tensor, is_sharded: bool) -> Tensor:
        if output is self._unread:
            self._unread = None
        return self._copied[1] if self._copied and output is self._copied[0] else output.cpu()

    def clear_state(self) -> None:
        self._unread = None
        # New tensors: an interrupted call has given the old ones away.
        self._state = {name: torch.zeros(x.shape, dtype=x.dtype).to(self._device) for name, x in self._state.items()}
