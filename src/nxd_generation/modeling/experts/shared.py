"""The expert that every token goes through, in Qwen's hybrids."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import ACT2FN

from ...ops import Ops
from ..layers import Linear
from ..sharding import split


class SharedExpert(nn.Module):
    """An MLP at `path`, whose result counts as much as a gate of one output says."""

    def __init__(self, ops: Ops, path: str, config: Any, rank: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        size = config.shared_expert_intermediate_size
        inner = split(size, ops.degree, rank)
        self.activation = ACT2FN[config.hidden_act]
        self.gate = Linear(ops, f"{path}.gate_proj", _outline(hidden, size), outputs=inner)
        self.up = Linear(ops, f"{path}.up_proj", _outline(hidden, size), outputs=inner)
        self.down = Linear(ops, f"{path}.down_proj", _outline(size, hidden), inputs=inner)
        self.down.is_partial = False  # the mixture sums it over the ranks, together with the other experts
        self.share = Linear(ops, f"{path}_gate", _outline(hidden, 1))
        self.share.takes_int4 = False  # as a router

    def forward(self, hidden: Tensor) -> Tensor:
        """This rank's part of the result for hidden (batch, width, size), in float32."""
        y = self.down(self.activation(self.gate(hidden)) * self.up(hidden))
        return y.float() * self.share(hidden).float().sigmoid()


def _outline(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, device="meta")
