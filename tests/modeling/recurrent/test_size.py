"""What the graphs of published hybrids cost, against a dense model of the same depth. Only shapes are needed."""

import pytest
from transformers import AutoConfig

from nxd_generation.graphs.blueprint import Blueprint
from nxd_generation.graphs.decode import DecodeGraph, VerifyGraph
from nxd_generation.graphs.prefill import FirstPrefillGraph, PrefillGraph
from nxd_generation.modeling.checkpoint import ConfigOnly
from nxd_generation.planning.footprint import Footprint
from nxd_generation.tools.check import check_graphs
from tests.tiny import each_family, neuron_config

SHARED = {"hidden_size": 2048, "num_attention_heads": 16, "vocab_size": 4096, "max_position_embeddings": 4096}
DELTA_NET = {"num_hidden_layers": 4, "num_key_value_heads": 2}  # three recurrent layers to one that attends
# Each has one period of its published pattern of layers. Other sizes are transformers' defaults.
MODELS = {
    "qwen3_next": DELTA_NET,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET,
    "granitemoehybrid": {
        "num_hidden_layers": 10,
        "layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 4,
        "num_key_value_heads": 4,
        "intermediate_size": 512,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "mamba_n_heads": 64,
        "mamba_d_state": 128,
    },
    "lfm2": {"num_hidden_layers": 3, "full_attn_idxs": [2]},
}
GRAPHS = [DecodeGraph(4, 1, 1024), VerifyGraph(4, 5, 1024), PrefillGraph(1, 512, 1024), FirstPrefillGraph(1, 512, 512)]


def outline(family, settings=None, **fields):
    config = AutoConfig.for_model(family, **SHARED | (settings or MODELS[family]))
    shapes = {"sequence_length": 1024, "tp_degree": 2, "torch_dtype": "bfloat16", "on_device_sampling": False}
    return Blueprint(ConfigOnly(config), neuron_config(**shapes | fields))


@pytest.mark.xla
@pytest.mark.parametrize("family", each_family(MODELS))
def test_no_graph_has_more_than_3_times_the_operations_of_a_dense_model(family):
    """Without the sampler, which both would share."""
    depth = {"num_hidden_layers": MODELS[family]["num_hidden_layers"], "num_key_value_heads": 2}
    hybrid = check_graphs(outline(family, speculation_length=5), GRAPHS)
    dense = check_graphs(outline("llama", depth, speculation_length=5), GRAPHS)
    for ours, theirs in zip(hybrid, dense, strict=True):
        print(f"{family} {ours.name}: {ours.counted.operations / theirs.counted.operations:.2f}")
        assert ours.problems == [] and ours.counted.operations <= 3 * theirs.counted.operations, ours.name


@pytest.mark.xla
def test_a_decode_step_moves_the_same_however_many_snapshots_a_slot_has():
    few, many = (next(check_graphs(outline("qwen3_next", speculation_length=k), GRAPHS[:1])).counted for k in (0, 8))
    assert (few.cache_read, few.written) == (many.cache_read, many.written)


@pytest.mark.parametrize(("fields", "snapshots"), [({}, 3), ({"speculation_length": 5}, 7)])
def test_a_plan_counts_the_state(fields, snapshots):
    footprint = Footprint(outline("qwen3_next", {"num_experts": 4, "num_experts_per_tok": 2} | DELTA_NET, **fields))
    state = 3 * 4 * (16 * 128 * 128 + 3 * 4096)  # a rank's heads and channels, in float32
    cache = 2 * 2 * (1024 + 32) * 256
    assert footprint.slot_bytes == snapshots * state + cache + 8
    assert footprint.decode_bytes(1, 0) >= 2 * state
