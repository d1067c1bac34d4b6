"""Whatever moves a slot back, or copies it, against transformers."""

import random

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache, UnbatchedClassifierFreeGuidanceLogitsProcessor

from nxd_generation import NeuronModelForCausalLM
from nxd_generation.engine.recovery import recover
from nxd_generation.runners.base import Row
from nxd_generation.sampling.params import GREEDY
from nxd_generation.stats import Stats
from nxd_generation.tools.verify import verify_model
from tests.drafts import NO_GATE, counts, expected_rounds
from tests.engine.requests import request
from tests.engine.test_recovery import fail_on_call, serve
from tests.modeling.recurrent.cases import (
    ONE_OF_EACH_KIND,
    K,
    assert_greedy,
    build,
    logits_of,
    near_copy,
    shared,
)
from tests.tiny import answers, build_model, make_prompts, neuron_config, pad, reference, run, tiny_model

PROMPTS = make_prompts(1, 7, 35)
FAMILY = "qwen3_next"
each_form = pytest.mark.parametrize("form", ["eager", "cpu", "chip"])


@pytest.mark.slow
@each_form
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_every_restart_that_the_runner_offers_gives_transformers_logits(family, form):
    """A random walk of chunks, steps, rejections and copies, over slots that were left full of NaNs."""
    model, rng = shared(family, form, speculation_length=K), random.Random(0)
    runner, held, seen = model.engine.runner, [[], [], []], set()
    with model.engine.session():
        model.engine.forget_slots()
        for name, buffer in runner.backend.model.named_buffers():
            if name.endswith("snapshots"):
                with torch.inference_mode():
                    buffer[:3] = torch.nan
        runner.prefill([Row(slot, [1], 0, GREEDY) for slot in range(3)], Stats())
        for _ in range(40):
            slot, other = rng.sample(range(3), 2)
            if rng.random() < 0.15:
                runner.copy(other, slot, len(held[other]), Stats())
                held[slot] = held[other]
            offers = {"saved": runner.saved_position(slot), "earliest": runner.earliest_restart(slot)}
            kind, start = rng.choice([*offers.items(), ("end", len(held[slot]))])
            start = start if start <= min(len(held[slot]), 70) else 0
            seen |= {kind} if 0 < start < len(held[slot]) else set()
            held[slot] = held[slot][:start] + rng.choices(range(1, 301), k=rng.choice([1, 2, 8, 9, 13, 21]))
            is_step = len(held[slot]) == start + 1
            row = Row(slot, held[slot], start, GREEDY, wants_logits=True)
            (outcome,) = (runner.decode if is_step else runner.prefill)([row], Stats())
            expected = logits_of(tiny_model(family), held[slot])[-1]
            torch.testing.assert_close(outcome.logits[0], expected, atol=2e-4, rtol=1e-4)
    assert seen == {"saved", "earliest"}


@pytest.mark.slow
@pytest.mark.any_stack
@each_form
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_a_fused_hybrid_draft_is_accepted_exactly_where_it_is_right(family, form):
    target, draft = tiny_model(family), near_copy(family)
    model = build(target, form, draft, speculation_length=K)
    for prompt in PROMPTS[::2]:
        output = run(model, [prompt], max_new_tokens=24, **NO_GATE)
        assert_greedy(target, [prompt], output.answers)
        assert counts(output) == expected_rounds(draft, prompt, output.answers[0], K)
        assert 0 < output.stats.accepted_tokens < output.stats.drafted_tokens
        assert output.stats.prefill_positions <= 2 * (len(prompt) + 15)  # a rejection costs no prefill
    assert_greedy(target, PROMPTS, answers(model, PROMPTS, max_new_tokens=12, **NO_GATE))


@pytest.mark.parametrize("kind", ["compiled", "transformers", "attention only", "itself"])
def test_a_separate_draft_is_accepted_exactly_where_it_is_right(kind):
    model, prompt = shared(FAMILY, "cpu", speculation_length=K), PROMPTS[2]
    draft = {"attention only": tiny_model(), "itself": tiny_model(FAMILY)}.get(kind, near_copy(FAMILY))
    assistant = (
        model if kind == "itself" else build(draft, "eager", speculation_length=K) if kind == "compiled" else draft
    )
    output = run(model, [prompt], max_new_tokens=24, assistant_model=assistant, **NO_GATE)
    assert_greedy(tiny_model(FAMILY), [prompt], output.answers)
    assert counts(output) == expected_rounds(draft, prompt, output.answers[0], K)
    assert output.stats.prefill_positions <= 2 * (len(prompt) + 15)


def test_a_compiled_hybrid_draft_that_could_not_take_a_round_back_is_refused():
    model = shared(FAMILY, "cpu", speculation_length=K)
    with pytest.raises(ValueError, match="Compile it with the target's `speculation_length`, 4"):
        run(model, PROMPTS, max_new_tokens=4, assistant_model=shared(FAMILY, "eager"))


def test_lookup_is_lossless():
    model, options = shared(FAMILY, "cpu", speculation_length=K), {"max_new_tokens": 30, "repetition_penalty": 0.05}
    output = run(model, PROMPTS, prompt_lookup_num_tokens=3, **options)
    assert output.answers == reference(tiny_model(FAMILY), PROMPTS, use_cache=False, **options)
    assert 0 < output.stats.accepted_tokens < output.stats.drafted_tokens


@pytest.mark.slow
@each_form
def test_early_exit_drafts_over_the_state_that_verifying_starts_from(form):
    target = build_model(
        "qwen3_next", num_hidden_layers=3, layer_types=["linear_attention", "full_attention"] + ["linear_attention"]
    )
    for name, parameter in target.named_parameters():
        parameter *= 0.1 if ".2." in name and ("out_proj" in name or "down_proj" in name) else 1
    draft = build_model("qwen3_next")
    draft.load_state_dict(target.state_dict(), strict=False)
    model = build(target, form, speculation_length=K, assistant_early_exit=2)
    output = run(model, PROMPTS[2:], max_new_tokens=24, assistant_early_exit=2, **NO_GATE)
    assert_greedy(target, PROMPTS[2:], output.answers)
    assert counts(output) == expected_rounds(draft, PROMPTS[2], output.answers[0], K)
    assert 0 < output.stats.accepted_tokens < output.stats.drafted_tokens


@each_form
@pytest.mark.parametrize("fields", [{}, {"async_mode": True}], ids=str)
def test_a_chat_goes_on_from_the_answer_or_from_near_the_prompts_end_or_starts_again(form, fields):
    model = shared(FAMILY, form, **fields)
    prompt, more = make_prompts(32, 5, seed=4)

    def reused(tokens):
        output = run(model, [tokens], max_new_tokens=10, prefix_reuse=True)
        assert_greedy(tiny_model(FAMILY), [tokens], output.answers)
        return output.stats.reused_positions, output.answers[0]

    model.engine.forget_slots()
    _, answer = reused(prompt)
    assert reused(prompt + answer + more)[0] == 32 + 9
    assert reused(prompt[:-4] + more)[0] == 32 - 8  # as when a template drops the reasoning
    assert reused(prompt[:20] + more)[0] == 0


@each_form
def test_samples_of_one_prompt_share_its_prefill_even_if_they_wait_for_a_slot(form):
    model, prompts = shared(FAMILY, form), make_prompts(64)
    options = {"max_new_tokens": 6, "do_sample": True, "top_k": 0, "seed": 0, "output_logprobs": True}
    output = run(model, prompts, num_return_sequences=9, **options)
    assert output.stats.reused_positions >= 3 * 63 + 5 * (64 - 8)
    for answer, logprobs in zip(output.answers, output.logprobs, strict=True):
        expected = logits_of(tiny_model(FAMILY), prompts[0] + answer)[63:-1].log_softmax(-1)[range(6), answer]
        torch.testing.assert_close(logprobs, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("num_shared", "waits"), [(23, False), (24, True)])
def test_a_prompt_waits_only_for_a_state_that_it_can_go_on_from(num_shared, waits):
    engine, (first, other) = shared(FAMILY, "eager").engine, make_prompts(32, 9, seed=5)
    requests = [request(prompt, 1, prefix_reuse=True) for prompt in (first, first[:num_shared] + other)]
    with engine.session():
        engine.forget_slots()
        first_step, *_ = engine.run(requests)
    assert (len(first_step), requests[1].num_reused) == ((1, 24) if waits else (2, 0))


def test_beams_and_guidance_equal_transformers():
    source, model, prompts = tiny_model(FAMILY), shared(FAMILY, "cpu"), PROMPTS[2:]
    uncached = {"max_new_tokens": 6, "use_cache": False}
    assert answers(model, prompts, num_beams=4, max_new_tokens=6) == reference(source, prompts, num_beams=4, **uncached)
    guidance = UnbatchedClassifierFreeGuidanceLogitsProcessor(2.0, source, use_cache=False)
    expected = reference(source, prompts, logits_processor=[guidance], **uncached)
    assert answers(model, prompts, guidance_scale=2.0, max_new_tokens=6) == expected


@pytest.mark.parametrize("fields", [{}, {"async_mode": True}], ids=str)
@pytest.mark.parametrize(("where", "call"), [("host", 0), ("host", 2), ("device", 3)])
def test_a_step_that_fails_is_taken_again(monkeypatch, fields, where, call):
    """The host fails after the graph has run. The first is a prefill, whose whole chunk the state cannot take back."""
    engine, prompts = shared(FAMILY, "chip", **fields).engine, make_prompts(30)
    owner, name = (engine.runner, "_read") if where == "host" else (engine.runner.backend, "run")
    fail_on_call(monkeypatch, owner, name, {call})
    with engine.session(prefill_budget=16):
        assert_greedy(tiny_model(FAMILY), prompts, serve(engine, [request(prompts[0], 8)]))


@pytest.mark.slow
@pytest.mark.any_stack
@pytest.mark.parametrize(("form", "fields"), [("cpu", {"async_mode": True}), ("chip", {})], ids=str)
def test_a_server_whose_prompts_share_prefixes_stays_exact_through_aborts_and_faults(monkeypatch, form, fields):
    engine, stats = shared("lfm2", form, **fields).engine, Stats()
    rng, texts, live = random.Random(0), make_prompts(20, 30, 12), []
    fail_on_call(monkeypatch, engine.runner, "_read", range(7, 999, 13))
    with engine.session(stats, prefill_budget=16):
        for _ in range(150):
            if rng.random() < 0.3 and len(live) < 6:
                text = rng.choice(texts[-6:])[:70]
                texts.append(text[: max(9, len(text) - rng.choice([0, 1, 3, 9]))] + [5] * rng.choice([0, 1, 12]))
                live.append(request(texts[-1], rng.choice([1, 2, 6]), prefix_reuse=True))
                engine.add(live[-1])
            if live and rng.random() < 0.03:
                engine.abort(live.pop(0))
            try:
                engine.step()
            except RuntimeError as error:
                recover(engine, error)
            for done in [each for each in live if each.finish_reason]:
                live.remove(done)
                texts.append(done.tokens)
                assert_greedy(tiny_model("lfm2"), [done.tokens[: done.params.prompt_length]], [done.output_tokens])
    assert stats.reused_positions > 200


def test_a_row_that_moves_to_a_lower_slot_takes_its_state_along(monkeypatch):
    engine = build(tiny_model(FAMILY), "eager", batch_buckets=[1, 4]).engine
    monkeypatch.setattr(engine.runner.costs, "copy", lambda length: 0.0)
    requests = [request(prompt, budget) for prompt, budget in zip(PROMPTS, (2, 2, 12), strict=True)]
    with engine.session():
        assert_greedy(tiny_model(FAMILY), PROMPTS, serve(engine, requests))
    assert requests[2].slot == 0


@pytest.mark.slow
def test_scores_and_embeddings_equal_transformers():
    source, prompt = tiny_model(FAMILY), make_prompts(80)[0]
    model = build(source, "cpu", prompt_scoring=True, embeddings=True, inputs_embeds=True)
    scored = request(prompt, 1)
    scored.scores_prompt = True
    with model.engine.session():
        model.engine.finish([scored])
    expected = logits_of(source, prompt)[:-1].log_softmax(-1)[range(79), prompt[1:]]
    assert [each.logprob for each in scored.prompt_scores] == pytest.approx(expected.tolist(), abs=1e-3)
    hidden = source.model(torch.tensor([prompt]), use_cache=False).last_hidden_state
    torch.testing.assert_close(model.embed([prompt]), F.normalize(hidden[:, -1]), atol=2e-4, rtol=1e-4)
    new = model.generate(inputs_embeds=source.get_input_embeddings()(torch.tensor([prompt])), max_new_tokens=4)
    assert_greedy(source, [prompt], new.tolist())


@pytest.mark.slow
def test_verify_passes(tmp_path):
    tiny_model("granitemoehybrid").save_pretrained(tmp_path)
    config = neuron_config(batch_size=2, sequence_length=48, speculation_length=3, output_attentions=True)
    model = NeuronModelForCausalLM.from_pretrained(tmp_path, config, "eager")
    assert verify_model(model, tmp_path, new_tokens=4, max_length=48).passed


def test_what_would_need_a_state_that_is_gone_is_refused():
    model, inputs = shared(FAMILY, "eager"), pad(PROMPTS[2:])
    cache = DynamicCache()
    cache.update(torch.zeros(1, 3, 4, 16), torch.zeros(1, 3, 4, 16), 0)
    with pytest.raises(ValueError, match="`past_key_values` cannot be used with a model with recurrent layers"):
        model.generate(**inputs, past_key_values=cache, max_new_tokens=1)
    model.forward(inputs["input_ids"], torch.arange(35)[None])
    with pytest.raises(ValueError, match="cannot go back to position 5: its recurrent layers"):
        model.forward(torch.tensor([[1]]), torch.tensor([[5]]))
