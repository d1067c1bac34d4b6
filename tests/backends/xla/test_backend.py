import os

import pytest

from tests import encoder_decoders as seq2seq
from tests.backends.parity import SHAPES, assert_graphs_match_eager, assert_readouts_match_eager
from tests.drafts import draft_model
from tests.modeling.recurrent.cases import HYBRIDS, assert_greedy
from tests.tiny import answers, compile_model, each_family, make_prompts, reference, tiny_model

pytestmark = pytest.mark.xla


@pytest.mark.parametrize(("family", "fields"), [("llama", {}), ("gpt2", {}), ("qwen3", {"on_device_sampling": False})])
def test_every_graph_matches_eager_in_neurons_tracing_mode(family, fields):
    assert_graphs_match_eager(tiny_model(family), "xla", **fields)
    assert os.environ["XLA_DISABLE_FUNCTIONALIZATION"] == "1"


def test_the_cache_stays_on_the_device_and_nothing_compiles_or_falls_back():
    model, prompts = compile_model(tiny_model(), "xla", async_mode=True, **SHAPES), make_prompts(1, 9, 20)
    from torch_xla.debug import metrics

    metrics.clear_all()
    assert answers(model, prompts, max_new_tokens=12) == reference(tiny_model(), prompts, max_new_tokens=12)
    calls = 1 + 2 + 3 + 11
    assert metrics.metric_data("ExecuteTime")[0] == calls
    moved = metrics.metric_data("InboundData")[1] + metrics.metric_data("OutboundData")[1]
    assert moved < calls * 3 * 1024
    answers(model, prompts, max_new_tokens=5, do_sample=True, temperature=0.5, output_scores=True)
    assert metrics.metric_data("CompileTime") is None
    assert metrics.executed_fallback_ops() == []


@pytest.mark.parametrize("draft", [None, "partial"])
def test_the_speculative_graphs_match_eager(draft):
    assert_graphs_match_eager(
        tiny_model(), "xla", draft and draft_model(draft), speculation_length=3, cache_buckets=None
    )


@pytest.mark.parametrize("family", ["gpt_neox", "phi3", "gpt_oss", "gemma2"])
def test_families_that_split_route_or_cap_match_eager(family):
    """The sequence is longer than a sliding window's ring."""
    fields = {"sequence_length": 70, "cache_buckets": None, "on_device_sampling": False, "inputs_embeds": True}
    assert_graphs_match_eager(tiny_model(family), "xla", **fields)


@pytest.mark.parametrize("family", each_family(HYBRIDS))
def test_recurrent_layers_give_transformers_tokens_over_several_blocks(family):
    shapes = {"batch_size": 1, "sequence_length": 200, "prefill_buckets": [140], "on_device_sampling": False}
    model, prompts = compile_model(tiny_model(family), "xla", **shapes), make_prompts(190)
    assert_greedy(tiny_model(family), prompts, answers(model, prompts, max_new_tokens=6))


@pytest.mark.parametrize("kind", seq2seq.KINDS)
def test_an_encoder_decoder_gives_transformers_tokens(kind):
    model = seq2seq.compile_tiny(kind, "xla", encoder_buckets=None, on_device_sampling=False)
    seq2seq.assert_equals_transformers(model, kind, max_new_tokens=8)
    seq2seq.assert_equals_transformers(model, kind, max_new_tokens=4, num_beams=2)


def test_activations_and_embeddings_equal_eager():
    assert_readouts_match_eager("xla")
