"""Where each family's checkpoint keeps a mixture's weights."""

from dataclasses import replace
from typing import Any, NamedTuple

from ...compat import EXPERT_NAMES
from ..sharding import Part, Source


class Projection(NamedTuple):
    """One rank's part of one projection of all experts."""

    shape: tuple[int, int, int]  # (experts, outputs, inputs)
    weight: Source
    bias: Source | None = None  # (experts, outputs)


class MixtureWeights(NamedTuple):
    router: str  # the name of a linear layer
    router_has_bias: bool
    projections: tuple[Projection, Projection, Projection]  # gate, up and down
    output_bias: Source | None = None  # (experts, hidden), whole on every rank


def count_experts(config: Any) -> int:
    return getattr(config, "num_local_experts", None) or config.num_experts


def expert_size(config: Any) -> int:
    """The width between an expert's projections."""
    return getattr(config, "moe_intermediate_size", None) or config.intermediate_size


def locate_weights(config: Any, prefix: str, inner: Part) -> MixtureWeights:
    """Those of the layer at `prefix`, for a rank that has the part `inner` of each expert's width."""
    stacked = {"gpt_oss": _in_one_tensor, "granitemoehybrid": _in_two_halves}
    return stacked.get(config.model_type, _one_tensor_an_expert)(config, prefix, inner)


def _one_tensor_an_expert(config: Any, prefix: str, inner: Part) -> MixtureWeights:
    block, gate, up, down = EXPERT_NAMES[config.model_type]
    count = count_experts(config)
    hidden = config.hidden_size
    size = expert_size(config)
    stem = f"{prefix}{block}.experts.{{}}."
    gate_weight = Source(f"{stem}{gate}.weight", (size, hidden), inner, dim=-2, numbered=count)
    up_weight = replace(gate_weight, name=f"{stem}{up}.weight")
    down_weight = Source(f"{stem}{down}.weight", (hidden, size), inner, dim=-1, numbered=count)
    projections = (
        Projection((count, inner.size, hidden), gate_weight),
        Projection((count, inner.size, hidden), up_weight),
        Projection((count, hidden, inner.size), down_weight),
    )
    return MixtureWeights(f"{prefix}{block}.gate", router_has_bias=False, projections=projections)


def _in_one_tensor(config: Any, prefix: str, inner: Part) -> MixtureWeights:
    """GPT-OSS keeps (experts, inputs, outputs), in which the gate's outputs alternate with the up projection's."""
    count = count_experts(config)
    hidden = config.hidden_size
    size = expert_size(config)
    stem = f"{prefix}mlp.experts."
    weight = Source(stem + "gate_up_proj", (count, hidden, 2 * size), inner, dim=-2, transposed=True)
    bias = Source(stem + "gate_up_proj_bias", (count, 2 * size), inner, dim=-1)
    down_weight = Source(stem + "down_proj", (count, size, hidden), inner, dim=-1, transposed=True)
    projections = (
        Projection((count, inner.size, hidden), replace(weight, lane=0), replace(bias, lane=0)),
        Projection((count, inner.size, hidden), replace(weight, lane=1), replace(bias, lane=1)),
        Projection((count, hidden, inner.size), down_weight),
    )
    output_bias = Source(stem + "down_proj_bias", (count, hidden))
    return MixtureWeights(f"{prefix}mlp.router", router_has_bias=True, projections=projections, output_bias=output_bias)


def _in_two_halves(config: Any, prefix: str, inner: Part) -> MixtureWeights:
    """Granite keeps (experts, outputs, inputs), in which the gate's outputs come before the up projection's."""
    count = count_experts(config)
    hidden = config.hidden_size
    size = expert_size(config)
    stem = f"{prefix}block_sparse_moe."
    weight = Source(stem + "input_linear.weight", (count, 2 * size, hidden), inner, dim=-2)
    down_weight = Source(stem + "output_linear.weight", (count, hidden, size), inner, dim=-1)
    projections = (
        Projection((count, inner.size, hidden), weight),
        Projection((count, inner.size, hidden), replace(weight, part=inner.shifted(size))),
        Projection((count, hidden, inner.size), down_weight),
    )
    return MixtureWeights(stem + "router.layer", router_has_bias=False, projections=projections)
