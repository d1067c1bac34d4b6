"""Traces every graph and replays it with the kernels. Arithmetic and cache are float32, whatever the weights are."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...config import NxDNeuronConfig
from ...graphs.module import Graphs
from ...graphs.shapes import Buckets, GraphShape, fine_buckets
from ...messages import logger, progress
from ..eager import EagerBackend
from .arena import Arena, assign_offsets, drop_unused
from .fusion import fuse
from .library import BuildError, Kernels, load_kernels
from .ops import TracedOps
from .program import Program
from .trace import Node, Tracer
from .weights import load_packed, zeroed_state


class CpuBackend(EagerBackend):
    name = "cpu"
    _kernels: Kernels | None = None

    @staticmethod
    def default_buckets(config: NxDNeuronConfig) -> Buckets:
        # The attention kernel reads only live positions, so one context serves all.
        return fine_buckets(config)._replace(cache=())

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def compile(self, saved: Path | None = None) -> None:
        try:
            self._kernels = load_kernels()
        except BuildError as error:
            logger.warning(
                "The `cpu` back end is using PyTorch's operators on float32 weights, which is slower: %s.", error
            )

    def load(self) -> None:
        if self._kernels is None:
            return super().load()
        ops = TracedOps(self.config.tp_degree)
        self._graphs = graphs = self._outline(ops)
        load_packed(graphs, self.blueprint, self._kernels.panel)
        graphs.zero_state(zeroed_state)
        traces = {shape: self._trace(graphs, ops, shape) for shape in progress(self.shapes, "Compiling graphs")}
        del ops.tracer
        arena = Arena(max(assign_offsets(nodes, outputs) for nodes, _, outputs in traces.values()))
        self._programs = {shape: Program(*trace, arena, self._kernels) for shape, trace in traces.items()}

    def _trace(self, graphs: Graphs, ops: TracedOps, shape: GraphShape) -> tuple[list[Node], Sequence[Tensor], Any]:
        inputs = self.blueprint.example_inputs(shape)
        graphs.shape = shape
        ops.tracer = tracer = Tracer([*inputs, *graphs.buffers()])
        with torch.no_grad(), tracer:
            outputs = graphs(*inputs)
        described = tracer.describe(outputs)
        return fuse(drop_unused(tracer.nodes, described), described), inputs, described

    def run(self, shape: GraphShape, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._kernels is None:
            return super().run(shape, inputs)
        outputs = self._programs[shape](inputs)
        # The next call reuses the arena.
        return [each.clone() for each in outputs] if shape.is_chained(self.config) else outputs
