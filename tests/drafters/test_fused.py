import pytest

from nxd_generation import NeuronModelForCausalLM
from tests.backends.parity import assert_graphs_match_eager
from tests.drafts import NO_GATE, K, counts, draft_model, fuse, pair
from tests.tiny import build_model, compile_model, make_prompts, reference, run, tiny_model

PROMPTS = make_prompts(7, 3)


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_p": 0.9}, {"fsd_threshold": 0.1, "output_logprobs": True}]
)
def test_a_round_is_one_graph_call_and_a_small_result(options):
    model = pair("fused on cpu", "perfect")[0]
    short, long = (run(model, PROMPTS, max_new_tokens=1 + rounds * K, **options, **NO_GATE).stats for rounds in (1, 6))
    assert (long.graph_calls - short.graph_calls, long.rounds, long.host_sampled_steps) == (5, 6, 0)
    assert (long.bytes_to_host + long.bytes_to_device - short.bytes_to_host - short.bytes_to_device) / 5 / 2 < 1024


@pytest.mark.parametrize("draft", [None, "partial"])
def test_the_new_graphs_match_eager_on_the_cpu(draft):
    assert_graphs_match_eager(tiny_model(), "cpu", draft and draft_model(draft), speculation_length=K)


def test_it_is_saved_with_its_draft_and_uses_it_unasked(tmp_path):
    build_model().save_pretrained(tmp_path / "target")
    build_model("gpt2").save_pretrained(tmp_path / "draft")
    model = NeuronModelForCausalLM.from_pretrained(tmp_path / "target", backend="eager", draft_model=tmp_path / "draft")
    expected = run(model, PROMPTS[:1])
    assert model.neuron_config.speculation_length == 5 and expected.stats.drafted_tokens > 0
    model.save_pretrained(tmp_path / "saved")
    for _ in range(2):
        model = NeuronModelForCausalLM.from_pretrained(tmp_path / "saved", backend="eager")
        model.save_pretrained(tmp_path / "saved")
    output = run(model, PROMPTS[:1])
    assert output.answers == reference(tiny_model(), PROMPTS[:1]) and counts(output) == counts(expected)
    assert counts(run(model, PROMPTS[:1], num_assistant_tokens=0)) == (0, 0, 0)

    (tmp_path / "saved/draft/model.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match="draft/model.safetensors is damaged"):
        NeuronModelForCausalLM.from_pretrained(tmp_path / "saved", backend="eager")
    compile_model(tiny_model()).save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved/draft").exists()


def test_a_draft_needs_a_speculation_length_and_a_known_type():
    with pytest.raises(ValueError, match="`draft_model` needs a `speculation_length`"):
        fuse(tiny_model(), tiny_model(), speculation_length=0)
    with pytest.raises(TypeError, match="Pass a compiled draft to generate"):
        fuse(tiny_model(), compile_model(tiny_model()))


@pytest.mark.parametrize("backend", ["eager", "cpu"])
def test_a_draft_with_nan_logits_is_named(backend):
    draft = build_model()
    draft.model.norm.weight[0] = float("nan")
    model = fuse(tiny_model(), draft, backend, batch_size=2)
    for options in ({}, NO_GATE, {"do_sample": True}):
        with pytest.raises(RuntimeError, match="draft's logits are NaN"):
            run(model, PROMPTS, **options)
    assert run(model, PROMPTS, num_assistant_tokens=0).answers == reference(tiny_model(), PROMPTS)


@pytest.mark.parametrize("mode", ["device", "fused on cpu"])
def test_drafts_past_an_eos_are_not_counted(mode):
    (model, options), eos = pair(mode, "perfect"), reference(tiny_model(), PROMPTS[:1])[0][1]
    assert counts(run(model, PROMPTS[:1], eos_token_id=eos, **options, **NO_GATE)) == (1, 1, 1)
