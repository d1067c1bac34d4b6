"""The drafting half of a fused graph: the draft's steps, unrolled."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..modeling.decoder import Decoder
from ..modeling.eagle import EagleHead
from ..modeling.predictor import Predictor
from ..modeling.state import TokenHistory
from ..ops import Placement, fill, zeros
from ..sampling.device import DeviceSampler, Drafts
from .inputs import Spans


class Proposer(ABC):
    """How a draft goes from one token to the next."""

    first_tokens: Tensor  # (batch, 1 or 2), for the first step
    first_hidden: Tensor | None = None  # (batch, 1, size) float32, if each step hands a hidden state to the next
    is_greedy: bool = False  # even for sampled rows

    @abstractmethod
    def step(self, tokens: Tensor, at: Placement, hidden: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The logits (batch, 1, vocabulary) after tokens (batch, 1 or 2), and the next step's `hidden`."""


class DraftModelProposer(Proposer):
    """A model with a cache of its own. It starts from two tokens: after a fully accepted round it has seen neither."""

    def __init__(self, draft: Decoder, last_two: Tensor) -> None:
        self.draft = draft
        self.first_tokens = last_two

    def step(self, tokens: Tensor, at: Placement, hidden: Tensor | None) -> tuple[Tensor, None]:
        last = torch.ones(len(tokens), dtype=torch.long, device=tokens.device) if tokens.shape[1] > 1 else None
        return self.draft(tokens, at, last).logits, None


class EarlyExitProposer(Proposer):
    """The target's first layers. They write to its own cache, and verifying writes over that."""

    def __init__(self, target: Decoder, num_layers: int, last_token: Tensor) -> None:
        self.target = target
        self.num_layers = num_layers
        self.first_tokens = last_token

    def step(self, tokens: Tensor, at: Placement, hidden: Tensor | None) -> tuple[Tensor, None]:
        with self.target.first_layers(self.num_layers):
            return self.target(tokens, at).logits, None


class PredictorProposer(Proposer):
    """A multi-token predictor. hidden (batch, 1, size) is the target's state before the last token, at `start`."""

    is_greedy = True

    def __init__(self, predictor: Predictor, last_token: Tensor, hidden: Tensor, start: Placement) -> None:
        self.predictor = predictor
        self.first_tokens = last_token
        self.first_hidden = hidden.float()
        self.start = start

    def step(self, tokens: Tensor, at: Placement, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        assert hidden is not None
        output = self.predictor.predict(tokens, hidden.to(self.predictor.dtype), self.start)
        return output.logits, output.hidden.float()


class EagleProposer(Proposer):
    """An EAGLE-3 head. It starts from the target's state before the last token, at `start`, and goes on from its own.

    Its steps write to its cache, and verifying writes over that from the target's states.
    """

    def __init__(self, head: EagleHead, last_token: Tensor, start: Placement) -> None:
        self.head = head
        self.first_tokens = last_token
        self.first_hidden = head.state_before(start).float()

    def step(self, tokens: Tensor, at: Placement, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        assert hidden is not None
        output = self.head.predict(tokens, hidden.to(self.head.dtype), at)
        return output.logits, output.hidden.float()


class DraftLoop:
    """Runs a proposer for a round. `place` lays out a step from its starts, counts and width."""

    def __init__(
        self,
        proposer: Proposer,
        sampler: DeviceSampler,
        history: TokenHistory,
        place: Callable[[Tensor, Tensor, int], Placement],
    ) -> None:
        self.proposer = proposer
        self.sampler = sampler
        self.history = history
        self.place = place

    def run(self, spans: Spans, uniforms: Tensor) -> tuple[Drafts, Tensor]:
        """Up to counts - 1 drafts a row, and their confidences (batch, drafts, 1). uniforms: (batch, drafts, 1)."""
        tokens = self.proposer.first_tokens
        hidden = self.proposer.first_hidden
        # `only_if` gives one tensor, so a step packs its token, confidence, probabilities, logits and hidden state.
        logits_start = 2 + self.sampler.vocabulary.width
        logits_end = logits_start + self.sampler.vocabulary.width
        hidden_size = 0 if hidden is None else hidden.shape[-1]
        skipped = zeros((len(tokens), 1, logits_end + hidden_size), tokens)

        steps = []
        offered = []
        is_drafting = spans.counts > 1
        for index in range(uniforms.shape[1]):
            compute = partial(self._step, index, tokens, hidden, spans.starts, is_drafting, uniforms)
            step = self.sampler.ops.only_if(is_drafting, compute, skipped)
            steps.append(step[..., :logits_end])
            offered.append(is_drafting)
            tokens = step[..., 0].long()
            hidden = None if hidden is None else step[..., logits_end:]
            # As in transformers, an unsure token is still offered, and is the last.
            is_confident = step[..., 1] >= self.sampler.settings.min_confidence[:, 0]
            is_drafting = is_drafting & (spans.counts > index + 2) & is_confident

        packed = torch.cat(steps, 1)
        drafted = fill(packed[..., :1], torch.cat(offered, 1)[..., None], -1)
        logits = packed[..., logits_start:]
        # A confidence of -1 tells the host that the draft's logits are NaN.
        confidences = fill(packed[..., 1:2], ~logits[..., :1].isnan(), -1)
        return Drafts(drafted, probs=packed[..., 2:logits_start], logits=logits), confidences

    def _step(
        self, index: int, tokens: Tensor, hidden: Tensor | None, starts: Tensor, is_drafting: Tensor, uniforms: Tensor
    ) -> Tensor:
        width = tokens.shape[1]
        counts = is_drafting.long() * width  # a row that has stopped is all padding
        at = self.place(starts + (index + 1 - width), counts, width)
        logits, hidden = self.proposer.step(tokens, at, hidden)
        scores = self.sampler.process_logits(logits, self.history.update(tokens, at), at.positions[:, -1:])
        uniform = None if self.proposer.is_greedy else uniforms[:, index : index + 1]
        parts = [self.sampler.propose(scores, uniform), logits]
        if hidden is not None:
            parts.append(hidden)
        return torch.cat(parts, -1)
