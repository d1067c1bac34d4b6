import pytest
import torch

from nxd_generation import NxDNeuronConfig, Sampler, prepare_sampling_params
from tests.distributions import fit

CONFIG = NxDNeuronConfig(max_topk=8)


def test_parameters_are_top_k_top_p_temperature():
    assert prepare_sampling_params(2).tolist() == [[1, 1, 1]] * 2
    assert prepare_sampling_params(2, [3, 4], 0.5, torch.tensor([2.0])).tolist() == [[3, 0.5, 2], [4, 0.5, 2]]


@pytest.mark.parametrize("bad", [{"top_k": 1.5}, {"top_k": [1, 2, 3]}, {"top_p": 1.1}, {"temperature": -1}])
def test_bad_parameters_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        prepare_sampling_params(2, **bad)


def test_rows_have_their_own_settings():
    logits = torch.tensor([0.5, 0.3, 0.2]).log().expand(6000, 3)
    params = prepare_sampling_params(4, [1, 0, -1, 3], [1, 0.7, 1, 1], [1, 1, 0.5, 0]).repeat(1500, 1)
    tokens = Sampler(CONFIG)(logits, params).reshape(-1, 4).T.tolist()
    assert set(tokens[0]) == set(tokens[3]) == {0}
    assert fit(tokens[1], {0: 0.625, 1: 0.375}) > 1e-3
    assert fit(tokens[2], {0: 25 / 38, 1: 9 / 38, 2: 4 / 38}) > 1e-3


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(0, 1.0, 40), (20, 1.0, 20), (0, 0.51, 21)])
def test_more_than_max_topk_tokens_stay_reachable(top_k, top_p, kept):
    logits = -1e-4 * torch.arange(40.0).expand(2000, 40)
    tokens = Sampler(CONFIG, on_cpu=True)(logits, prepare_sampling_params(2000, top_k, top_p))
    assert set(tokens.tolist()) == set(range(kept))


def test_without_do_sample_it_is_greedy():
    logits = torch.randn(5, 50)
    assert Sampler(CONFIG, do_sample=False)(logits, prepare_sampling_params(5, 8)).equal(logits.argmax(-1).int())


@pytest.mark.filterwarnings("ignore")
def test_traced_it_takes_uniforms_and_marks_overflow():
    sampler, logits, uniforms = Sampler(CONFIG), -1e-4 * torch.arange(40.0).expand(2, 40), torch.tensor([0.9, 0.9])
    example = (logits, prepare_sampling_params(2), uniforms)
    traced = torch.jit.trace(lambda x, params, u: sampler(x, params, uniforms=u), example, check_trace=False)
    assert traced(logits, prepare_sampling_params(2, [4, 20]), uniforms).tolist() == [3, -1]
    with pytest.raises(ValueError, match="uniforms"):
        torch.jit.trace(sampler, example[:2])
