"""What a row's earlier tokens do to its scores."""

import torch
from torch import Tensor

from ..ops import MASKED, constant, fill
from .params import Settings
from .vocabulary import Vocabulary


def penalise(logits: Tensor, history: Tensor, positions: Tensor, settings: Settings, vocabulary: Vocabulary) -> Tensor:
    """Apply the three penalties, and hold EOS back before `min_length`.

    logits: (batch, steps, vocabulary). history: (batch, context) tokens by position. positions: (batch, steps), of
    the token that each step follows. History past it is stale and does not count.
    """
    tokens = history[:, None, :].float()
    position = positions[..., None].float()
    index = torch.arange(history.shape[1], dtype=torch.float32, device=logits.device)
    past = index <= position
    zero = constant(0, logits)

    seen = vocabulary.count(tokens, past) > zero
    penalty = settings.repetition_penalty
    scores = torch.where(seen, torch.where(logits < zero, logits * penalty, logits / penalty), logits)

    generated = vocabulary.count(tokens, past & (index >= settings.prompt_length))
    scores = scores - generated * settings.frequency_penalty - (generated > zero).float() * settings.presence_penalty

    too_short = (position + 1 < settings.min_length).expand(-1, -1, settings.banned.shape[-1])
    allowed = vocabulary.count(settings.banned, too_short) == zero
    # A penalty below 1 would otherwise lift masked columns.
    return fill(scores, allowed & (logits > constant(MASKED, logits)), MASKED)
