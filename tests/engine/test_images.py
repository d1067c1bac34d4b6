"""Requests with images among others, under a server's budget for prompts."""

import random

import pytest

from nxd_generation.requests.builder import RequestBuilder
from nxd_generation.requests.options import Options
from nxd_generation.requests.prompts import Prompt
from tests.tiny import tiny_model
from tests.vision_models import OPTIONS, Picture, compile_model, each_family, inputs_of, make_prompt, reference


def request_for(ours, family, prompt, new_tokens):
    options = Options(max_new_tokens=new_tokens, prefix_reuse=True, suppress_tokens=tuple(OPTIONS["suppress_tokens"]))
    given = Prompt(prompt.tokens, image_inputs=inputs_of(family, [prompt]))
    return RequestBuilder(ours.engine.runner.capabilities).build([given], options)[0]


@pytest.mark.parametrize("budget", [5, 32])
@pytest.mark.parametrize("family", each_family(["gemma3", "qwen3_vl", "qwen3_5"]))
def test_requests_that_come_and_go_get_transformers_tokens(family, budget):
    ours, chance = compile_model(tiny_model(family), batch_size=3, prefill_buckets=[4, 16]), random.Random(0)
    parts = [9, 12, Picture(0), Picture(3), Picture(1)]
    prompts = [make_prompt(family, 9, *chance.choices(parts, k=chance.randrange(4)), 2) for _ in range(9)]
    requests = [request_for(ours, family, prompt, 5) for prompt in prompts]
    with ours.engine.session(prefill_budget=budget):
        for request in requests:
            ours.engine.add(request)
            for _ in range(chance.randrange(1, 5)):
                ours.engine.step()
        while not all(request.finish_reason for request in requests):
            ours.engine.step()
        last = next(index for index in range(8, -1, -1) if prompts[index].pixels)
        again = request_for(ours, family, prompts[last], 5)
        ours.engine.finish([again])
        prompts.append(prompts[last]._replace(tokens=[*again.tokens, 7]))
        requests.append(request_for(ours, family, prompts[-1], 5))
        ours.engine.finish(requests[-1:])
    assert [request.output_tokens for request in requests] == reference(tiny_model(family), prompts, max_new_tokens=5)
    assert requests[-1].num_reused == len(again.tokens) - 1


def test_a_running_request_waits_for_one_tile_at_a_time():
    ours = compile_model(tiny_model("idefics3"))
    running = request_for(ours, "idefics3", make_prompt("idefics3", 3), 30)
    tiled = request_for(ours, "idefics3", make_prompt("idefics3", *map(Picture, range(4))), 1)
    tiles_by_token = {}
    with ours.engine.session(prefill_budget=32):
        ours.engine.add(running)
        ours.engine.step()
        ours.engine.add(tiled)
        while not tiled.finish_reason:
            ours.engine.step()
            tiles_by_token[running.num_generated] = ours.engine.stats.encoder_positions // 36
    assert list(tiles_by_token.values()) == [1, 2, 3, 4]
