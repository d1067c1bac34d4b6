import pytest

from nxd_generation.engine.engine import Engine
from tests.drafts import NO_GATE, counts, pair
from tests.engine.test_engine import assert_equals_solo_run, finish, request
from tests.subclasses import Slotted
from tests.tiny import compiled, make_prompts, run, tiny_model

PROMPTS = make_prompts(13, 30, 20)
SAMPLES = {"do_sample": True, "seed": 0, "max_new_tokens": 6, "num_return_sequences": 9, "repetition_penalty": 0.5}


@pytest.mark.parametrize("backend", ["eager", "cpu"])
def test_samples_of_a_prompt_prefill_it_once(backend):
    ours = run(compiled(backend=backend), PROMPTS[:1], **SAMPLES)
    assert (ours.stats.prefill_positions, ours.stats.reused_positions) == (16, 8 * 12)
    # A subclass cannot copy, and prefills each.
    each = run(Slotted(tiny_model()), PROMPTS[:1], **SAMPLES)
    assert ours.answers == each.answers and each.stats.prefill_positions == 9 * 13


@pytest.mark.parametrize("mode", ["device", "fused on cpu"])
def test_a_draft_keeps_the_prompt_in_a_slot_that_is_used_again(mode):
    model, options = pair(mode, "perfect")
    output = run(model, PROMPTS[:1], **SAMPLES, **options, **NO_GATE)
    assert output.stats.prefill_positions == 16 + 4 * 16 and counts(output)[1] == counts(output)[2] > 0


def serve(engine, *prompts):
    requests = [request(prompt, 4) for prompt in prompts]
    for each in requests:
        each.reuses_prefix = True
        engine.add(each)
    finish(engine)
    for each in requests:
        assert_equals_solo_run(each, 4)
    return requests


@pytest.mark.parametrize("backend", ["eager", "cpu"])
def test_conversations_that_take_turns_keep_their_prefixes_and_run_in_the_first_slot(backend):
    engine = Engine(compiled(backend=backend)._runner, keeps_prefixes=True)
    turns = [serve(engine, prompt)[0] for prompt in PROMPTS]
    for _ in range(2):
        before, turns = turns, [serve(engine, turn.tokens + [7, 8])[0] for turn in turns]
        assert [(turn.slot, turn.reused) for turn in turns] == [(0, len(turn.tokens) - 1) for turn in before]


def test_requests_that_arrive_together_share_a_prefix():
    requests = serve(Engine(compiled()._runner), *[PROMPTS[2] + [last] * 3 for last in range(1, 7)])
    assert [each.reused for each in requests] == [0] + [20] * 5


def test_a_long_prompt_prefills_between_decode_steps():
    engine, running, long = (
        Engine(compiled()._runner, prefill_budget=8),
        request(PROMPTS[0][:3], 20),
        request(PROMPTS[1], 3),
    )
    engine.add(running)
    engine.step()
    engine.add(long)
    while not long.num_generated:
        engine.step()
    assert running.num_generated == 4
    finish(engine)
    assert_equals_solo_run(running, 20)
    assert_equals_solo_run(long, 3)
