"""The graphs as ordinary PyTorch calls: ready at once, with no compiler."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..config import NxDNeuronConfig
from ..graphs.module import Graphs
from ..graphs.shapes import Buckets, GraphShape, fine_buckets
from ..ops import HostOps
from .base import Backend


class EagerBackend(Backend):
    name = "eager"

    @staticmethod
    def default_buckets(config: NxDNeuronConfig) -> Buckets:
        return fine_buckets(config)

    def load(self) -> None:
        self._graphs = Graphs(self.blueprint, HostOps(), self.dtype).load(self.blueprint)

    def run(self, shape: GraphShape, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._graphs.shape = shape
        with torch.inference_mode():
            return self._graphs(*inputs)

    def fetch(self, output: Tensor, is_sharded: bool) -> Tensor:
        return output.clone()
