import itertools
import pickle

import pytest

from nxd_generation.drafters.schedule import ConfidenceGate, DraftLength, Pacer
from tests.drafts import NO_GATE, counts, make_pair, pair
from tests.tiny import make_prompts, pad, reference, run, tiny_model

PROMPTS = make_prompts(7)


def test_the_heuristic_adds_two_or_takes_one_within_the_width_for_each_slot():
    length, seen = DraftLength(2, limit=5, adapts=True), []
    for accepted_all in (True, True, True, False, False, False, False, False):
        length.update(0, length.of(0), length.of(0) if accepted_all else 0)
        seen.append(length.of(0))
    assert (seen, length.of(1)) == ([4, 5, 5, 4, 3, 2, 1, 1], 2)


@pytest.mark.parametrize("mode", ["device", "fused"])
@pytest.mark.parametrize(
    ("schedule", "first", "second"),
    [
        ("constant", (5, 5, 5), (5, 5, 5)),
        ("heuristic_transient", (3, 7, 7), (3, 7, 7)),
        ("heuristic", (3, 7, 7), (3, 7, 7)),
    ],
)
def test_schedules_in_generate(mode, schedule, first, second):
    model, options = make_pair(mode, tiny_model(), tiny_model())
    options |= {"num_assistant_tokens": 1, "num_assistant_tokens_schedule": schedule, **NO_GATE}
    assert [counts(run(model, PROMPTS, max_new_tokens=11, **options)) for _ in range(2)] == [first, second]
    # Only `heuristic` starts where the last call ended.
    assert counts(run(model, PROMPTS, max_new_tokens=5, **options))[0] == (1 if schedule == "heuristic" else 2)


@pytest.mark.parametrize("mode", ["device", "host", "fused on cpu"])
def test_a_draft_ends_after_its_first_unsure_token(mode, monkeypatch):
    monkeypatch.setattr(ConfidenceGate, "update", lambda *_: None)
    model, options = pair(mode, "perfect")
    output = run(model, PROMPTS, max_new_tokens=40, assistant_confidence_threshold=0.1, **options)
    confidences = tiny_model()(**pad([PROMPTS[0] + output.answers[0]])).logits[0, 6:-1].softmax(-1).amax(-1).tolist()
    done, lengths = 1, []
    while limit := max(0, min(3, 39 - done)):
        lengths.append(next((i + 1 for i in range(limit) if confidences[done + i] < 0.1), limit))
        done += lengths[-1] + 1
    assert counts(output) == (len(lengths), sum(lengths), sum(lengths)) and {1, 3} <= set(lengths)


def test_the_threshold_moves_to_where_misses_cost_least():
    gate = ConfidenceGate(0.4, adapts=True)
    gate.update([0.905, 0.605, 0.305, 0.999], accepted=2)  # the last was never judged
    assert gate.threshold == 0.4
    gate.update([0.805, 0.705, 0.205], accepted=2)
    assert gate.threshold == pytest.approx(0.6)
    gate.update([0.105, 0.155], accepted=2)  # stopping two good drafts of six costs as much as two bad ones pass
    gate.update([0.125], accepted=1)
    assert gate.threshold == pytest.approx(0.1)
    for frozen in (ConfidenceGate(0.4, adapts=False), ConfidenceGate(0, adapts=True)):
        before = frozen.threshold
        for _ in range(9):
            frozen.update([0.9, 0.1], accepted=1)
        assert frozen.threshold == before


def simulate(tokens_a_round, steps=1000):
    """Speed against plain decoding when a round costs 1.6 plain steps."""
    pacer, tokens, seconds = Pacer(), 0, 0.0
    while tokens < steps:
        if pacer.is_drafting:
            gained = tokens_a_round(tokens)
            pacer.record_round(gained, 1.6)
            tokens, seconds = tokens + gained, seconds + 1.6
        else:
            pacer.record_plain_step(1.0)
            tokens, seconds = tokens + 1, seconds + 1
    return tokens / seconds


def test_auto_stops_a_losing_draft_keeps_a_winning_one_and_probes_again():
    assert simulate(lambda _: 1, steps=100) > 0.94 and simulate(lambda _: 1) > 0.98
    lengths = itertools.cycle([1, 1, 5, 1, 5, 5])
    assert simulate(lambda _: next(lengths)) > 1.8
    assert simulate(lambda position: 1 if position < 100 else 4) > 2


@pytest.mark.parametrize("mode", ["device", "subclasses", "fused on cpu"])
def test_auto_in_generate_pauses_and_the_draft_catches_up(mode, monkeypatch):
    # A scripted clock: every round looks ten times as slow as a plain step.
    monkeypatch.setattr(
        Pacer, "record_round", lambda self, tokens, _, record=Pacer.record_round: record(self, tokens, 10)
    )
    monkeypatch.setattr(Pacer, "record_plain_step", lambda self, _, record=Pacer.record_plain_step: record(self, 1))
    for kind, accepted in [("perfect", 6), ("useless", 0)]:
        model, options = pair(mode, kind)
        output = run(model, PROMPTS, max_new_tokens=50, num_assistant_tokens_schedule="auto", **options, **NO_GATE)
        assert output.answers == reference(tiny_model(), PROMPTS, max_new_tokens=50) and counts(output) == (
            2,
            6,
            accepted,
        )


def test_the_heuristic_yields_to_a_new_length_and_leaves_nothing_on_the_model():
    model, options = make_pair("subclasses", tiny_model(), tiny_model())
    options |= {"num_assistant_tokens_schedule": "heuristic", **NO_GATE}
    run(model, PROMPTS, max_new_tokens=9, **options)
    assert counts(run(model, PROMPTS, max_new_tokens=5, num_assistant_tokens=1, **options))[0] == 2
    assert pickle.loads(pickle.dumps(model)).neuron_config == model.neuron_config
