"""The counts of whole graphs, against PyTorch's own count and against the least, which comes from the shapes."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from nxd_generation.backends.signature import Signature
from nxd_generation.graphs.blueprint import Blueprint
from nxd_generation.graphs.decode import DecodeGraph, VerifyGraph
from nxd_generation.graphs.fused import FusedGraph
from nxd_generation.graphs.model import StaticModel
from nxd_generation.graphs.prefill import PrefillGraph
from nxd_generation.graphs.table import plan_graphs
from nxd_generation.loading.eagle import read_head_config
from nxd_generation.modeling.checkpoint import ConfigOnly, ModelCheckpoint
from nxd_generation.ops import Ops
from nxd_generation.tools.check import check_graphs
from tests.drafters.cases import build_predictor
from tests.eagle import predictable_folder
from tests.tiny import build_model, each_family, neuron_config, tiny_model

pytestmark = pytest.mark.xla


def outline(family="llama", draft=None, **fields):
    shapes = {"batch_size": 2, "sequence_length": 64, "prefill_buckets": [16], "cache_buckets": [64]}
    config = neuron_config(**shapes | {"batch_buckets": [2], "on_device_sampling": True} | fields)
    return Blueprint(ModelCheckpoint(tiny_model(family)), config, draft and ModelCheckpoint(draft))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_flops_are_those_that_pytorch_counts(family):
    blueprint = outline(family)
    model = StaticModel(blueprint, Ops(), torch.float32)
    model.load_weights(blueprint)
    model.allocate_state()
    for graph, report in zip(plan_graphs(blueprint), check_graphs(blueprint), strict=True):
        signature = Signature(graph, blueprint)
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            signature.call(model, signature.example_inputs())
        assert report.counted.flops == counter.get_total_flops(), graph.name


@pytest.mark.parametrize("family", each_family())
def test_no_count_is_below_the_least(family):
    (report,) = check_graphs(outline(family, tp_degree=2, batch_size=1, batch_buckets=[1]), [DecodeGraph(1, 1, 64)])
    counted, least = report.counted, report.least
    assert [name for name, value in vars(counted).items() if value < getattr(least, name)] == []
    assert counted.layer_collectives == least.layer_collectives


def assert_the_least_follows_every_graph(**fields):
    assert_the_least_follows(check_graphs(outline(tp_degree=2, speculation_length=3, **fields)))


def assert_the_least_follows(reports):
    for report in reports:
        counted, least = report.counted, report.least
        assert [name for name, value in vars(counted).items() if value < getattr(least, name)] == [], report.name
        assert counted.weights_read <= 1.1 * least.weights_read, report.name
        assert counted.layer_collectives == least.layer_collectives, report.name


def test_the_least_of_a_quantised_model_with_a_draft():
    assert_the_least_follows_every_graph(draft=tiny_model("gpt2"), quantization="int8")


def test_the_least_of_early_exit_and_scoring():
    assert_the_least_follows_every_graph(assistant_early_exit=1, prompt_scoring=True)


@pytest.mark.transformers5
def test_the_least_of_a_multi_token_predictor():
    assert_the_least_follows_every_graph(family="gemma4_text", draft=build_predictor())


def test_an_eagle_head_is_counted_and_leaves_no_graph_3_times_as_large():
    deeper = ModelCheckpoint(build_model(num_hidden_layers=8))
    plain = replace(outline(tp_degree=2, speculation_length=5), checkpoint=deeper)
    head = ConfigOnly(read_head_config(predictable_folder()))
    graphs = [FusedGraph(2, 5, 64), PrefillGraph(1, 16, 64)]
    reports = list(check_graphs(replace(plain, draft=head), graphs))
    assert_the_least_follows(reports)
    for ours, alone in zip(reports, check_graphs(plain, [VerifyGraph(2, 5, 64), graphs[1]]), strict=True):
        assert ours.counted.operations <= 3 * alone.counted.operations, ours.name


def test_the_tables_of_adapters_break_no_rule_and_are_counted():
    plain, adapted = (list(check_graphs(outline(tp_degree=2, max_loras=count))) for count in (0, 2))
    assert [report.findings for report in adapted] == [[]] * len(plain)
    extra = adapted[0].counted.weights_read - plain[0].counted.weights_read
    assert extra == adapted[0].least.weights_read - plain[0].least.weights_read > 0
    assert adapted[0].counted.layer_collectives == plain[0].counted.layer_collectives
