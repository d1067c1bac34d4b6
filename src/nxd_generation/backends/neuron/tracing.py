"""Traces and compiles every graph with ModelBuilder. Graphs take weights as inputs, so this reads none."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...config import NxDNeuronConfig
from ...graphs.blueprint import Blueprint
from ...graphs.module import Graphs
from ...graphs.shapes import GraphShape
from ...messages import progress
from ...modeling.layers import frozen, stored_type
from ...ops import Ops


class NeuronOps(Ops):
    """Calls Neuron's operations by name: torch-neuronx patches only some spellings of top-k and argmax."""

    def topk(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        from torch_neuronx.xla_impl.ops import TopK

        # Two dimensions and a non-negative `dim`, as AWS's own samplers call it.
        values, indices = TopK.apply(x.reshape(-1, x.shape[-1]), k, 1)
        return values.reshape(*x.shape[:-1], k), indices.long().reshape(*x.shape[:-1], k)

    def argmax(self, x: Tensor) -> Tensor:
        from torch_neuronx.xla_impl.ops import Argmax

        return Argmax.apply(x.reshape(-1, x.shape[-1]), 1, True).long().reshape(*x.shape[:-1], 1)

    def all_reduce(self, x: Tensor) -> Tensor:
        from neuronx_distributed.parallel_layers import reduce_from_tensor_model_parallel_region

        # It overwrites its argument.
        return reduce_from_tensor_model_parallel_region(x.clone()) if self.degree > 1 else x

    def all_gather(self, x: Tensor) -> Tensor:
        from neuronx_distributed.parallel_layers import gather_from_tensor_model_parallel_region

        return gather_from_tensor_model_parallel_region(x) if self.degree > 1 else x


class TracedGraphs(Graphs):
    min_outputs = 0

    def forward(
        self,
        tokens: Tensor,
        spans: Tensor,
        settings: Tensor | None = None,
        uniforms: Tensor | None = None,
        constraints: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        outputs = super().forward(tokens, spans, settings, uniforms, constraints)
        # The fillers differ, because the tracer merges equal outputs.
        fillers = (spans[0, :1] + number for number in range(1, self.min_outputs - len(outputs) + 1))
        return (*outputs, *fillers)


def compiler_flags(config: NxDNeuronConfig, shape: GraphShape, compiler_target: str, lnc: int) -> str:
    """Those that AWS's NxD Inference uses for the same kind of graph, less its internal ones."""
    is_prefill = shape.is_prefill
    tensorizer = f"--enable-ccop-compute-overlap --cc-pipeline-tiling-factor={2 if is_prefill else 1}"
    flags = [
        f"--target {compiler_target}",
        f"--lnc={lnc}",
        "--auto-cast=none",
        "--model-type=transformer",
        f"--tensorizer-options='{tensorizer} --vectorize-strided-dma'",
        "-O1" if is_prefill else "-O2",
    ]
    if compiler_target == "trn1":
        flags.append("--enable-saturate-infinity")  # there an overflow becomes a NaN, which fails the run
    return " ".join([*flags, config.compiler_args or ""]).strip()


def compile_graphs(
    nxd: Any,
    blueprint: Blueprint,
    shapes: Sequence[GraphShape],
    flags: dict[str, str],
    *,
    lnc: int,
    optimise_layout: bool,
    min_outputs: int,
    workers: int,
    workdir: Path,
) -> Any:
    """The NxDModel. Its first graph defines the state, and picks the weights' layout for all."""
    config, degree = blueprint.config, blueprint.config.tp_degree
    with nxd.NxDParallelState(world_size=degree, tensor_model_parallel_size=degree, lnc_size=lnc), torch.no_grad():
        graphs = TracedGraphs(blueprint, NeuronOps(degree), config.torch_dtype)
        graphs.min_outputs = min_outputs
        for module, name, _ in graphs.sources(blueprint.checkpoints):
            weight = getattr(module, name)
            setattr(module, name, frozen(torch.zeros(weight.shape, dtype=stored_type(weight, config.torch_dtype))))
        builder = nxd.ModelBuilder(graphs.zero_state())
        for shape in progress(shapes, "Tracing graphs"):
            graphs.shape = shape
            builder.trace(args=blueprint.example_inputs(shape), tag=shape.name)
        return builder.compile(
            priority_model_key=shapes[0].name if optimise_layout else None,
            compiler_workdir=str(workdir),
            compiler_args=flags,
            max_workers=workers,
        )
