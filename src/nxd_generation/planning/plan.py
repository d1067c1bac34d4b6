"""A model's needs on Neuron, from its config alone. Weights and state are exact; all else is an estimate."""

import bisect
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from ..graphs.base import Graph
from ..graphs.blueprint import Blueprint
from ..graphs.decode import DecodeGraph
from ..graphs.table import plan_graphs
from ..messages import logger
from .footprint import Footprint
from .host import logical_core_size
from .instances import GIB, INSTANCES, chip_of, resolve_instance

MICROCODE_BYTES = 96 * 10**6  # on each physical core, by AWS's account
# AWS gives no figures for these two, and none has been measured here.
GRAPH_BYTES = 64 * 2**20  # code, constants and DMA rings of one loaded graph
COMPILER_BYTES = 6 * GIB  # one neuronx-cc process


@dataclass(frozen=True)
class Plan:
    """What a model needs on one instance type. Byte counts are for one logical core."""

    instance: str
    degree: int
    cores: int
    batch_size: int
    graphs: list[Graph]
    weight_bytes: int
    state_bytes: int
    working_bytes: int
    core_bytes: int
    tokens_per_second_bound: dict[int, float]  # for one row, by cache bucket
    copies_tied_head: bool = False

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.state_bytes + self.working_bytes

    @property
    def fits(self) -> bool:
        return self.degree <= self.cores and self.total_bytes <= self.core_bytes

    @property
    def copies(self) -> int:
        """How many such models the instance runs side by side, each in a process of its own."""
        return self.cores // self.degree

    @property
    def tracing_bytes(self) -> int:
        """Host memory: rank 0's module, and torch-xla's copy of it."""
        return 2 * (self.weight_bytes + self.state_bytes)

    def parallel_compiles(self, host_bytes: int, host_cpus: int) -> int:
        return max(1, min((host_bytes - self.tracing_bytes) // COMPILER_BYTES, host_cpus, len(self.graphs)))


def make_plan(blueprint: Blueprint, target: str) -> Plan:
    return plan_slots(Footprint(blueprint), target, blueprint.config.batch_size)


def plan_slots(footprint: Footprint, target: str, slots: int) -> Plan:
    """The plan for that model with `slots` as its `batch_size`."""
    config = footprint.blueprint.config
    buckets = [size for size in config.batch_buckets or () if size <= slots]
    config = dataclasses.replace(config, batch_size=slots, max_batch_size=None, batch_buckets=buckets or None)
    graphs = plan_graphs(dataclasses.replace(footprint.blueprint, config=config))
    activations = max(map(footprint.activation_bytes, graphs))
    contexts = [graph.context for graph in graphs if isinstance(graph, DecodeGraph) and graph.batch == slots]

    instance = resolve_instance(target)
    chip = chip_of(instance)
    lnc = logical_core_size(instance)
    plan = Plan(
        instance=instance,
        degree=config.tp_degree,
        cores=INSTANCES[instance].devices * chip.cores // lnc,
        batch_size=slots,
        graphs=graphs,
        weight_bytes=footprint.weight_bytes,
        state_bytes=slots * footprint.slot_bytes,
        working_bytes=activations + lnc * MICROCODE_BYTES + len(graphs) * GRAPH_BYTES,
        core_bytes=lnc * chip.core_bytes,
        tokens_per_second_bound={
            context: lnc * chip.core_bandwidth / footprint.decode_bytes(slots, context) for context in contexts
        },
    )
    if not footprint.tied_head_bytes or not optimises_layout(footprint.blueprint, instance):
        return plan
    weight_bytes = plan.weight_bytes + footprint.tied_head_bytes
    with_copy = dataclasses.replace(plan, weight_bytes=weight_bytes, copies_tied_head=True)
    return with_copy if with_copy.fits else plan


def optimises_layout(blueprint: Blueprint, target: str) -> bool:
    """By default only where AWS's own models show it to work.

    The SDK compiles its layout graph for one physical core, with unknown effect on a pair of them. And it rewrites
    every graph for the layout of decoding, which shares almost no weight with an encoder or a tower. Adapters are
    written to their tables as those were traced.
    """
    wanted = blueprint.config.optimize_weight_layout
    if wanted is not None:
        return wanted
    has_encoder = blueprint.encoder_length or blueprint.vision is not None
    return logical_core_size(target) == 1 and not has_encoder and not blueprint.config.max_loras


def as_planned(blueprint: Blueprint, target: str) -> Blueprint:
    """The model as it is built for `target`."""
    return dataclasses.replace(blueprint, copies_tied_head=make_plan(blueprint, target).copies_tied_head)


def most_slots(footprint: Footprint, target: str) -> int:
    """The largest `batch_size` that fits, or 0."""
    one_slot = plan_slots(footprint, target, 1)
    if not one_slot.fits:
        return 0
    sizes = range(1, one_slot.core_bytes // footprint.slot_bytes + 1)
    return bisect.bisect_left(sizes, True, key=lambda slots: not plan_slots(footprint, target, slots).fits)


def footprints(blueprint: Blueprint, degrees: Iterable[int]) -> dict[int, Footprint]:
    """By degree, for those at which the model can be split."""
    found = {}
    for degree in degrees:
        config = dataclasses.replace(blueprint.config, tp_degree=degree, local_ranks_size=None)
        try:
            found[degree] = Footprint(dataclasses.replace(blueprint, config=config))
        except ValueError:
            if degree in (1, blueprint.config.tp_degree):
                raise
    return found


def fitting_degrees(blueprint: Blueprint, target: str) -> list[int]:
    """Those of the instance's degrees at which the model fits."""
    by_degree = footprints(blueprint, INSTANCES[resolve_instance(target)].degrees)
    slots = blueprint.config.batch_size
    return [degree for degree, footprint in by_degree.items() if plan_slots(footprint, target, slots).fits]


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
