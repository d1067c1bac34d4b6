from nxd_generation.deepconf.voting import Trace, count_votes, has_consensus

TRACES = [
    Trace("", [], [], "eos", answer, score, has_vote=has_vote)
    for answer, score, has_vote in [("a", 3, True), ("a", 4, True), ("b", 9, True), ("c", 50, False)]
]


def test_one_sure_trace_outweighs_two_unsure_ones_but_not_in_a_plain_majority():
    assert list(count_votes(TRACES).items()) == [("b", 9), ("a", 7)]
    assert list(count_votes(TRACES, is_weighted=False).items()) == [("a", 2), ("b", 1)]


def test_consensus_is_a_share_of_the_weight():
    assert [has_consensus(votes, 0.95) for votes in ({"a": 19, "b": 1}, {"a": 18, "b": 1}, {})] == [True, False, False]
