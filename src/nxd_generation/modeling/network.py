"""What decoders and vision towers share: a transformers model with our layers, which a checkpoint fills."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..config import NxDNeuronConfig
from ..ops import Ops
from .layers import Rotary
from .lora import LoraTables
from .sharding import Source


class Network(nn.Module):
    """One rank's part of `model`, which a subclass builds on the meta device."""

    model: Any

    def __init__(self, shapes: NxDNeuronConfig, ops: Ops) -> None:
        super().__init__()
        self.shapes = shapes
        self.ops = ops
        self.idle_weights: list[str] = []  # checkpoints may hold them

    def sources(self) -> Iterator[tuple[nn.Module, str, Source]]:
        """Each parameter that comes from the checkpoint: its module, its name there, and where to read it."""
        for path, module in self.model.named_modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if name in getattr(module, "sources", ()):
                    yield module, name, module.sources[name]
                elif not isinstance(module, Rotary | LoraTables):
                    yield module, name, Source(f"{path}.{name}", tuple(parameter.shape))

    def _replace(self, name: str, layer: Any, **parts: Any) -> None:
        self.model.set_submodule(name, layer(self.ops, name, self.model.get_submodule(name), **parts))
