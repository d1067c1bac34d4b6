"""`nxd-generation check`"""

import os
from argparse import Namespace
from collections import Counter

from ..backends.neuron.backend import NeuronBackend
from ..backends.xla.hlo import parse_hlo
from ..backends.xla.rules import apply_rules
from ..planning.plan import check_fit
from .loading import outline


def run(args: Namespace) -> int:
    blueprint = outline(args)
    config, errors = blueprint.config, 0
    backend = NeuronBackend(blueprint) if args.compile else None
    os.environ["PJRT_DEVICE"] = "CPU"  # lowering must not claim the chip
    from ..backends.xla.lowering import lower_graphs

    for shape, hlo in lower_graphs(blueprint, blueprint.plan_graphs()):
        instructions = parse_hlo(hlo)
        findings, opcodes = apply_rules(instructions), Counter(instruction.opcode for instruction in instructions)
        errors += sum(finding.rule.is_error for finding in findings)
        collectives = f"{opcodes['all-reduce']} all-reduce, {opcodes['all-gather']} all-gather"
        print(f"{shape.name}: {len(instructions)} operations, {collectives}{'' if findings else ': ok'}", flush=True)
        for finding in findings:
            print(f"{shape.name}: {finding}")
    try:
        check_fit(blueprint, config.target or "trn1")
    except ValueError as error:
        print(f"error [fit] {error}")
        errors += 1

    if errors:
        print(f"{errors} error(s).")
    elif backend is None:
        print("No known rule is broken. Only the compiler can prove that a graph compiles: see --compile.")
    else:
        backend.compile()
        print(f"neuronx-cc has compiled every graph for {backend.target}.")
    return 1 if errors else 0
