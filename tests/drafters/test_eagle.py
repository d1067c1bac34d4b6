"""A miswired head still gives the right text, so these tests compare its logits and count its accepted drafts."""

import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from nxd_generation import NeuronModelForCausalLM
from nxd_generation.drafters.speculator import Speculator
from nxd_generation.runners.base import Row
from nxd_generation.runners.graph import GraphRunner
from nxd_generation.sampling.params import SamplingParams
from nxd_generation.stats import Stats
from tests import vision_models as vision
from tests.distributions import continuations, fit
from tests.drafters.cases import record_drafts
from tests.drafts import NO_GATE, SHAPES, K, counts, fuse
from tests.eagle import assert_drafts_match, expected_counts, predictable_folder, predictable_pair, random_head
from tests.tiny import (
    VOCAB,
    build_model,
    compile_as_for_a_chip,
    each_family,
    make_prompts,
    neuron_config,
    reference,
    run,
    tiny_model,
)

OUTSIDE = Path(__file__).parent / "eagle_heads"  # from scripts/eagle_fixtures.py
EXAMPLE = str(Path(__file__).parents[2] / "examples/fit_eagle_head.py")
PROMPTS = make_prompts(7, 1, 37)  # the last takes three chunks
NEW = 14
CALL = {"max_new_tokens": NEW, **NO_GATE}
# The host then settles each round, and fetches the drafts' logits. No draft is this close to the target.
ON_HOST = {"output_scores": True, "fsd_threshold": 1e-9, "fsd_div_type": "tv"}
EXTRAS = {"inputs_embeds": True, "prompt_scoring": True, "batch_buckets": [4]}


@functools.cache
def shared_model(kind):
    target = predictable_pair()[0]
    if kind == "chip":
        return compile_as_for_a_chip(target, predictable_folder(), **SHAPES | EXTRAS | {"prefill_buckets": (8, 16)})
    return fuse(target, predictable_folder(), kind, **EXTRAS)


@pytest.fixture(params=["cpu", "chip"])
def model(request):
    """One packs its prompts and writes in place. The other has the graphs and operations that Neuron gets."""
    return shared_model(request.param)


@pytest.fixture
def seen(monkeypatch):
    return record_drafts(monkeypatch)


def assert_as_if_fresh(output, prompts, seen):
    """The answers, the counts and each draft are those of the plain loop, one prompt at a time."""
    target, head = predictable_pair()
    assert output.answers == reference(target, prompts, max_new_tokens=NEW)
    rows = [expected_counts(target, head, *each) for each in zip(prompts, output.answers, strict=True)]
    _, drafted, accepted = map(sum, zip(*rows, strict=True))
    assert counts(output)[1:] == (drafted, accepted) and 0 < accepted < drafted
    assert_drafts_match(target, head, seen)


@pytest.mark.parametrize("name", ["original", "plain", "norm_before_residual", "norm_before_fc", "qwen3_fc_norm"])
def test_its_logits_are_those_of_speculators(seen, name):
    expected = load_file(OUTSIDE / "expected.safetensors")
    config = neuron_config(batch_size=1, **SHAPES)
    model = NeuronModelForCausalLM.from_pretrained(OUTSIDE / "target", config, "eager", draft_model=OUTSIDE / name)
    run(model, [expected["prompt"].tolist()], **CALL, **ON_HOST)
    logits, is_kept = torch.stack(seen[0][1].logits), expected[name].isfinite()
    torch.testing.assert_close(logits[is_kept], expected[name][is_kept], atol=1e-4, rtol=1e-4)
    assert not logits.softmax(-1)[~is_kept].any()
    assert model.engine.runner.backend.blueprint.draft.config.has_embeddings == (name == "qwen3_fc_norm")


@pytest.mark.parametrize("options", [{}, ON_HOST], ids=["device", "host"])
def test_chunks_shared_calls_and_reused_slots_leave_its_cache_right(model, seen, options):
    prompts = PROMPTS[::-1] if options else PROMPTS
    assert_as_if_fresh(run(model, prompts, **CALL, **options), prompts, seen)


def test_a_prefix_is_reused_from_any_position_and_any_slot(model, seen, monkeypatch):
    (first,) = make_prompts(30, seed=1)
    (answer,) = run(model, [first], prefix_reuse=True, **CALL).answers
    copies, copy = [], GraphRunner.copy
    monkeypatch.setattr(GraphRunner, "copy", lambda *args: copies.append(args) or copy(*args))
    prompts = [[*first[:21], 5], first + answer[:9] + [7, 8], first[:13]]
    output = run(model, prompts, prefix_reuse=True, **CALL, **ON_HOST)
    assert copies and output.stats.reused_positions == 21 + 39 + 12
    assert_as_if_fresh(output, prompts, seen)


def test_plain_steps_between_rounds_keep_it_up(model, seen, monkeypatch):
    monkeypatch.setattr(Speculator, "_is_drafting", lambda self, requests, rows: len(rows[0].tokens) % 3 == 0)
    output = run(model, PROMPTS, **CALL, **ON_HOST)
    assert 0 < output.stats.rounds < output.stats.graph_calls / 2
    assert_drafts_match(*predictable_pair(), seen)


def test_a_prompt_of_embeddings_drafts_as_its_tokens_do(model, seen):
    embeds = predictable_pair()[0].get_input_embeddings()(torch.tensor(PROMPTS[2:]))
    run(model, make_prompts(40, seed=2), max_new_tokens=1)
    assert_as_if_fresh(run(model, PROMPTS[2:], inputs_embeds=embeds, **CALL, **ON_HOST), PROMPTS[2:], seen)
    assert model.generate(inputs_embeds=embeds, max_new_tokens=2, num_assistant_tokens=0).shape == (1, 2)


def test_scoring_a_prompt_fills_its_cache_too(model, seen):
    (prompt,) = make_prompts(25, seed=3)
    with model.engine.session(Stats()):
        model.engine.runner.score(Row(0, prompt, 0, SamplingParams()), 0, Stats())
        model.engine.slots.forget_all()
        model.engine.slots.write(0, 0, prompt[:-1])
    output = run(model, [prompt], prefix_reuse=True, **CALL, **ON_HOST)
    assert output.stats.reused_positions == 24
    assert_as_if_fresh(output, [prompt], seen)


def test_a_round_is_one_graph_call_and_a_small_result(model):
    short, long = (run(model, PROMPTS[:1], **CALL | {"max_new_tokens": count}).stats for count in (1, 20))
    calls = long.graph_calls - short.graph_calls
    assert long.rounds <= calls <= long.rounds + 1 < 19 and long.host_sampled_steps == 0  # the last may be plain
    assert long.bytes_to_host - short.bytes_to_host < 512 * calls


@pytest.mark.slow
@pytest.mark.parametrize("family", each_family(["gpt2", "gpt_neox", "gemma4_text", "qwen3_next", "lfm2"]))
def test_it_reads_any_family(tmp_path, seen, family):
    target = tiny_model(family)
    head = random_head(target, layers=(1, target.config.num_hidden_layers))
    output = run(fuse(target, head.save(tmp_path)), PROMPTS[2:], max_new_tokens=5, **NO_GATE, **ON_HOST)
    assert output.answers == reference(target, PROMPTS[2:], max_new_tokens=5)
    assert_drafts_match(target, head, seen)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_a_prompt_with_images_fills_its_cache(tmp_path, seen, family):
    target, prompt = tiny_model(family), vision.mixed_prompts(family)[1]
    head = random_head(target, layers=(1, target.config.text_config.num_hidden_layers))
    model = vision.compile_model(target, draft=head.save(tmp_path), **SHAPES)
    output = vision.run(model, family, [prompt], max_new_tokens=5, **NO_GATE, **ON_HOST)
    assert output.answers == vision.reference(target, [prompt], max_new_tokens=5)
    assert_drafts_match(
        target, head, seen, lambda tokens: vision.transformers_inputs(target, prompt._replace(tokens=tokens))
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"size": 32},
        {"draft_vocab": VOCAB},
        {"layer_types": ["sliding_attention"], "sliding_window": 5},
        {"use_sliding_window": True, "sliding_window": 5},
    ],
    ids=["narrower", "whole vocabulary", "window", "window by flag"],
)
def test_heads_of_other_shapes(tmp_path, seen, fields):
    head = random_head(tiny_model(), **fields)
    run(fuse(tiny_model(), head.save(tmp_path)), PROMPTS[2:], max_new_tokens=K + 1, **NO_GATE, **ON_HOST)
    assert_drafts_match(tiny_model(), head, seen)


@pytest.mark.slow
@pytest.mark.any_stack
@pytest.mark.parametrize("options", [{}, {"block_verification": False, "output_scores": True}], ids=["device", "host"])
def test_tokens_that_it_lacks_keep_their_share_of_the_samples(tmp_path, options):
    target, head = predictable_pair()
    filters, kept = {"top_k": 3, "temperature": 1.5}, torch.arange(0, VOCAB, 2)
    weights = {"lm_head.weight": target.lm_head.weight[kept], "d2t": kept // 2, "t2d": None}
    model = fuse(target, head.changed(weights, draft_vocab_size=len(kept)).save(tmp_path), batch_size=32)
    options = options | filters | NO_GATE | {"do_sample": True, "seed": 0, "num_return_sequences": 400}
    output = run(model, PROMPTS[:1], max_new_tokens=4, **options)
    assert 0 < output.stats.accepted_tokens < output.stats.drafted_tokens
    assert 0.2 < sum(answer[1] % 2 for answer in output.answers) / 400 < 0.8
    assert fit(list(map(tuple, output.answers)), continuations(target, PROMPTS[0], 4, **filters)) > 1e-3


def test_a_head_with_nan_logits_is_named(tmp_path):
    head = random_head(tiny_model())
    head.weights["norm.weight"][0] = torch.nan
    with pytest.raises(RuntimeError, match="draft's logits are NaN"):
        run(fuse(tiny_model(), head.save(tmp_path)), PROMPTS, **CALL)


def test_a_transformers_cache_is_refused():
    cache = predictable_pair()[0](torch.tensor(PROMPTS[:1]), use_cache=True).past_key_values
    with pytest.raises(ValueError, match="cannot be used with an EAGLE-3 head"):
        run(shared_model("cpu"), PROMPTS[:1], past_key_values=cache)


def test_the_example_refuses_another_family_before_it_starts(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    monkeypatch.setattr("sys.argv", ["fit", str(tmp_path), str(tmp_path / "head")])
    with pytest.raises(SystemExit):
        runpy.run_path(EXAMPLE, run_name="__main__")
    assert "`model_type` must be llama" in capsys.readouterr().err


@pytest.mark.slow
def test_the_example_fits_the_head_that_then_drafts(tmp_path, seen):
    example = SimpleNamespace(**runpy.run_path(EXAMPLE))
    target, kept = build_model(num_hidden_layers=7), torch.arange(1, VOCAB)
    rows, chats = target.lm_head.weight[kept], [(torch.tensor(each), 4) for each in make_prompts(9, 12)]
    head = example.fit(target, chats, [example.read_states(target, tokens) for tokens, _ in chats], rows, epochs=3)
    example.save(tmp_path, head.bfloat16().float(), target.config, kept, rows)
    run(fuse(target, tmp_path), PROMPTS[:1], **CALL, **ON_HOST)
    tokens, draft = seen[0]
    states = example.read_states(target, torch.tensor(tokens[:-1]))[None, :, :3]
    outputs = head(states, target.model.embed_tokens(torch.tensor([tokens + draft.tokens])))
    for hidden, logits in zip(outputs, draft.logits, strict=False):
        torch.testing.assert_close(logits[kept], hidden[0, -1] @ rows.T, atol=2e-3, rtol=1e-3)
