from collections import Counter

import pytest

from nxd_generation.backends.xla.hlo import parse_hlo
from nxd_generation.backends.xla.rules import apply_rules
from nxd_generation.graphs.blueprint import Blueprint
from nxd_generation.modeling.checkpoint import ModelCheckpoint
from nxd_generation.tools.check import check_graphs
from tests import encoder_decoders as seq2seq
from tests.backends.parity import SHAPES, lower_graphs
from tests.tiny import each_family, neuron_config, tiny_model

pytestmark = pytest.mark.xla


def lowered(family, draft=None, **fields):
    config = neuron_config(**SHAPES | fields)
    blueprint = Blueprint(ModelCheckpoint(tiny_model(family)), config, draft and ModelCheckpoint(tiny_model(draft)))
    return dict(lower_graphs(blueprint))


@pytest.mark.parametrize(("dtype", "degree"), [("float32", 1), ("bfloat16", 2)])
@pytest.mark.parametrize("family", each_family())
def test_every_graph_is_neuron_shaped(family, dtype, degree):
    for shape, hlo in lowered(family, torch_dtype=dtype, tp_degree=degree).items():
        assert [str(finding) for finding in apply_rules(parse_hlo(hlo))] == [], shape.name
        assert not any(word in hlo for word in (" sort(", " while(", "<=", "f64"))
        assert shape.kind == "copy" or ("AwsNeuronTopK" in hlo and "AwsNeuronArgMax" in hlo)


def test_decode_slices_the_cache_and_only_prefill_gathers_it():
    for shape, hlo in lowered("llama").items():
        gathers = [i for i in parse_hlo(hlo) if i.opcode == "gather" and len(i.operands[0].dimensions) == 4]
        of_cache = [i for i in gathers if i.operands[0].dimensions[2:] == [str(shape.context), "8"]]
        assert len(of_cache) == (4 if shape.kind == "prefill" else 0)


@pytest.mark.parametrize(
    ("degree", "on_device_sampling", "all_reduces", "all_gathers"),
    # The embedding and two a layer; the sampler adds its reductions over the vocabulary.
    [(1, True, 0, 0), (2, False, 1 + 2 * 2, 0), (2, True, 1 + 2 * 2 + 2, 3)],
)
def test_the_number_of_collectives(degree, on_device_sampling, all_reduces, all_gathers):
    for hlo in lowered(
        "llama", tp_degree=degree, on_device_sampling=on_device_sampling, batch_size=1, batch_buckets=None
    ).values():
        opcodes = Counter(instruction.opcode for instruction in parse_hlo(hlo))
        assert (opcodes["all-reduce"], opcodes["all-gather"]) == (all_reduces, all_gathers)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("draft", "kinds"), [(None, {"verify"}), ("gpt2", {"fused", "draft_prefill"})])
def test_the_speculative_graphs_are_neuron_shaped(draft, kinds, dtype, degree):
    graphs = lowered("llama", draft, speculation_length=5, torch_dtype=dtype, tp_degree=degree)
    assert {shape.kind for shape in graphs} == {"first_packed", "first_prefill", "prefill", "decode", "copy", *kinds}
    for shape, hlo in graphs.items():
        assert [str(finding) for finding in apply_rules(parse_hlo(hlo))] == [], shape.name


@pytest.mark.parametrize(("dtype", "degree"), [("float32", 1), ("bfloat16", 2)])
@pytest.mark.parametrize("kind", [*seq2seq.KINDS, "llama"])
def test_encoders_activations_and_embeddings_pass_check_near_their_least(kind, dtype, degree):
    fields = {"torch_dtype": dtype, "tp_degree": degree, "output_hidden_states": True, "output_attentions": True}
    checkpoint = ModelCheckpoint(tiny_model(kind))
    if kind == "llama":
        blueprint, kinds = Blueprint(checkpoint, neuron_config(embeddings=True, **fields)), {"embed"}
    else:
        blueprint = Blueprint(checkpoint, neuron_config(speculation_length=3, **fields), checkpoint)
        kinds = {"encode", "draft_encode", "fused"}
    reports = {report.name.rsplit("_", 3)[0]: report for report in check_graphs(blueprint)}
    assert kinds < reports.keys() and [report.problems for report in reports.values()] == [[]] * len(reports)
    for name in {"decode", "encode", "embed"} & reports.keys():
        counted, least = reports[name].counted, reports[name].least
        assert least.layer_collectives == counted.layer_collectives or name == "encode", name
        assert least.flops <= counted.flops < 2 * least.flops or name == "decode", name
