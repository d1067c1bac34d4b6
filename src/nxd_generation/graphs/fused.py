"""The drafting half of a fused graph: the draft model's steps, unrolled."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..modeling.decoder import Decoder
from ..ops import Placement, fill, zeros
from ..sampling.choose import Chooser, Drafts


def draft_in_graph(
    draft: Decoder,
    chooser: Chooser,
    tokens: Tensor,
    starts: Tensor,
    counts: Tensor,
    uniforms: Tensor,
    place: Callable[[Tensor, Tensor, int], Placement],
    remember: Callable[[Tensor, Placement], Tensor],
) -> tuple[Drafts, Tensor]:
    """Up to counts - 1 drafts a row, and their confidences (batch, drafts, 1).

    tokens: (batch, 2), a row's last two, of which the second sits at starts (batch, 1). The first step takes both,
    because after a fully accepted round the draft has seen neither. uniforms: (batch, drafts, 1).
    """
    vocabulary = chooser.vocabulary.width
    skipped = zeros((len(tokens), 1, 2 + 2 * vocabulary), tokens)

    def run(step: int, tokens: Tensor, alive: Tensor) -> Tensor:
        width = tokens.shape[1]
        at = place(starts + (step + 1 - width), alive.long() * width, width)
        last = torch.ones(len(tokens), dtype=torch.long, device=tokens.device) if width > 1 else None
        logits = draft(tokens, at, last)
        scores = chooser.penalise(logits, remember(tokens, at), at.positions[:, -1:])
        return torch.cat([chooser.propose(scores, uniforms[:, step : step + 1]), logits], -1)

    steps, offered = [], []
    alive = counts > 1
    for step in range(uniforms.shape[1]):
        steps.append(chooser.ops.only_if(alive, partial(run, step, tokens, alive), skipped))
        offered.append(alive)
        tokens, confidence = steps[-1][..., 0].long(), steps[-1][..., 1]
        # As in transformers, an unsure token is still offered, and is the last.
        alive = alive & (counts > step + 2) & (confidence >= chooser.settings.min_confidence[:, 0])

    packed = torch.cat(steps, 1)
    drafts = fill(packed[..., :1], torch.cat(offered, 1)[..., None], -1)
    probs, logits = packed[..., 2 : 2 + vocabulary], packed[..., 2 + vocabulary :]
    # A confidence of -1 tells the host that the draft's logits are NaN.
    return Drafts(drafts, probs, logits), fill(packed[..., 1:2], ~logits[..., :1].isnan(), -1)
