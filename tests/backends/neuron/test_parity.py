"""The parity suite. `pytest -m neuron` runs it on a chip; the `xla` lane runs it against the stand-in."""

import pytest

from nxd_generation import NeuronModelForCausalLM
from tests import adapters
from tests import encoder_decoders as seq2seq
from tests.backends.parity import SHAPES, assert_graphs_match_eager, assert_readouts_match_eager
from tests.drafters.cases import case
from tests.drafts import NO_GATE, counts, draft_model, expected_rounds
from tests.modeling.recurrent.cases import HYBRIDS, HalfRight, greedy
from tests.standin.chip import chip
from tests.tiny import (
    answers,
    build_model,
    compile_model,
    compiled,
    each_family,
    make_prompts,
    neuron_config,
    reference,
    run,
    tiny_model,
)

PROMPTS = make_prompts(1, 9, 20)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_every_graph_matches_eager(neuron, family):
    assert_graphs_match_eager(tiny_model(family), "neuron")


@pytest.mark.filterwarnings("ignore:The prompt and its budget")
@pytest.mark.parametrize(
    ("family", "degree", "on_device_sampling"), [("llama", 1, False), ("llama", 2, True), ("gpt2", 2, True)]
)
def test_generate_equals_transformers_and_the_seeded_cpu(neuron, family, degree, on_device_sampling):
    model = compile_model(
        tiny_model(family), "neuron", tp_degree=degree, on_device_sampling=on_device_sampling, **SHAPES
    )
    for side in ("left", "right"):
        assert answers(model, PROMPTS, side, max_new_tokens=99) == reference(tiny_model(family), PROMPTS, max_length=32)
    for options in (
        {"top_k": 0},
        {"top_k": 0, "top_p": 0.999, "temperature": 5.0},
        {"top_p": 0.7, "repetition_penalty": 0.5},
    ):
        options |= {"do_sample": True, "seed": 1, "max_new_tokens": 8, "output_logprobs": True}
        ours, expected = (run(each, PROMPTS, **options) for each in (model, compiled(family)))
        assert ours.answers == expected.answers and ours.logprobs.allclose(expected.logprobs, atol=1e-3)


@pytest.mark.parametrize("family", each_family(["mixtral", "gemma4_text"]))
def test_experts_and_sliding_windows_give_transformers_tokens(neuron, family):
    model = compile_model(tiny_model(family), "neuron", tp_degree=2, **SHAPES | {"cache_buckets": None})
    assert answers(model, PROMPTS, max_new_tokens=10) == reference(tiny_model(family), PROMPTS, max_new_tokens=10)


@pytest.mark.parametrize("family", each_family(HYBRIDS))
def test_recurrent_layers_survive_rejected_drafts_and_go_on_from_a_saved_state(neuron, family):
    shapes = SHAPES | {"cache_buckets": None, "prefill_buckets": [10], "speculation_length": 3}
    model = compile_model(tiny_model(family), "neuron", tp_degree=2, **shapes)
    expected = greedy(tiny_model(family), PROMPTS, 8)
    output = run(model, PROMPTS, max_new_tokens=8, drafter=HalfRight(PROMPTS, expected))
    assert output.answers == expected and 0 < output.stats.accepted_tokens < output.stats.drafted_tokens
    output = run(model, PROMPTS[2:], max_new_tokens=4, prefix_reuse=True)
    assert output.answers == [expected[2][:4]] and output.stats.reused_positions == 20 - 8


def test_a_hybrid_and_its_fused_hybrid_draft_match_eager_in_every_graph(neuron):
    fields = {"speculation_length": 3, "cache_buckets": None}
    assert_graphs_match_eager(tiny_model("granitemoehybrid"), "neuron", tiny_model("lfm2"), **fields)


def test_the_graphs_of_every_extra_match_eager_with_int8_weights(neuron):
    extras = {"token_masks": True, "prompt_scoring": True, "inputs_embeds": True}
    assert_graphs_match_eager(tiny_model(), "neuron", quantization="int8", cache_buckets=None, **extras)


def test_adapters_swap_in_an_exported_model_with_a_draft_and_compile_nothing(neuron, tmp_path):
    fields = SHAPES | {"cache_buckets": None, "speculation_length": 3, "max_loras": 2, "max_lora_rank": 8}
    model = adapters.load_all(export_and_load(tmp_path, tiny_model(), draft_model("perfect"), tp_degree=2, **fields))
    compiles = len(chip.compiles)
    for names in (["b", adapters.BASE, "a"], ["c", "b", adapters.BASE]):
        output = run(model, PROMPTS, adapter_names=names, max_new_tokens=8, **NO_GATE)
        assert output.answers == adapters.expected(names, PROMPTS) and output.stats.accepted_tokens > 0
    assert len(chip.compiles) == compiles


def test_the_sampler_takes_a_real_vocabulary(neuron):
    """Llama 3's, which gives each rank a width that is no power of 2."""
    source, prompts = build_model(vocab_size=128_256, num_hidden_layers=1), make_prompts(5)
    shapes = {"batch_size": 1, "sequence_length": 16}
    ours, eager = compile_model(source, "neuron", tp_degree=2, **shapes), compile_model(source, **shapes)
    assert answers(ours, prompts, max_new_tokens=3) == reference(source, prompts, max_new_tokens=3)
    options = {"do_sample": True, "top_k": 50, "seed": 0, "max_new_tokens": 3}
    assert answers(ours, prompts, **options) == answers(eager, prompts, **options)


def test_async_mode_gives_the_same_tokens(neuron):
    model = compile_model(tiny_model(), "neuron", tp_degree=2, async_mode=True, **SHAPES | {"cache_buckets": None})
    for options in ({"eos_token_id": list(range(3, 300, 9))}, {"do_sample": True, "top_k": 0, "top_p": 0.999}):
        options |= {"seed": 1, "max_new_tokens": 12}
        assert answers(model, PROMPTS, **options) == answers(compiled(), PROMPTS, **options)


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", "bfloat16"), ("llama", "float16"), ("granitemoehybrid", "bfloat16")]
)
def test_16_bit_arithmetic_stays_close(neuron, family, dtype):
    shapes = SHAPES | {"cache_buckets": None}
    model = compile_model(tiny_model(family), "neuron", tp_degree=2, torch_dtype=dtype, **shapes)
    ours, expected = (
        run(each, PROMPTS, max_new_tokens=1, output_logits=True).logits[0] for each in (model, compiled(family))
    )
    assert (ours - expected).abs().max() < 0.1 * expected.abs().max()


def test_activations_and_embeddings_equal_eager(neuron):
    assert_readouts_match_eager("neuron", tp_degree=2)


@pytest.mark.parametrize(("kind", "degree", "is_fused"), [("t5", 2, True), ("bart", 1, False), ("whisper", 2, False)])
def test_an_encoder_decoder_exports_loads_and_gives_transformers_tokens(neuron, tmp_path, kind, degree, is_fused):
    seq2seq.tiny(kind).save_pretrained(tmp_path / "target")
    config = neuron_config(tp_degree=degree, speculation_length=3 * is_fused, prefill_buckets=[4], **seq2seq.SHAPES)
    kind_of_model, draft = seq2seq.class_of(kind), seq2seq.tiny_draft(kind) if is_fused else None
    kind_of_model.export(tmp_path / "target", config, backend="neuron", draft_model=draft).save_pretrained(
        tmp_path / "m"
    )
    model = kind_of_model.from_pretrained(tmp_path / "m", backend="neuron", allow_compile=False)
    output = seq2seq.assert_equals_transformers(model, kind, ours_alone=NO_GATE if is_fused else {})
    assert bool(output.stats.accepted_tokens) == is_fused
    seq2seq.assert_equals_transformers(
        model, kind, max_new_tokens=4, num_beams=2, ours_alone={"num_assistant_tokens": 0}
    )


def export_and_load(folder, target, draft, **fields):
    target.save_pretrained(folder / "target")
    if draft is not None:
        draft.save_pretrained(folder / "draft")
    exported = NeuronModelForCausalLM.export(
        folder / "target", neuron_config(**fields), backend="neuron", draft_model=draft and folder / "draft"
    )
    exported.save_pretrained(folder / "saved")
    return NeuronModelForCausalLM.from_pretrained(folder / "saved", backend="neuron", allow_compile=False)


@pytest.mark.transformers5
def test_gemma_4_and_its_multi_token_predictor_export_load_and_accept_what_the_cpu_accepts(neuron, tmp_path):
    pair, shapes = case("multi-token"), SHAPES | {"speculation_length": 3, "cache_buckets": None}
    model = export_and_load(tmp_path, pair.target, pair.fused, tp_degree=2, **shapes)
    eager = compile_model(pair.target, "eager", pair.fused, **shapes)
    ours, expected = (run(each, PROMPTS, max_new_tokens=12, **NO_GATE) for each in (model, eager))
    assert ours.answers == reference(pair.target, PROMPTS, max_new_tokens=12)
    assert counts(ours) == counts(expected) and ours.stats.accepted_tokens > 0


@pytest.mark.parametrize(("is_fused", "degree"), [(False, 2), (True, 1), (True, 2)])
def test_speculation_exports_loads_and_accepts_what_the_cpu_accepts(neuron, tmp_path, is_fused, degree):
    draft, shapes = draft_model("partial"), SHAPES | {"speculation_length": 3, "cache_buckets": None}
    model = export_and_load(tmp_path, tiny_model(), draft if is_fused else None, tp_degree=degree, **shapes)
    eager = compile_model(tiny_model(), "eager", draft if is_fused else None, **shapes)
    greedy = run(model, PROMPTS, max_new_tokens=12, assistant_model=None if is_fused else draft, **NO_GATE)
    assert greedy.answers == reference(tiny_model(), PROMPTS, max_new_tokens=12)
    rows = [expected_rounds(draft, *row, k=3) for row in zip(PROMPTS, greedy.answers, strict=True)]
    assert greedy.stats.accepted_tokens == sum(accepted for _, _, accepted in rows) > 0
    for options in (
        {"fsd_threshold": 0.1},
        {"do_sample": True, "seed": 0},
        {"do_sample": True, "seed": 0, "output_scores": True},
    ):
        options |= {"max_new_tokens": 12, "assistant_model": None if is_fused else draft, **NO_GATE}
        ours, expected = (run(each, PROMPTS, **options) for each in (model, eager))
        assert (ours.answers, counts(ours)) == (expected.answers, counts(expected)) and ours.stats.accepted_tokens > 0
    if not is_fused:
        options = {
            "do_sample": True,
            "seed": 0,
            "repetition_penalty": 0.2,
            "prompt_lookup_num_tokens": 2,
            "max_new_tokens": 12,
        }
        ours, expected = (run(each, PROMPTS, **options) for each in (model, eager))
        assert (ours.answers, counts(ours)) == (expected.answers, counts(expected)) and ours.stats.accepted_tokens > 0
