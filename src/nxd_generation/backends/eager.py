"""The graphs as ordinary PyTorch calls: ready at once, with no compiler."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..config import NxDNeuronConfig
from ..graphs.module import Graphs
from ..graphs.shapes import Buckets, GraphShape, fine_buckets
from ..ops import Ops
from ..planning import host
from ..planning.instances import GIB
from .base import Backend
from .distributed import GlooOps, all_gather, broadcast, count_processes, join_ranks


class EagerBackend(Backend):
    name = "eager"

    @staticmethod
    def default_buckets(config: NxDNeuronConfig) -> Buckets:
        return fine_buckets(config)

    @property
    def rank(self) -> int:
        """The first use joins the other processes."""
        return join_ranks(self.config.tp_degree)

    def check_host(self) -> None:
        join_ranks(self.config.tp_degree)

    def load(self) -> None:
        self._graphs = self._outline(GlooOps(self.config.tp_degree)).load(self.blueprint)

    def _outline(self, ops: Ops) -> Graphs:
        """The module without weights or state, once it is known that those fit."""
        graphs = Graphs(self.blueprint, ops, self.dtype, self.rank)
        weights, state, memory = graphs.weight_bytes() / GIB, graphs.state_bytes() / GIB, host.memory_bytes() / GIB
        if weights + state > memory:
            raise ValueError(
                f"The model needs {weights:.1f} GiB for weights and {state:.1f} GiB for its cache, and this machine "
                f'has {memory:.1f} GiB. Lower `batch_size` or `sequence_length`, or set `quantization="int8"`.'
            )
        return graphs

    def run(self, shape: GraphShape, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._graphs.shape = shape
        with torch.inference_mode():
            return self._graphs(*inputs)

    def fetch(self, output: Tensor, is_sharded: bool) -> Tensor:
        return all_gather(output) if is_sharded and self.config.tp_degree > 1 else output.clone()

    def clear_state(self) -> None:
        for buffer in self._graphs.buffers():
            buffer.zero_()

    def agree(self, value: Any) -> Any:
        self.check_host()
        return broadcast(value) if self.config.tp_degree > 1 else value

    def on_first_rank(self, action: Callable[[], None]) -> None:
        if self.config.tp_degree == 1 or count_processes() == 1:  # one process can export for several
            return action()
        failure = None
        try:
            if self.rank == 0:
                action()
        except Exception as error:
            failure = error
        if failure := self.agree(failure):
            raise failure
