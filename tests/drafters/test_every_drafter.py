"""What every way of drafting has to pass."""

from dataclasses import replace

import pytest

from nxd_generation.backends.xla.hlo import parse_hlo
from nxd_generation.backends.xla.rules import apply_rules
from tests.backends import parity
from tests.backends.parity import lower_graphs
from tests.distributions import continuations, fit
from tests.drafters.cases import CASES, MULTI_TOKEN, case, compiled_case
from tests.drafts import counts
from tests.tiny import Recorder, make_prompts, reference, run

PROMPTS = make_prompts(7, 1, 19)
# The others use the verify graph, which tests/backends covers.
IN_GRAPH = ["early exit", "eagle", MULTI_TOKEN]


def drafted(name, prompts=PROMPTS, side="left", **options):
    return run(compiled_case(name), prompts, side, **case(name).options | options)


def expected(name, **options):
    return reference(case(name).target, PROMPTS, **penalty(name), **options)


def penalty(name):
    return {"repetition_penalty": case(name).options.get("repetition_penalty", 1.0)}


@pytest.mark.parametrize("name", CASES)
def test_greedy_equals_plain_decoding_in_a_ragged_batch(name):
    wanted = expected(name, max_new_tokens=24)
    assert len(set(wanted[0])) > 4
    for side, options in (("left", {}), ("right", {"output_scores": True})):
        output = drafted(name, side=side, max_new_tokens=24, **options)
        assert output.answers == wanted
        assert case(name).acceptance < output.stats.accepted_tokens / output.stats.drafted_tokens < 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The prompt and its budget")
@pytest.mark.parametrize("name", CASES)
def test_stopping_is_exact(name):
    whole = expected(name, max_length=64)
    assert drafted(name, max_new_tokens=99).answers == whole
    for step in range(1, 7):
        assert drafted(name, max_new_tokens=step).answers == [row[:step] for row in whole]
        eos, streamer = [row[step] for row in whole], Recorder()
        output = drafted(name, max_new_tokens=20, eos_token_id=eos, streamer=streamer)
        assert output.answers == [row[: 1 + min(row.index(token) for token in set(eos) & set(row))] for row in whole]
        assert output.finish_reasons == ["eos"] * 3 and streamer.tokens.equal(output.sequences[:, 19:])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.any_stack
def test_sampling_keeps_the_distribution(name):
    filters, prompt = {"top_k": 3, "temperature": 0.8} | penalty(name), PROMPTS[0]
    if name == "lookup":
        filters["temperature"] = 8.0  # its penalty stretches the scores
    output = drafted(name, [prompt], do_sample=True, seed=0, max_new_tokens=4, num_return_sequences=400, **filters)
    assert 0 < output.stats.accepted_tokens < output.stats.drafted_tokens
    assert fit([tuple(row) for row in output.answers], continuations(case(name).target, prompt, 4, **filters)) > 1e-3


@pytest.mark.parametrize("name", CASES)
def test_fuzzy_acceptance_works_or_is_refused(name):
    options = {"max_new_tokens": 12, "fsd_threshold": 1.0, "fsd_div_type": "tv"}
    if name in ("lookup", "own", "other tokenizer"):
        with pytest.raises(ValueError, match="`fsd_threshold` needs"):
            drafted(name, **options)
        if name != "other tokenizer":
            return
        options |= {"do_sample": True, "top_k": 0}
    _, offered, accepted = counts(drafted(name, **options))
    assert accepted == offered > 0


@pytest.mark.parametrize("name", IN_GRAPH)
def test_the_cpu_back_end_runs_the_graphs(name):
    target, _, fused, fields, _ = case(name)
    parity.assert_graphs_match_eager(target, "cpu", fused, speculation_length=3, **fields)


@pytest.mark.xla
@pytest.mark.parametrize("name", IN_GRAPH)
def test_xla_runs_the_graphs(name):
    target, _, fused, fields, _ = case(name)
    parity.assert_graphs_match_eager(target, "xla", fused, speculation_length=3, cache_buckets=None, **fields)


@pytest.mark.xla
@pytest.mark.parametrize(("dtype", "degree"), [("float32", 1), ("bfloat16", 2)])
@pytest.mark.parametrize("name", IN_GRAPH)
def test_the_graphs_pass_check(name, dtype, degree):
    blueprint = compiled_case(name).engine.runner.backend.blueprint
    blueprint = replace(blueprint, config=replace(blueprint.config, torch_dtype=dtype, tp_degree=degree))
    for shape, hlo in lower_graphs(blueprint):
        assert [str(finding) for finding in apply_rules(parse_hlo(hlo))] == [], shape.name


@pytest.mark.xla
@pytest.mark.parametrize(
    "names",
    [
        ["early exit"],
        ["eagle"],
        pytest.param(["multi-token"], marks=pytest.mark.transformers5),
        ["other tokenizer", "own", "generator"],
    ],
)
def test_the_neuron_stand_in_accepts_what_eager_accepts(machine, names):
    machine.install_sdk().plug_in()
    model = case(names[0]).compile("neuron", tp_degree=2, batch_size=3, sequence_length=32)
    for name in names:
        for options in ({}, {"do_sample": True, "seed": 0}):
            ours, eager = (
                run(model, PROMPTS, max_new_tokens=9, **case(name).options, **options),
                drafted(name, max_new_tokens=9, **options),
            )
            assert (ours.answers, counts(ours)) == (eager.answers, counts(eager)) and ours.stats.accepted_tokens
