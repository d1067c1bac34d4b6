import functools
import tracemalloc
from unittest import mock

import pytest

from nxd_generation.engine.engine import Engine
from nxd_generation.engine.request import Request
from nxd_generation.sampling.params import SamplingParams
from tests.tiny import build_model, compile_model, compiled, make_prompts, reference, run, tiny_model, tiny_tokenizer


def request(prompt, new_tokens):
    return Request(list(prompt), SamplingParams(prompt_length=len(prompt)), len(prompt) + new_tokens)


@functools.cache
def long_model():
    source = build_model(max_position_embeddings=4096)
    return compile_model(source, "cpu", batch_size=1, sequence_length=4096, prefill_buckets=[256], speculation_length=3)


def finish(engine):
    while engine.has_work:
        engine.step()


def assert_equals_solo_run(done, new_tokens):
    prompt = done.tokens[: done.params.prompt_length]
    assert done.tokens == prompt + reference(tiny_model(), [prompt], max_new_tokens=new_tokens)[0]
    assert done.finish_reason == "length"


@pytest.mark.parametrize("backend", ["eager", "cpu"])
def test_admitting_a_request_does_not_disturb_a_running_one(backend):
    engine, (long, short) = Engine(compiled(backend=backend)._runner), make_prompts(9, 1)
    first, second = request(long, 20), request(short, 5)
    engine.add(first)
    for _ in range(7):
        engine.step()
    engine.add(second)
    finish(engine)
    assert_equals_solo_run(first, 20)
    assert_equals_solo_run(second, 5)


@pytest.mark.parametrize(("slots", "count"), [(1, 1), (1, 3), (4, 4), (4, 5), (4, 12)])
def test_excess_requests_wait_and_each_is_prefilled_once(slots, count):
    engine = Engine(compiled(batch_size=slots)._runner)
    requests = [request(prompt, 2 + i % 5) for i, prompt in enumerate(make_prompts(*[6] * count))]
    for each in requests:
        engine.add(each)
    finish(engine)
    assert engine.stats.prefill_positions == 16 * count
    for i, each in enumerate(requests):
        assert_equals_solo_run(each, 2 + i % 5)


def test_an_aborted_request_frees_the_lowest_slot_for_the_next():
    engine = Engine(compiled(batch_size=3)._runner)
    requests = [request(prompt, 10) for prompt in make_prompts(4, 5, 6, 7, 8)]
    for each in requests:
        engine.add(each)
    engine.step()
    for index in (2, 0, 3):
        engine.abort(requests[index])
    finish(engine)
    assert (requests[4].slot, requests[3].num_generated, requests[0].finish_reason) == (0, 0, "stop")
    assert_equals_solo_run(requests[1], 10)
    assert_equals_solo_run(requests[4], 10)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "repetition_penalty": 1.2},
        {"stop_strings": "abcabc"},
        {"prompt_lookup_num_tokens": 2},
    ],
)
def test_a_step_copies_nothing_that_grows_with_the_context(options):
    model = long_model()

    def bytes_a_step(length):
        peaks = []

        def note(self, step=Engine.step):
            tracemalloc.start()
            try:
                return step(self)
            finally:
                peaks.append(tracemalloc.get_traced_memory()[1])
                tracemalloc.stop()

        with mock.patch.object(Engine, "step", note):
            run(model, make_prompts(length), max_new_tokens=12, tokenizer=tiny_tokenizer(), **options)
        return min(peaks[1:-2])

    assert bytes_a_step(4000) < bytes_a_step(200) + 4000  # a copy of the tokens would add 8 bytes for each
