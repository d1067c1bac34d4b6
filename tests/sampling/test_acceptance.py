"""The rules by exact enumeration: every draft, and a grid of uniforms fine enough to hit each threshold's cell."""

import itertools
from collections import Counter

import pytest
import torch

from nxd_generation.ops import Ops
from nxd_generation.sampling.acceptance import accept_greedy, accept_sampled
from nxd_generation.sampling.vocabulary import Vocabulary

GRID = (torch.arange(60) + 0.5) / 60


def accept(p, q, drafts, uniforms, by_block, waived=False):
    """p, q: (steps, vocabulary). uniforms: (batch, drafts)."""
    batch = len(uniforms)
    p, q = (torch.tensor(x).expand(batch, -1, -1) for x in (p, q))
    drafts = torch.tensor(drafts).float().expand(batch, -1)[..., None]
    flags = torch.full((batch, 1, 1), by_block), torch.full(drafts.shape, waived)
    accepted, weights = accept_sampled(p, q, drafts, uniforms[..., None], *flags, Vocabulary.whole(p, Ops()))
    return accepted.flatten().long(), (weights / weights.sum(-1, keepdim=True))[:, 0]


def enumerate_round(p, q, by_block, stops_after=None):
    """The mean number accepted, and the distribution of three tokens when p supplies those that the round does not."""
    mean, sequences = 0.0, Counter()
    for drafts in itertools.product(range(2), repeat=2):
        chance = q[drafts[0]] * q[drafts[1]]
        drafts = (drafts[0], -1) if drafts[0] == stops_after else drafts
        accepted, finals = accept([p] * 3, [q] * 2, drafts, torch.cartesian_prod(GRID, GRID), by_block)
        mean += chance * accepted.double().mean().item()
        for count, token in itertools.product(range(3), range(2)):
            share = finals[accepted == count, token].double().sum().item() / len(accepted)
            for rest in itertools.product(range(2), repeat=2 - count) if share else ():
                sequences[(*drafts[:count], token, *rest)] += chance * share * probability(p, rest)
    return mean, sequences


def probability(p, tokens):
    return torch.tensor(p).double()[list(tokens)].prod().item()


@pytest.mark.parametrize(("by_block", "mean"), [(False, 10 / 9), (True, 11 / 9)])
def test_the_papers_example(by_block, mean):
    assert enumerate_round([1 / 3, 2 / 3], [2 / 3, 1 / 3], by_block)[0] == pytest.approx(mean, abs=1e-6)


@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("stops_after", [None, 0, 1])
@pytest.mark.parametrize(
    ("p", "q"),
    [([1 / 3, 2 / 3], [2 / 3, 1 / 3]), ([0.5, 0.5], [1.0, 0.0]), ([1.0, 0.0], [0.5, 0.5]), ([0.3, 0.7], [0.3, 0.7])],
)
def test_output_is_exactly_the_targets_even_if_a_draft_ends_on_its_own_token(p, q, stops_after, by_block):
    _, sequences = enumerate_round(p, q, by_block, stops_after)
    for tokens in itertools.product(range(2), repeat=3):
        assert sequences[tokens] == pytest.approx(probability(p, tokens), abs=1e-6)


@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("waived", [False, True])
def test_nothing_admits_an_impossible_token(by_block, waived):
    accepted, final = accept([[0.0, 1.0]] * 2, [[0.5, 0.5]], [0], torch.zeros(1, 1), by_block, waived)
    assert (accepted.item(), final.tolist()) == (0, [[0, 1]])


def test_an_empty_residual_falls_back_to_the_target():
    accepted, final = accept([[0.25, 0.75]] * 2, [[0.25, 0.75]], [0], torch.ones(1, 1), by_block=False)
    assert (accepted.item(), final.tolist()) == (0, [[0.25, 0.75]])


def test_greedy_keeps_the_matching_prefix():
    best = torch.tensor([5.0, 6, 7, 8]).expand(4, 4)[..., None]
    drafts = torch.tensor([[5.0, 6, 7], [5, 0, 7], [5, -1, -1], [0, 6, 0]])[..., None]
    waived = torch.tensor([[0, 0, 0], [0, 0, 0], [1, 1, 1], [1, 0, 0]]).bool()[..., None]
    assert accept_greedy(best, drafts, waived).flatten().tolist() == [3, 1, 1, 2]
