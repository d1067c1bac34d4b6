"""`nxd-generation plan`"""

import json
from argparse import Namespace
from typing import Any

from ..planning.instances import GIB, INSTANCES
from ..planning.plan import COMPILER_BYTES, fitting_degrees, make_plan
from .loading import outline


def run(args: Namespace) -> int:
    blueprint = outline(args)
    config = blueprint.config
    if config.target is None:
        raise ValueError(f"Name the instance with --instance_type: one of {', '.join(INSTANCES)}.")
    plan = make_plan(blueprint, config.target)
    instance = INSTANCES[plan.instance]
    workers = plan.parallel_compiles(instance.host_bytes, instance.host_cpus)
    report = {
        "model": args.model,
        "instance_type": plan.instance,
        "cores": plan.cores,
        **{name: config.to_dict()[name] for name in ("tp_degree", "batch_size", "sequence_length", "torch_dtype")},
        "graphs": [shape.name for shape in plan.shapes],
        "weight_bytes": plan.weight_bytes,
        "state_bytes": plan.state_bytes,
        "estimated_working_bytes": plan.working_bytes,
        "core_bytes": plan.core_bytes,
        "parallel_compiles": workers,
        "estimated_host_bytes": plan.tracing_bytes + workers * COMPILER_BYTES,
        "host_bytes": instance.host_bytes,
        "listed_degrees": instance.degrees,
        "fitting_degrees": fitting_degrees(blueprint, plan.instance),
        "tokens_per_second_bound": plan.tokens_per_second_bound,
        "fits": plan.fits,
    }
    print(json.dumps(report, indent=2) if args.json else _describe(report))
    return 0 if plan.fits else 1


def _describe(report: dict[str, Any]) -> str:
    gib = {name: value / GIB for name, value in report.items() if name.endswith("_bytes")}
    total = gib["weight_bytes"] + gib["state_bytes"] + gib["estimated_working_bytes"]
    bounds = ", ".join(
        f"{rate:.0f} up to {context} tokens" for context, rate in report["tokens_per_second_bound"].items()
    )
    title = "{model} on {instance_type} ({cores} cores): "
    title += "tp_degree {tp_degree}, {batch_size} x {sequence_length} tokens, {torch_dtype}"
    cure = "; export on a larger host" if gib["estimated_host_bytes"] > gib["host_bytes"] else ""
    return "\n".join(
        [
            title.format(**report),
            f"{len(report['graphs'])} graphs (batch, width, context):",
            *(f"  {name}" for name in report["graphs"]),
            "Memory on each core, GiB:",
            f"  weights            {gib['weight_bytes']:8.2f}",
            f"  cache              {gib['state_bytes']:8.2f}",
            f"  working (estimate) {gib['estimated_working_bytes']:8.2f}",
            f"  total              {total:8.2f} of {gib['core_bytes']:.0f}",
            f"Compiling on it (estimate): {report['parallel_compiles']} at a time, "
            f"in {gib['estimated_host_bytes']:.0f} "
            f"of {gib['host_bytes']:.0f} GiB of host memory{cure}",
            f"Degrees that AWS lists: {_join(report['listed_degrees'])}; that fit: {_join(report['fitting_degrees'])}",
            f"Bandwidth bound on tokens/s a row without speculation (a bound, not a forecast): {bounds}",
            _verdict(report),
        ]
    )


def _verdict(report: dict[str, Any]) -> str:
    if not report["fits"]:
        return f"It does not fit: too {'few cores' if report['tp_degree'] > report['cores'] else 'little memory'}."
    is_listed = report["tp_degree"] in report["listed_degrees"]
    return "It fits." if is_listed else "It fits, but AWS does not list this degree, and it may not run."


def _join(degrees: Any) -> str:
    return ", ".join(map(str, degrees)) or "none"
