import pytest
import torch
from transformers import set_seed

from tests.distributions import continuations, fit
from tests.tiny import VOCAB, answers, compiled, make_prompts, pad, reference, run, tiny_model

PROMPTS = make_prompts(7, 1, 12)
PLACES = pytest.mark.parametrize("on_device_sampling", [True, False])
SETTINGS = [
    {"temperature": 0.5, "top_k": 0},
    {"top_k": 5, "temperature": 2.0},
    {"top_k": 0, "top_p": 0.6},
    {"top_k": 0, "min_p": 0.1, "repetition_penalty": 0.5},
    {"top_k": 0, "top_p": 0.95, "temperature": 3.0},  # wider than max_topk
    {"top_k": 100, "temperature": 3.0},  # above max_topk
]


@pytest.mark.parametrize("options", SETTINGS)
def test_tokens_follow_transformers_distribution(options):
    model = compiled(backend="cpu", max_topk=16)
    drawn = answers(model, PROMPTS[:1], do_sample=True, seed=0, max_new_tokens=1, num_return_sequences=1000, **options)
    assert fit([tuple(row) for row in drawn], continuations(tiny_model(), PROMPTS[0], 1, **options)) > 1e-3


def test_steps_are_independent_and_the_test_notices_a_wrong_temperature():
    options = {"do_sample": True, "seed": 0, "max_new_tokens": 3, "num_return_sequences": 1000, "top_k": 3}
    drawn = [tuple(row) for row in answers(compiled(backend="cpu"), PROMPTS[:1], temperature=0.7, **options)]
    assert fit(drawn, continuations(tiny_model(), PROMPTS[0], 3, top_k=3, temperature=0.7)) > 1e-3
    assert fit(drawn, continuations(tiny_model(), PROMPTS[0], 3, top_k=3, temperature=0.7**2)) < 1e-3


@pytest.mark.parametrize("options", [*SETTINGS, {"presence_penalty": 1.0, "frequency_penalty": -0.7}])
def test_a_seeded_row_depends_on_nothing_else(options):
    options = {"do_sample": True, "seed": 5, "max_new_tokens": 12} | options
    expected = [answers(compiled(on_device_sampling=False), [prompt], **options)[0] for prompt in PROMPTS]
    assert answers(compiled(backend="cpu", max_topk=16), PROMPTS, "right", **options) == expected
    assert answers(compiled(), PROMPTS[::-1], "left", **options) == expected[::-1]
    assert answers(compiled(), PROMPTS, **options | {"seed": 6}) != expected


def test_only_an_overflowing_step_goes_to_the_host():
    stats = run(
        compiled(max_topk=16), PROMPTS[:1], do_sample=True, seed=0, top_k=0, top_p=0.65, max_new_tokens=40
    ).stats
    assert 0 < stats.host_sampled_steps < 40


def test_with_top_k_off_every_token_is_reachable_on_the_device():
    options = {"do_sample": True, "top_k": 0, "temperature": 1e4, "max_new_tokens": 50, "num_return_sequences": 80}
    output = run(compiled(backend="cpu", max_topk=16), PROMPTS[:1], **options)
    assert {token for row in output.answers for token in row} == set(range(VOCAB))
    assert output.stats.host_sampled_steps == 0


def test_seeds_per_prompt_per_sample_and_from_torch():
    model, options = compiled(), {"do_sample": True, "max_new_tokens": 8}
    twice = answers(model, PROMPTS[:1] * 2, seed=[1, 2], num_return_sequences=3, **options)
    assert len({tuple(row) for row in twice}) == 6
    assert twice[3] == answers(model, PROMPTS[:1], seed=2, **options)[0]
    set_seed(1)
    first, second = (answers(model, PROMPTS[:1] * 2, **options) for _ in range(2))
    set_seed(1)
    assert answers(model, PROMPTS[:1] * 2, **options) == first != second and first[0] != first[1]


@PLACES
@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-45}, {"top_k": 1}, {"top_p": 0.0}])
def test_settings_that_amount_to_greedy(on_device_sampling, options):
    ours = answers(
        compiled(on_device_sampling=on_device_sampling), PROMPTS, do_sample=True, max_new_tokens=8, **options
    )
    assert ours == reference(tiny_model(), PROMPTS, max_new_tokens=8)


@PLACES
def test_penalties_equal_their_definitions(on_device_sampling):
    def openai_penalties(ids, scores):
        for token in ids[0, 7:].unique():
            scores[0, token] -= -1.5 + 0.9 * (ids[0, 7:] == token).sum()
        return scores

    options = {"max_new_tokens": 50, "repetition_penalty": 0.7}
    expected = reference(tiny_model(), PROMPTS[:1], logits_processor=[openai_penalties], **options)
    assert expected != reference(tiny_model(), PROMPTS[:1], **options)
    model = compiled(on_device_sampling=on_device_sampling)
    assert answers(model, PROMPTS[:1], presence_penalty=-1.5, frequency_penalty=0.9, **options) == expected


@PLACES
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.6, "top_p": 0.8, "seed": 0}])
def test_logprobs_scores_and_logits_equal_transformers(on_device_sampling, options):
    model = compiled(on_device_sampling=on_device_sampling, torch_dtype="float32")
    options = options | {"max_new_tokens": 6, "repetition_penalty": 1.3}
    options["eos_token_id"] = answers(model, PROMPTS, **options)[1][2]
    output = run(model, PROMPTS, output_logprobs=True, **options)
    full = run(model, PROMPTS, output_scores=True, output_logits=True, **options)
    assert full.answers == output.answers and len(full.scores) == len(full.logits) == output.logprobs.shape[1] == 6
    assert (output.stats.host_sampled_steps == 0) == on_device_sampling

    options |= {"max_new_tokens": 1, "output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    options.pop("seed", None)
    for row, (prompt, answer) in enumerate(zip(PROMPTS, output.answers, strict=True)):
        for step, token in enumerate(answer):
            expected = tiny_model().generate(**pad([prompt + answer[:step]]), **options)
            for ours, theirs in [
                (full.logits[step][row], expected.logits[0][0]),
                (full.scores[step][row], expected.scores[0][0]),
                (output.logprobs[row, step], expected.logits[0][0].log_softmax(-1)[token]),
                (output.sampled_logprobs[row, step], expected.scores[0][0].log_softmax(-1)[token]),
            ]:
                torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)
        assert not output.logprobs[row, len(answer) :].any() and not output.sampled_logprobs[row, len(answer) :].any()
    assert len(output.answers[1]) <= 3
