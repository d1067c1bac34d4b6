"""The sampler inside a graph: logits in, one small result out."""

from enum import IntEnum

import torch
from torch import Tensor

from ..ops import at_least, constant, zeros
from .draw import draw
from .filters import filtered_probs
from .params import Settings
from .penalties import penalise
from .vocabulary import Vocabulary

TINY = 1e-37  # keeps a logarithm finite


class Result(IntEnum):
    """The last dimension of a graph's result."""

    TOKEN = 0
    SAMPLED_LOGPROB = 1
    OVERFLOW = 2
    LOGPROB = 3


def is_set(flag: Tensor) -> Tensor:
    return flag > constant(0, flag)


def choose(
    logits: Tensor,
    history: Tensor,
    positions: Tensor,
    settings: Settings,
    uniform: Tensor,
    vocabulary: Vocabulary,
    max_topk: int,
) -> Tensor:
    """Pick each row's next token; gives (batch, 1, Result).

    logits: (batch, 1, vocabulary). history: (batch, context). positions: (batch, 1). uniform: (batch, 1, 1).
    """
    ops = vocabulary.ops
    scores = ops.only_if(
        settings.is_penalised, lambda: penalise(logits, history, positions, settings, vocabulary), logits
    )
    best = vocabulary.argmax(scores)
    greedy = torch.cat([best, zeros((*best.shape[:-1], 2), best)], -1)

    def sample() -> Tensor:
        probs, overflow = filtered_probs(scores, settings, vocabulary, max_topk)
        token = draw(probs, uniform, vocabulary)
        logprob = at_least(vocabulary.pick(probs, token), TINY).log()
        return torch.where(is_set(settings.is_sampled), torch.cat([token, logprob, overflow.float()], -1), greedy)

    picked = ops.only_if(settings.is_sampled, sample, greedy)
    return _complete(picked, logits, scores, settings, vocabulary)


def _complete(picked: Tensor, logits: Tensor, scores: Tensor, settings: Settings, vocabulary: Vocabulary) -> Tensor:
    """Add to picked (batch, steps, 3) the model's log-probability, and a greedy row's after penalties."""
    token, sampled = picked[..., :1], picked[..., 1:2]
    # A NaN in the model reaches every logit. The flag sends that row to the host, which reports it.
    overflow = picked[..., 2:] + logits[..., :1].isnan()

    def compute() -> Tensor:
        raw = vocabulary.pick(vocabulary.log_softmax(logits), token)
        penalised = vocabulary.pick(vocabulary.log_softmax(scores), token)
        return torch.cat([token, torch.where(is_set(settings.is_sampled), sampled, penalised), overflow, raw], -1)

    unreported = torch.cat([token, sampled, overflow, zeros(token.shape, token)], -1)
    return vocabulary.ops.only_if(settings.logprobs, compute, unreported)
