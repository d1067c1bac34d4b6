"""How sure the model is at one position, for DeepConf (Fu et al. 2025, arXiv 2508.15260). Higher is surer."""

from torch import Tensor

from ..ops import at_least, fill
from .vocabulary import Vocabulary

TOP_K = 20


def top_k_confidence(logits: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Minus the mean log-probability of the 20 likeliest tokens, from raw logits (..., vocabulary); (..., 1)."""
    top, _ = vocabulary.topk(logits, min(TOP_K, vocabulary.size))
    best = top[..., :1]
    return vocabulary.sum((logits - best).exp()).log() + best - top.mean(-1, keepdim=True)


def candidates_confidence(logprobs: Tensor, kept: Tensor, tokens: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Minus the mean of logprobs (..., vocabulary) over what the filters `kept`, less the chosen tokens (..., 1).

    It is 0 if there is no other candidate.
    """
    others = kept & (vocabulary.ids != tokens)
    return vocabulary.sum(fill(-logprobs, others)) / at_least(vocabulary.sum(others.float()), 1)
