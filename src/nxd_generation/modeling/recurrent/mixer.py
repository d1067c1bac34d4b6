"""What the recurrent layers share: one rank's part of their weights, their convolution, and their scan."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...config import NxDNeuronConfig
from ...ops import Ops, ScanInputs
from ..attention import ForwardContext
from ..layers import Linear, keep_in_float32, placeholder
from ..sharding import Part, Source
from .state import Snapshots


class Place(NamedTuple):
    """Where one of transformers' modules is replaced."""

    path: str
    original: Any
    ops: Ops
    rank: int
    shapes: NxDNeuronConfig
    context: ForwardContext

    def child(self, name: str) -> "Place":
        return self._replace(path=f"{self.path}.{name}", original=getattr(self.original, name))

    def linear(self, name: str, outputs: Part | None = None, inputs: Part | None = None) -> Linear:
        return Linear(self.ops, f"{self.path}.{name}", getattr(self.original, name), outputs, inputs)


class Slice(nn.Module):
    """A part of the first axis of a small weight. Calling it gives the values in float32."""

    def __init__(self, place: Place, name: str, part: Part | None = None) -> None:
        super().__init__()
        shape = tuple(getattr(place.original, name).shape)
        self.values = placeholder(part.size if part else shape[0], *shape[1:])
        self.sources = {"values": Source(f"{place.path}.{name}", shape, part, dim=-len(shape))}

    def forward(self) -> Tensor:
        return self.values.float()


class Vector(Slice):
    """One that is held in float32, as 16-bit checkpoints may store it. An error in a decay grows with each token."""

    def __init__(self, place: Place, name: str, part: Part | None = None) -> None:
        super().__init__(place, name, part)
        keep_in_float32(self, "values")


class Mixer(nn.Module):
    """Stands in for a recurrent layer of transformers, whose own code loops over values and cannot continue a slot."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.ops = place.ops

    def forward(self, hidden_states: Tensor, **unused: Any) -> Tensor:
        """hidden_states: (batch, width, size). The keywords are a cache and a mask, which a pass here never has."""
        return self.mix(hidden_states)

    def mix(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError


class Convolution(nn.Module):
    """A causal convolution of each channel by itself, over these `parts` of the channels, side by side."""

    def __init__(self, place: Place, parts: Sequence[Part]) -> None:
        super().__init__()
        self.ops = place.ops
        self.context = place.context
        self.weights = nn.ModuleList(Slice(place, "weight", part) for part in parts)
        self.biases = nn.ModuleList(Slice(place, "bias", part) for part in parts if place.original.bias is not None)
        (size,) = place.original.kernel_size
        self.state = Snapshots(place.ops, place.shapes, size - 1, sum(part.size for part in parts))

    def forward(self, x: Tensor) -> Tensor:
        """float32 (batch, width, channels), from the same shape."""
        taps = torch.cat([weight() for weight in self.weights])[:, 0].T
        y, self.state.snapshots = self.ops.convolve(self.state.snapshots, x.float(), taps, self.context.runs)
        return y + torch.cat([bias() for bias in self.biases]) if self.biases else y


class Scan(nn.Module):
    """A matrix of state for each head; see ScanInputs."""

    def __init__(self, place: Place, heads: int, key_size: int, value_size: int) -> None:
        super().__init__()
        self.ops = place.ops
        self.context = place.context
        self.state = Snapshots(place.ops, place.shapes, heads, key_size, value_size)

    def forward(self, inputs: ScanInputs) -> Tensor:
        """float32 (batch, width, heads, value size)."""
        y, self.state.snapshots = self.ops.scan(self.state.snapshots, inputs, self.context.runs)
        return y
