"""The module that replaces transformers' mixture."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ...compat import TRANSFORMERS_5
from ...ops import Ops, constant
from ..layers import Linear, placeholder, stored_type
from ..sharding import Source, split
from .forms import choose_form
from .routing import route
from .separate import SeparateExperts
from .shared import SharedExpert
from .stacked import StackedExperts
from .weights import count_experts, expert_size, locate_weights

# By family, since a config.json may keep the fields of a relative, which transformers then does not read.
_WITH_SHARED_EXPERT = ("qwen3_next", "qwen3_5_moe_text")
_MAY_NOT_NORMALISE = ("qwen3_moe", "qwen3_next")


def find_mixture(layer: nn.Module) -> str | None:
    """The name of the layer's mixture, if it has one."""
    children = layer.named_children()
    return next((name for name, child in children if hasattr(child, "experts") or hasattr(child, "router")), None)


class Mixture(nn.Module):
    """One layer's router and experts, of which each rank has a part of every expert. `prefix` is the layer's path."""

    def __init__(self, ops: Ops, prefix: str, config: Any, rank: int) -> None:
        super().__init__()
        self.ops = ops
        self.num_experts = count_experts(config)
        self.top_k = config.num_experts_per_tok
        self.is_normalised = config.model_type not in _MAY_NOT_NORMALISE or config.norm_topk_prob
        self.returns_pair = config.model_type == "gpt_oss" or not TRANSFORMERS_5

        weights = locate_weights(config, prefix, split(expert_size(config), ops.degree, rank))
        router = nn.Linear(config.hidden_size, self.num_experts, weights.router_has_bias, device="meta")
        self.router = Linear(ops, weights.router, router)
        self.router.takes_int4 = False  # it is small, and its errors change the experts
        layout = SeparateExperts if ops.can_branch else StackedExperts
        self.experts = layout(ops, weights.projections, _activation(config))
        has_shared = config.model_type in _WITH_SHARED_EXPERT
        self.shared = SharedExpert(ops, f"{prefix}mlp.shared_expert", config, rank) if has_shared else None
        self.sources: dict[str, Source] = {}
        self.output_bias = None
        if weights.output_bias is not None:
            self.output_bias = placeholder(*weights.output_bias.shape)
            self.sources["output_bias"] = weights.output_bias

    def forward(self, hidden: Tensor) -> Any:
        """hidden: (batch, width, size)."""
        x = hidden.flatten(0, 1)
        routing = route(self.ops, self.router(x).float(), self.top_k, self.is_normalised)
        total = self.experts(x, routing)
        if self.shared is not None:
            total = total + self.shared(hidden).flatten(0, 1)
        total = self.ops.all_reduce(total.to(x.dtype))  # once, after all experts
        if self.output_bias is not None:
            total = total + routing.weights_by_expert @ self.output_bias.float()
        total = total.to(x.dtype).reshape(hidden.shape)
        return (total, None) if self.returns_pair else total

    def bytes_read(self, tokens: int, dtype: torch.dtype) -> int:
        """What a static graph of `tokens` tokens reads of this rank's weights. Unquantised ones have `dtype`."""
        return self._bytes(choose_form(tokens, self.top_k, self.num_experts).num_blocks, dtype)

    def active_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """The least that such a graph could read, if its tokens choose as many different experts as they can."""
        return self._bytes(min(self.num_experts, tokens * self.top_k), dtype)

    def _bytes(self, experts: int, dtype: torch.dtype) -> int:
        """Those of that many experts, and of what every step reads."""
        all_experts = _weight_bytes(self.experts, dtype)
        return _weight_bytes(self, dtype) - all_experts + all_experts // self.num_experts * experts


def _weight_bytes(module: nn.Module, dtype: torch.dtype) -> int:
    return sum(weight.numel() * stored_type(weight, dtype).itemsize for weight in module.parameters())


def _activation(config: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """What joins the results of an expert's gate and up projections."""
    if config.model_type == "gpt_oss":
        return partial(_clamped_glu, getattr(config, "swiglu_limit", 7.0), getattr(config, "swiglu_alpha", 1.702))
    return partial(_glu, ACT2FN[config.hidden_act])


def _glu(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def _clamped_glu(limit: float, alpha: float, gate: Tensor, up: Tensor) -> Tensor:
    gate = torch.minimum(gate, constant(limit, gate))
    return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(gate * alpha)
