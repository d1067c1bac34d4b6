import pytest
import torch
from transformers import GenerationConfig

from nxd_generation import NeuronModelForCausalLM
from nxd_generation.backends.xla.hlo import parse_hlo
from nxd_generation.backends.xla.rules import apply_rules
from tests.backends.parity import assert_graphs_match_eager, lower_graphs
from tests.drafters.cases import build_predictor, predictable_pair, record_drafts
from tests.drafts import NO_GATE, SHAPES, counts, fuse
from tests.tiny import compile_model, make_prompts, reference, run, tiny_model

pytestmark = pytest.mark.transformers5

PROMPTS = make_prompts(7, 1, 19)
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 43, "centroid_intermediate_top_k": 5}


def transformers_draft(target, assistant, tokens, count):
    from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

    ids, assistant.generation_config.num_assistant_tokens = torch.tensor([tokens]), count
    state = target(ids[:, :-1], output_hidden_states=True, return_shared_kv_states=True, use_cache=False)
    embeddings, config = target.get_input_embeddings(), GenerationConfig(max_length=99)
    generator = SinglePositionMultiTokenCandidateGenerator(assistant, embeddings, config)
    candidates, logits = generator.get_candidates(ids, {}, state, False, 0)
    return candidates[0, len(tokens) :].tolist(), logits[0]


@pytest.mark.parametrize(
    ("family", "fields", "backend"),
    [("gemma4_text", {}, "eager"), ("gemma4_text", CLUSTERS, "cpu"), ("gemma4_unified_text", {}, "eager")],
)
def test_it_proposes_what_transformers_proposes(monkeypatch, family, fields, backend):
    """Past the window, after a chunked prefill, and after rounds of every length."""
    target, assistant, seen = tiny_model(family), build_predictor(family, **fields), record_drafts(monkeypatch)
    model = fuse(target, assistant, backend, batch_buckets=[4])
    for threshold, count in ((1e-9, 3), (1.0, 1), (1.0, 3)):  # fuzzy acceptance keeps no draft, or all
        options = {"fsd_threshold": threshold, "fsd_div_type": "tv", "num_assistant_tokens": count}
        output = run(model, PROMPTS, max_new_tokens=10, output_scores=True, **options, **NO_GATE)
        _, offered, accepted = counts(output)
        assert offered > 10 and (accepted == offered) == (threshold == 1)
    for tokens, draft in seen:
        expected, logits = transformers_draft(target, assistant, tokens, len(draft.tokens))
        assert draft.tokens == expected
        torch.testing.assert_close(torch.stack(draft.logits)[: len(logits)], logits, atol=2e-4, rtol=1e-4)


def test_state_stays_on_the_device_and_transformers_call_runs_unchanged():
    target, assistant = predictable_pair()
    output = run(fuse(target, assistant), PROMPTS[:1], max_new_tokens=30, assistant_model=assistant, **NO_GATE)
    assert output.answers == reference(target, PROMPTS[:1], max_new_tokens=30)
    assert output.stats.accepted_tokens > 15
    assert output.stats.bytes_to_host < 150 * output.stats.graph_calls  # a hidden state alone has 192


def test_it_is_saved_with_the_model(tmp_path, monkeypatch):
    build_predictor(**CLUSTERS).save_pretrained(tmp_path / "assistant")
    model, seen = fuse(tiny_model("gemma4_text"), tmp_path / "assistant"), record_drafts(monkeypatch)
    model.save_pretrained(tmp_path / "saved")
    for each in (model, NeuronModelForCausalLM.from_pretrained(tmp_path / "saved", backend="eager")):
        run(each, PROMPTS[:1], max_new_tokens=6, assistant_model=build_predictor(**CLUSTERS), **NO_GATE)
    assert seen and seen[: len(seen) // 2] == seen[len(seen) // 2 :]


@pytest.mark.xla
def test_the_clustered_head_runs_on_xla_and_passes_check():
    target, assistant = tiny_model("gemma4_text"), build_predictor(**CLUSTERS)
    assert_graphs_match_eager(target, "xla", assistant, speculation_length=3, cache_buckets=None)
    blueprint = fuse(target, assistant).engine.runner.backend.blueprint
    for shape, hlo in lower_graphs(blueprint):
        assert [str(finding) for finding in apply_rules(parse_hlo(hlo))] == [], shape.name


def test_mistakes_are_named():
    target = tiny_model("gemma4_text")
    for model, assistant, message in [
        (tiny_model(), build_predictor(), "made for a Gemma 4 target, and this one is `llama`"),
        (target, build_predictor(backbone_hidden_size=32), "another target.*hidden size of 32"),
        (target, build_predictor(text={"vocab_size": 300}), "another target.*vocabulary of 300"),
        (target, build_predictor(text={"global_head_dim": 8}), "another target.*full_attention cache"),
        (build_predictor(), None, "cannot run alone"),
    ]:
        with pytest.raises(ValueError, match=message):
            fuse(model, assistant)
    with pytest.raises(ValueError, match="Pass it as `draft_model`"):
        run(compile_model(target, **SHAPES), PROMPTS, assistant_model=build_predictor())
