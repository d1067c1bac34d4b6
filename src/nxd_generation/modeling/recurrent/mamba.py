"""Mamba-2, as Granite 4 has it: one group, so all heads share each token's key and query (the paper's B and C)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops import ScanInputs, at_least, constant, softplus
from ..layers import SplitNorm, keep_in_float32
from ..sharding import Part, split
from .mixer import Convolution, Mixer, Place, Scan, Vector


class Mamba(Mixer):
    """Each rank has some of the heads, and all of the keys and queries."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        original = place.original
        self.key_size = original.ssm_state_size
        self.step_limits = original.time_step_limit or (0.0, math.inf)
        self.activation = original.act
        heads = split(original.num_heads, place.ops.degree, place.rank)
        inner = heads.times(original.head_dim)
        total = original.intermediate_size
        convolved = [inner, Part(total, total + 2 * self.key_size, 2 * self.key_size)]

        parts = [inner, *(part.shifted(total) for part in convolved), heads.shifted(total + original.conv_dim)]
        self.in_proj = nn.ModuleList(place.linear("in_proj", part) for part in parts)
        self.convolution = Convolution(place.child("conv1d"), convolved)
        self.step_bias, self.log_rates, self.skips = (Vector(place, name, heads) for name in ("dt_bias", "A_log", "D"))
        self.scan = Scan(place, heads.size, self.key_size, original.head_dim)
        self.norm = SplitNorm(place.ops, f"{place.path}.norm", original.norm, inner, replicas=1)
        keep_in_float32(self.norm, "weight")
        self.out_proj = place.linear("out_proj", inputs=inner)

    def mix(self, hidden: Tensor) -> Tensor:
        gate, x, keys_and_queries, steps = (projection(hidden) for projection in self.in_proj)
        mixed = self.activation(self.convolution(torch.cat([x, keys_and_queries], -1)))
        size = x.shape[-1]
        x = mixed[..., :size].unflatten(-1, (steps.shape[-1], -1))
        keys = mixed[:, :, None, size : size + self.key_size]
        queries = mixed[:, :, None, size + self.key_size :]

        steps = self._limit(softplus(steps.float() + self.step_bias()))
        y = self.scan(ScanInputs(queries, keys, x * steps[..., None], steps * -self.log_rates().exp()))
        y = (y + x * self.skips()[:, None]).flatten(2)
        return self.out_proj(self.norm(F.silu(gate.float()) * y).to(hidden.dtype))

    def _limit(self, steps: Tensor) -> Tensor:
        low, high = self.step_limits
        steps = at_least(steps, low) if low else steps
        return steps if math.isinf(high) else torch.minimum(steps, constant(high, steps))
