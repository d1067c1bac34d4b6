"""The one module that owns a model's weights and state. Each graph is a trace of its `forward`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ..modeling.attention import cache_length
from ..modeling.decoder import Decoder
from ..modeling.layers import frozen
from ..ops import Ops, Placement, at_least
from ..sampling.choose import choose
from ..sampling.params import Settings
from .blueprint import Blueprint
from .inputs import place
from .shapes import GraphShape


class Graphs(nn.Module):
    """One rank's module, with weights and state on the meta device. `dtype` is that of arithmetic and cache.

    Set `shape` before each call: all graphs share one signature, as Neuron requires.
    """

    history: Tensor
    shape: GraphShape

    def __init__(self, blueprint: Blueprint, ops: Ops, dtype: torch.dtype, rank: int = 0) -> None:
        super().__init__()
        self.config, self.ops = blueprint.config, ops
        checkpoint = blueprint.checkpoint
        self.target = Decoder(checkpoint.config, checkpoint.is_tied, self.config, ops, rank, dtype)
        if blueprint.has_sampler:
            # Each slot's tokens by position, so that penalties need nothing from the host.
            size = (self.config.batch_size, cache_length(self.config.sequence_length))
            self.register_buffer("history", torch.empty(size, dtype=torch.int32, device="meta"))

    def sources(self, blueprint: Blueprint) -> Iterator[tuple[nn.Module, str, Callable[[], Tensor]]]:
        """Each parameter that a checkpoint fills: its module, its name there, and how to read this rank's part."""
        for decoder, checkpoint in blueprint.checkpoints.items():
            for module, name, source in getattr(self, decoder).sources():
                yield module, name, partial(source.read, checkpoint)

    def read_weights(self, blueprint: Blueprint) -> Iterator[tuple[nn.Module, str, Tensor]]:
        """The same with each part read, and rounded to `torch_dtype`."""
        for module, name, read in self.sources(blueprint):
            yield module, name, read().to(self.config.torch_dtype)

    def weight_bytes(self) -> int:
        """Before loading: what the weights take in `torch_dtype`."""
        stored = self.config.torch_dtype.itemsize
        return sum(weight.numel() * stored if weight.is_meta else weight.nbytes for weight in self.parameters())

    def state_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def load(self, blueprint: Blueprint) -> "Graphs":
        """Take the weights, without a copy where their type allows, and start from zeroed state."""
        for module, name, weight in self.read_weights(blueprint):
            setattr(module, name, frozen(weight.to(self.target.dtype)))
        return self.zero_state()

    def zero_state(self) -> "Graphs":
        for module in self.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
        return self

    def forward(
        self, tokens: Tensor, spans: Tensor, settings: Tensor | None = None, uniforms: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Takes `GraphInputs`. Gives the logits (batch, steps, vocabulary shard), then the sampler's result."""
        spans = spans.long()
        starts, counts = spans[:, 1:2], spans[:, 2:]
        is_prefill = self.shape.kind == "prefill"
        slots = spans[:, 0] if is_prefill else None
        at = place(slots, starts, counts, self.shape.width, self.shape.context, self.config.sequence_length)
        last = at_least(counts - 1, 0) if is_prefill else None
        logits = self.target(tokens.long(), at, None if last is None else last[:, 0])
        if settings is None or uniforms is None:
            return (logits,)

        history = self._remember(tokens, at)
        positions = at.positions if last is None else starts + last
        vocabulary = self.target.vocabulary(tokens.device)
        unpacked = Settings.unpack(settings)
        return logits, choose(
            logits, history, positions, unpacked, uniforms[..., None], vocabulary, self.config.max_topk
        )

    def _remember(self, tokens: Tensor, at: Placement) -> Tensor:
        """Add tokens (batch, width) to the history; gives these rows' history (batch, context)."""
        self.history = self.ops.put(self.history, (at.slots[:, None], at.write_positions), tokens)
        return at.read(self.history, 1)
