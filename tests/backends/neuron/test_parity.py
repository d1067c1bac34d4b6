"""The parity suite. `pytest -m neuron` runs it on a chip; the `xla` lane runs it against the stand-in."""

import pytest

from tests.backends.parity import SHAPES, assert_graphs_match_eager
from tests.drafts import NO_GATE, counts, draft_model
from tests.tiny import answers, compile_model, compiled, make_prompts, reference, run, tiny_model

PROMPTS = make_prompts(1, 9, 20)


@pytest.fixture(
    params=[pytest.param("stand-in", marks=pytest.mark.xla), pytest.param("chip", marks=pytest.mark.neuron)]
)
def neuron(request):
    if request.param == "stand-in":
        request.getfixturevalue("machine").install_sdk().plug_in()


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


def test_async_mode_gives_the_same_tokens(neuron):
    model = compile_model(tiny_model(), "neuron", tp_degree=2, async_mode=True, **SHAPES | {"cache_buckets": None})
    for options in ({"eos_token_id": list(range(3, 300, 9))}, {"do_sample": True, "top_k": 0, "top_p": 0.999}):
        options |= {"seed": 1, "max_new_tokens": 12}
        assert answers(model, PROMPTS, **options) == answers(compiled(), PROMPTS, **options)


def test_bfloat16_stays_close(neuron):
    model = compile_model(tiny_model(), "neuron", tp_degree=2, torch_dtype="bfloat16", **SHAPES)
    ours, expected = (
        run(each, PROMPTS, max_new_tokens=1, output_logits=True).logits[0] for each in (model, compiled())
    )
    assert (ours - expected).abs().max() < 0.1 * expected.abs().max()


@pytest.mark.parametrize(("is_fused", "degree"), [(False, 1), (False, 2), (True, 1), (True, 2)])
def test_speculation_accepts_what_the_cpu_accepts(neuron, is_fused, degree):
    draft, shapes = draft_model("partial"), SHAPES | {"speculation_length": 3, "cache_buckets": None}
    model = compile_model(tiny_model(), "neuron", draft if is_fused else None, tp_degree=degree, **shapes)
    eager = compile_model(tiny_model(), "eager", draft if is_fused else None, **shapes)
    for options in (
        {},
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
