"""The gated delta net of Qwen3.5 and Qwen3-Next. They differ only in how they store their projections."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ...ops import ScanInputs, softplus, zeros
from ..norm import rms_norm
from ..sharding import Part, split
from .mixer import Convolution, Mixer, Place, Scan, Vector

LENGTH_EPSILON = 1e-6  # under the root, when a key or a query is scaled to length 1


class DeltaNet(Mixer):
    """Each rank has some of the key heads, with the value heads that share them."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        original = place.original
        self.key_size = original.head_k_dim
        self.value_size = original.head_v_dim
        self.epsilon = original.layer_norm_epsilon
        self.activation = ACT2FN[original.activation]
        groups = split(original.num_k_heads, place.ops.degree, place.rank)
        heads = groups.times(original.num_v_heads // original.num_k_heads)
        self.groups = groups.size
        keys = groups.times(self.key_size)
        values = heads.times(self.value_size)
        convolved = [keys, keys.shifted(original.key_dim), values.shifted(2 * original.key_dim)]

        self.in_proj = nn.ModuleList(place.linear(*each) for each in self._projections(groups, heads, convolved))
        self.convolution = Convolution(place.child("conv1d"), convolved)
        self.step_bias, self.log_rates = (Vector(place, name, heads) for name in ("dt_bias", "A_log"))
        self.scan = Scan(place, heads.size, self.key_size, self.value_size)
        self.gain = Vector(place.child("norm"), "weight")
        self.out_proj = place.linear("out_proj", inputs=values)

    def _projections(self, groups: Part, heads: Part, convolved: list[Part]) -> list[tuple[str, Part]]:
        """The name of each, and this rank's outputs of it."""
        others = [("in_proj_z", heads.times(self.value_size)), ("in_proj_b", heads), ("in_proj_a", heads)]
        return [("in_proj_qkv", part) for part in convolved] + others

    def _project(self, hidden: Tensor) -> list[Tensor]:
        """The queries, keys, values, gates, rates and steps; each (batch, width, all of its heads)."""
        return [projection(hidden) for projection in self.in_proj]

    def mix(self, hidden: Tensor) -> Tensor:
        *convolved, gates, rates, steps = self._project(hidden)
        mixed = self.activation(self.convolution(torch.cat(convolved, -1)))
        size = self.groups * self.key_size
        inputs = ScanInputs(
            queries=self._to_length(mixed[..., :size], self.key_size**-0.5),
            keys=self._to_length(mixed[..., size : 2 * size], 1.0),
            values=mixed[..., 2 * size :].unflatten(-1, (-1, self.value_size)),
            log_decays=softplus(steps.float() + self.step_bias()) * -self.log_rates().exp(),
            rates=rates.float().sigmoid(),
        )
        y = rms_norm(self.ops, self.scan(inputs), self.gain(), self.epsilon).flatten(2)
        return self.out_proj((F.silu(gates.float()) * y).to(hidden.dtype))

    def _to_length(self, x: Tensor, length: float) -> Tensor:
        """x (batch, width, groups * key size) as vectors of that length, which is an RMS norm with an even gain."""
        gain = zeros([self.key_size], x) + length * self.key_size**-0.5
        return rms_norm(self.ops, x.unflatten(-1, (-1, self.key_size)), gain, LENGTH_EPSILON / self.key_size)


class InterleavedDeltaNet(DeltaNet):
    """Qwen3-Next has two projections, in which all that belongs to one key head lies together."""

    def _projections(self, groups: Part, heads: Part, convolved: list[Part]) -> list[tuple[str, Part]]:
        per_group = 2 * (self.key_size + heads.size // groups.size * self.value_size)
        return [("in_proj_qkvz", groups.times(per_group)), ("in_proj_ba", heads.times(2))]

    def _project(self, hidden: Tensor) -> list[Tensor]:
        vectors, scalars = (projection(hidden).unflatten(-1, (self.groups, -1)) for projection in self.in_proj)
        pairs = (vectors[..., : 2 * self.key_size], vectors[..., 2 * self.key_size :], scalars)
        return [half.flatten(2) for pair in pairs for half in pair.tensor_split(2, -1)]
