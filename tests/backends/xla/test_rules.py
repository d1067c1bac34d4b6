"""Each rule has a graph that breaks it: lowered from PyTorch where torch-xla can emit it, else written as HLO."""

import pytest
import torch

from nxd_generation.backends.xla.hlo import parse_hlo
from nxd_generation.backends.xla.rules import RULES, apply_rules


def neuron_topk(x):
    from nxd_generation.backends.xla.lowering import LoweringOps

    return LoweringOps().topk(x, 2)[0]


def all_reduce(x):
    from nxd_generation.backends.xla.lowering import LoweringOps

    return LoweringOps(2).all_reduce(x)


# Functions of a float32 (4, 4) and an int32 (4, 4).
LOWERED = {
    "sort": lambda x, i: torch.topk(x, 2).values,
    "unknown-opcode": lambda x, i: torch.triangular_solve(x, x)[0],
    "integer-topk": lambda x, i: neuron_topk(i),
    "float64": lambda x, i: (x.double() * 2).float(),
    "complex": lambda x, i: x.to(torch.complex64),
    "int64-edge": lambda x, i: i.long(),
    "int64-constant": lambda x, i: i.long().clamp(min=0).int(),
    "integer-dot": lambda x, i: i @ i,
    "integer-collective": lambda x, i: all_reduce(i),
    "integer-scatter": lambda x, i: i.index_put((i[0].long(),), i, accumulate=True),
    "int64-power": lambda x, i: (i.long() ** i.long()).int(),
    "index-range": lambda x, i: torch.nn.functional.embedding(torch.arange(9, device=x.device), x),
    "rng": lambda x, i: torch.rand_like(x),
    "variadic-reduce": lambda x, i: x.argmax(-1).int(),
    "long-window": lambda x, i: x.cumsum(-1),
    "infinite-mask": lambda x, i: torch.where(i > 0, x, torch.full_like(x, -torch.inf)),
}
WRITTEN = {
    "dynamic-shape": "f32[<=4] set-dimension-size(f32[4] %x, s32[] %n), dimensions={0}",
    "control-flow": "f32[4] while(f32[4] %x), condition=%more, body=%step",
    "host-transfer": "f32[4] reduce-precision(f32[4] %x), exponent_bits=5, mantissa_bits=10",
    "unknown-custom-call": 'f32[4] custom-call(f32[4] %x), custom_call_target="Cholesky"',
    "narrow-float": "f8e4m3fnuz[4] convert(f32[4] %x)",
    "shift-width": "s8[] shift-right-arithmetic(s8[] %b, s8[] %b)",
    "window-form": "f32[2] reduce-window(f32[4] %x, f32[] %z), window={size=2 rhs_dilate=2}, to_apply=%add",
    "rng-algorithm": "(u32[2], u32[4]) rng-bit-generator(u32[2] %s), algorithm=rng_three_fry",
}
HLO = """HloModule example

ENTRY %main (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  %n = s32[] constant(2)
  %b = s8[] constant(1)
  %z = f32[] constant(0)
  %s = u32[2]{0} constant({1, 2})
  ROOT %result = {}
}
"""


def findings(hlo):
    return {finding.rule.name: str(finding) for finding in apply_rules(parse_hlo(hlo))}


def test_every_rule_has_a_case():
    assert sorted([*LOWERED, *WRITTEN]) == sorted(rule.name for rule in RULES)


@pytest.mark.xla
@pytest.mark.filterwarnings("ignore:torch.triangular_solve")
@pytest.mark.parametrize("rule", LOWERED)
def test_a_lowered_graph_breaks_the_rule(rule):
    from nxd_generation.backends.xla.lowering import lower

    module = torch.nn.Module()
    module.forward = lambda x, i: [LOWERED[rule](x, i)]
    assert rule in findings(lower(module, [torch.ones(4, 4), torch.ones(4, 4, dtype=torch.int32)]))


@pytest.mark.parametrize("rule", WRITTEN)
def test_a_written_graph_breaks_that_rule_alone(rule):
    found = findings(HLO.replace("{}", WRITTEN[rule]))
    assert list(found) == [rule] and found[rule].startswith(f"error [{rule}]") and "%result: " in found[rule]


def test_a_clean_graph_passes_and_other_text_does_not():
    assert findings(HLO.replace("{}", "f32[4]{0} add(f32[4]{0} %x, f32[4]{0} %x)")) == {}
    with pytest.raises(ValueError, match="not HLO"):
        parse_hlo("nothing")
