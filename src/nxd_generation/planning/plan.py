"""A model's needs on Neuron, from its config alone. Weights and state are exact; all else is an estimate."""

import dataclasses
from dataclasses import dataclass

from ..graphs.blueprint import Blueprint
from ..graphs.module import Graphs
from ..graphs.shapes import GraphShape
from ..messages import logger
from ..modeling.attention import CachedAttention
from ..modeling.decoder import Decoder
from ..modeling.layers import Linear, stored_type
from ..ops import Ops
from .host import logical_core_size
from .instances import GIB, INSTANCES, chip_of, resolve_instance

MICROCODE_BYTES = 96 * 10**6  # on each physical core, by AWS's account
# AWS gives no figures for these two, and none has been measured here.
GRAPH_BYTES = 64 * 2**20  # code, constants and DMA rings of one loaded graph
COMPILER_BYTES = 6 * GIB  # one neuronx-cc process


@dataclass(frozen=True)
class Plan:
    """Byte counts are for one logical core."""

    instance: str
    degree: int
    cores: int
    shapes: list[GraphShape]
    weight_bytes: int
    state_bytes: int
    working_bytes: int
    core_bytes: int
    tokens_per_second_bound: dict[int, float]  # for one row, by cache bucket

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.state_bytes + self.working_bytes

    @property
    def fits(self) -> bool:
        return self.degree <= self.cores and self.total_bytes <= self.core_bytes

    @property
    def tracing_bytes(self) -> int:
        """Host memory: rank 0's module, and torch-xla's copy of it."""
        return 2 * (self.weight_bytes + self.state_bytes)

    def parallel_compiles(self, host_bytes: int, host_cpus: int) -> int:
        return max(1, min((host_bytes - self.tracing_bytes) // COMPILER_BYTES, host_cpus, len(self.shapes)))


def make_plan(blueprint: Blueprint, target: str) -> Plan:
    config, instance = blueprint.config, resolve_instance(target)
    chip, lnc = chip_of(instance), logical_core_size(instance)
    graphs = Graphs(blueprint, Ops(config.tp_degree), config.torch_dtype)
    shapes = blueprint.plan_graphs()
    activations = max(_activation_bytes(graphs.target, shape) for shape in shapes)
    decodes = [shape for shape in shapes if shape.kind == "decode" and shape.batch == config.batch_size]
    return Plan(
        instance=instance,
        degree=config.tp_degree,
        cores=INSTANCES[instance].devices * chip.cores // lnc,
        shapes=shapes,
        weight_bytes=graphs.weight_bytes(),
        state_bytes=graphs.state_bytes(),
        working_bytes=activations + lnc * MICROCODE_BYTES + len(shapes) * GRAPH_BYTES,
        core_bytes=lnc * chip.core_bytes,
        tokens_per_second_bound={
            shape.context: lnc * chip.core_bandwidth / _bytes_read(graphs.target, shape) for shape in decodes
        },
    )


def _activation_bytes(decoder: Decoder, shape: GraphShape) -> int:
    """A few float32 copies of the largest tensors: attention scores, the MLP's inside, and the logits."""
    linears = [module for module in decoder.modules() if isinstance(module, Linear)]
    widest = max(module.out_features for module in linears)
    steps = 1 if shape.is_prefill else shape.width
    per_row = shape.width * (2 * decoder.heads * shape.context + 4 * widest) + 12 * steps * decoder.vocab_width
    return 4 * shape.batch * per_row


def _bytes_read(decoder: Decoder, shape: GraphShape) -> int:
    """What one decode step has to read: every matrix that it multiplies by, and its bucket of the cache."""
    weights = decoder.vocab_width * decoder.config.hidden_size
    weights += sum(module.weight.numel() for module in decoder.modules() if isinstance(module, Linear))
    caches = (module.keys for module in decoder.modules() if isinstance(module, CachedAttention))
    cached = sum(2 * keys[: shape.batch, :, : shape.context].numel() for keys in caches)
    return (
        weights * stored_type(decoder.model.get_submodule(decoder.family.embedding).weight, decoder.dtype).itemsize
        + cached * decoder.dtype.itemsize
    )


def fitting_degrees(blueprint: Blueprint, target: str) -> list[int]:
    """Those of the instance's degrees at which the model fits."""
    degrees = INSTANCES[resolve_instance(target)].degrees
    configs = (dataclasses.replace(blueprint.config, tp_degree=degree, local_ranks_size=None) for degree in degrees)
    return [c.tp_degree for c in configs if make_plan(dataclasses.replace(blueprint, config=c), target).fits]


def check_fit(blueprint: Blueprint, target: str) -> Plan:
    plan = make_plan(blueprint, target)
    if not plan.fits:
        degrees = ", ".join(map(str, fitting_degrees(blueprint, target)))
        cure = f"Set `tp_degree` to one of {degrees}" if degrees else "Choose a larger instance"
        if plan.degree > plan.cores:
            raise ValueError(f"`tp_degree` is {plan.degree}, but {plan.instance} has {plan.cores} cores. {cure}.")
        raise ValueError(
            f"The model does not fit {plan.instance} at `tp_degree={plan.degree}`: each core would need about "
            f"{plan.total_bytes / GIB:.1f} of its {plan.core_bytes / GIB:.0f} GiB. "
            f"{cure}, or lower `batch_size` or `sequence_length`."
        )
    listed = INSTANCES[plan.instance].degrees
    if plan.degree not in listed:
        logger.warning("AWS lists the degrees %s for %s; %d may not run.", listed, plan.instance, plan.degree)
    return plan
