"""The drafting half of a fused graph: the draft's steps, unrolled."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..modeling.decoder import Decoder
from ..modeling.predictor import Predictor
from ..ops import Placement, fill, zeros
from ..sampling.choose import Chooser, Drafts


class Stepper(NamedTuple):
    """How a draft goes from one token to the next."""

    advance: Callable[..., tuple[Tensor, ...]]  # (tokens, placement, *carried) to (logits, *carried)
    tokens: Tensor  # (batch, 1 or 2), for the first step
    carried: tuple[Tensor, ...] = ()  # none, or one of (batch, 1, size)
    by_argmax: bool = False  # even for sampled rows


def by_draft_model(draft: Decoder, tokens: Tensor) -> Stepper:
    """The first step takes both of tokens (batch, 2): after a fully accepted round the draft has seen neither."""

    def advance(tokens: Tensor, at: Placement) -> tuple[Tensor, ...]:
        last = torch.ones(len(tokens), dtype=torch.long, device=tokens.device) if tokens.shape[1] > 1 else None
        return draft(tokens, at, last)[:1]

    return Stepper(advance, tokens)


def by_early_exit(target: Decoder, layers: int, tokens: Tensor) -> Stepper:
    """The first layers write to the target's own cache. Verifying writes over it."""

    def advance(tokens: Tensor, at: Placement) -> tuple[Tensor, ...]:
        with target.first_layers(layers):
            return target(tokens, at)[:1]

    return Stepper(advance, tokens[:, 1:])


def by_predictor(predictor: Predictor, tokens: Tensor, hidden: Tensor, start: Placement) -> Stepper:
    """hidden (batch, 1, size) is the target's state before the last token, which sits at `start`."""

    def advance(tokens: Tensor, at: Placement, hidden: Tensor) -> tuple[Tensor, ...]:
        logits, hidden = predictor.predict(tokens, hidden.to(predictor.dtype), start)
        return logits, hidden.float()

    return Stepper(advance, tokens[:, 1:], (hidden.float(),), by_argmax=True)


def draft_in_graph(
    stepper: Stepper,
    chooser: Chooser,
    starts: Tensor,
    counts: Tensor,
    uniforms: Tensor,
    place: Callable[[Tensor, Tensor, int], Placement],
    remember: Callable[[Tensor, Placement], Tensor],
) -> tuple[Drafts, Tensor]:
    """Up to counts - 1 drafts a row, and their confidences (batch, drafts, 1).

    A row's last token sits at starts (batch, 1). uniforms: (batch, drafts, 1).
    """
    vocabulary, tokens, carried = chooser.vocabulary.width, stepper.tokens, stepper.carried
    end = 2 + 2 * vocabulary
    skipped = zeros((len(tokens), 1, end + sum(each.shape[-1] for each in carried)), tokens)

    def run(step: int, tokens: Tensor, alive: Tensor, carried: tuple[Tensor, ...]) -> Tensor:
        width = tokens.shape[1]
        at = place(starts + (step + 1 - width), alive.long() * width, width)
        logits, *onward = stepper.advance(tokens, at, *carried)
        scores = chooser.penalise(logits, remember(tokens, at), at.positions[:, -1:])
        proposal = chooser.propose(scores, None if stepper.by_argmax else uniforms[:, step : step + 1])
        return torch.cat([proposal, logits, *onward], -1)

    steps, offered = [], []
    alive = counts > 1
    for step in range(uniforms.shape[1]):
        taken = chooser.ops.only_if(alive, partial(run, step, tokens, alive, carried), skipped)
        steps.append(taken[..., :end])
        offered.append(alive)
        tokens, confidence, carried = taken[..., 0].long(), taken[..., 1], tuple(taken[..., end:] for _ in carried)
        # As in transformers, an unsure token is still offered, and is the last.
        alive = alive & (counts > step + 2) & (confidence >= chooser.settings.min_confidence[:, 0])

    packed = torch.cat(steps, 1)
    drafts = fill(packed[..., :1], torch.cat(offered, 1)[..., None], -1)
    probs, logits = packed[..., 2 : 2 + vocabulary], packed[..., 2 + vocabulary :]
    # A confidence of -1 tells the host that the draft's logits are NaN.
    return Drafts(drafts, probs, logits), fill(packed[..., 1:2], ~logits[..., :1].isnan(), -1)
