"""The graphs as ordinary PyTorch calls: ready at once, with no compiler."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..config import NxDNeuronConfig
from ..graphs.base import Graph
from ..graphs.buckets import Buckets, fine_buckets
from ..graphs.model import StaticModel
from ..modeling.lora import Adapter
from ..modeling.state import KVCache
from ..ops import Ops
from .distributed import GlooOps, all_gather, broadcast, count_processes, join_ranks
from .host import HostBackend
from .signature import to_tensors


class EagerBackend(HostBackend):
    name = "eager"
    ops_type: ClassVar[type[Ops]] = GlooOps
    can_write_slots = True
    has_int4 = True
    model: StaticModel  # once loaded

    @staticmethod
    def default_buckets(config: NxDNeuronConfig) -> Buckets:
        return fine_buckets(config)

    @cached_property
    def num_ranks(self) -> int:
        """Under torchrun each process is a rank. Alone, a process runs the whole model."""
        return self.config.tp_degree if count_processes() > 1 else 1

    @property
    def rank(self) -> int:
        """The first use joins the other processes."""
        return join_ranks(self.num_ranks)

    def check_host(self) -> None:
        join_ranks(self.num_ranks)

    def _load(self) -> None:
        model = StaticModel(self.blueprint, GlooOps(self.num_ranks), self.dtype, self.rank)
        model.load_weights(self.blueprint)
        model.allocate_state()
        self.model = model

    def run(self, graph: Graph, inputs: Any) -> Any:
        signature = self.signatures[graph]
        with torch.inference_mode():
            return signature.name_outputs(signature.call(self.model, to_tensors(inputs)))

    def fetch(self, output: Tensor, is_sharded: bool) -> Tensor:
        return all_gather(output) if is_sharded and self.num_ranks > 1 else output.clone()

    def clear_state(self) -> None:
        with torch.inference_mode():  # in which a call may have replaced them
            for buffer in self.model.buffers():
                buffer.zero_()

    def write_adapter(self, entry: int, adapter: Adapter) -> None:
        with torch.inference_mode():
            for tables in self.model.lora_tables().values():
                tables.write(entry, adapter)

    def write_slot(self, slot: int, tokens: list[int], layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        caches = [state for state in self.model.slot_states(include_draft=False) if isinstance(state, KVCache)]
        with torch.inference_mode():
            for cache, (keys, values) in zip(caches, layers, strict=True):
                self._write_cache(cache, slot, keys, values)
            if self.model.has_sampler:
                self.model.history.tokens[slot, : len(tokens)] = torch.tensor(tokens)

    def _write_cache(self, cache: KVCache, slot: int, keys: Tensor, values: Tensor) -> None:
        """Put keys and values (kv_heads, n, dim) at the start of a slot."""
        cache.keys[slot, :, : keys.shape[1]] = keys
        cache.values[slot, :, : values.shape[1]] = values

    def broadcast(self, value: Any) -> Any:
        self.check_host()
        return broadcast(value) if self.num_ranks > 1 else value

    def on_first_rank(self, action: Callable[[], None]) -> None:
        if self.num_ranks == 1:
            return action()
        failure = None
        try:
            if self.rank == 0:
                action()
        except Exception as error:
            failure = error
        failure = self.broadcast(failure)
        if failure:
            raise failure
