import dataclasses

import pytest
import torch

from nxd_generation.client.text_client import TextClient
from nxd_generation.engine.recovery import recover
from nxd_generation.requests.prompts import Prompt
from nxd_generation.stats import Stats
from tests.drafts import NO_GATE, draft_model, make_pair
from tests.engine.requests import assert_equals_solo_run, request
from tests.tiny import answers, build_model, compile_model, make_prompts, reference, tiny_model

PROMPTS = make_prompts(5, 6, 7, seed=3)
BUCKET = 16  # each prompt fits one prefill graph, also with its answer
TOGETHER = 32  # the graph that all three share at first


def serve(engine, requests):
    """As the server does. Gives each request's tokens as its deltas reported them."""
    reported = {each: [] for each in requests}
    for each in requests:
        engine.add(each)
    while engine.has_work:
        try:
            for delta in engine.step():
                reported[delta.request] += delta.tokens
        except Exception as error:
            recover(engine, error)
    return list(reported.values())


def fail_on_call(monkeypatch, owner, name, numbers):
    calls, original = iter(range(10**6)), getattr(owner, name)

    def failing(*args):
        if next(calls) in numbers:
            raise RuntimeError("it broke")
        return original(*args)

    monkeypatch.setattr(owner, name, failing)


def test_a_row_of_nan_fails_alone_and_the_others_are_prefilled_once_more():
    source = build_model()
    source.get_input_embeddings().weight[reference(source, PROMPTS[1:2], max_new_tokens=2)[0][-1]] = torch.nan
    engine, stats = compile_model(source).engine, Stats()
    requests = [request(prompt, 8) for prompt in PROMPTS]
    with engine.session(stats):
        serve(engine, requests)
    assert requests[1].finish_reason == "error" and "NaN" in str(requests[1].error)
    assert stats.prefill_positions == TOGETHER + 3 * BUCKET
    assert_equals_solo_run(requests[0], 8)
    assert_equals_solo_run(requests[2], 8)


@pytest.mark.parametrize("async_mode", [False, True])
@pytest.mark.parametrize(("where", "prefills"), [("device", 3), ("host", 0)])
def test_a_passing_fault_fails_nobody_and_costs_a_prefill_only_if_the_cache_is_lost(
    monkeypatch, where, prefills, async_mode
):
    engine, stats = compile_model(tiny_model(), async_mode=async_mode).engine, Stats()
    if where == "device":
        fail_on_call(monkeypatch, engine.runner.backend, "run", {5})
    else:
        fail_on_call(monkeypatch, engine.runner, "launch", {2})
    requests = [request(prompt, 8) for prompt in PROMPTS]
    with engine.session(stats):
        assert serve(engine, requests) == reference(tiny_model(), PROMPTS, max_new_tokens=8)
    assert stats.prefill_positions == TOGETHER + prefills * BUCKET


def test_a_request_whose_own_settings_fail_costs_the_others_nothing():
    def bans_all_after_two(input_ids, scores):
        return scores - torch.inf if input_ids.shape[1] > len(PROMPTS[0]) + 1 else scores

    engine, stats = compile_model(tiny_model()).engine, Stats()
    bad, good = request(PROMPTS[0], 8), request(PROMPTS[1], 8)
    bad.params = dataclasses.replace(bad.params, processors={"suppress_tokens": bans_all_after_two})
    with engine.session(stats):
        serve(engine, [bad, good])
    assert (bad.num_generated, stats.prefill_positions) == (2, BUCKET) and "No token" in str(bad.error)
    assert_equals_solo_run(good, 8)


@pytest.mark.parametrize("mode", ["device", "fused, host"])
def test_seeded_rows_with_a_draft_go_on_as_if_nothing_had_happened(monkeypatch, mode):
    model, keywords = make_pair(mode, tiny_model(), draft_model("partial"))
    keywords |= NO_GATE | {"do_sample": True, "seed": 1, "max_new_tokens": 14}
    expected = answers(model, PROMPTS, **keywords)
    client = TextClient(model, keywords)
    fail_on_call(monkeypatch, model.engine.runner.backend, "run", {7})
    requests = client.requests.build([Prompt(prompt) for prompt in PROMPTS], client.requests.base_options, 1)
    with client.session():
        assert serve(model.engine, requests) == expected
    assert client.stats.accepted_tokens


def test_a_model_that_no_longer_runs_is_reported(monkeypatch):
    engine = compile_model(tiny_model()).engine
    fail_on_call(monkeypatch, engine.runner.backend, "run", range(2, 99))
    with pytest.raises(RuntimeError, match="it broke"), engine.session():
        serve(engine, [request(PROMPTS[0], 8)])


def test_a_stop_rule_that_raises_fails_its_request_and_leaves_a_true_record():
    def stop(tokens):
        raise RuntimeError("it broke")

    engine = compile_model(tiny_model()).engine
    bad, good = request(PROMPTS[0], 8, stop=stop), request(PROMPTS[1], 8)
    again = request(PROMPTS[0] + [5, 6], 8, prefix_reuse=True)
    with engine.session():
        serve(engine, [bad, good])
        serve(engine, [again])
    assert bad.finish_reason == "error"
    assert_equals_solo_run(good, 8)
    assert_equals_solo_run(again, 8)


def test_a_request_whose_step_failed_before_its_prefix_was_copied_starts_again(monkeypatch):
    engine, prompt = compile_model(tiny_model()).engine, make_prompts(20)[0]
    fail_on_call(monkeypatch, engine.runner, "copy", {0})
    requests = [request(prompt, 6, prefix_reuse=True) for _ in range(2)]
    with engine.session():
        assert serve(engine, requests) == reference(tiny_model(), [prompt], max_new_tokens=6) * 2
