"""The graph that drafts and verifies in one call."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import at_least
from ..sampling.acceptance import is_offered
from .base import Graph, SamplingGraph
from .blueprint import Blueprint
from .buckets import Buckets
from .drafting import DraftLoop, DraftModelProposer, EagleProposer, EarlyExitProposer, PredictorProposer, Proposer
from .inputs import Array, Spans, TokenInputs, idle_sampling, idle_tokens
from .model import StaticModel


class FusedOutputs(NamedTuple):
    """The host fetches all but `result` only when it has to choose."""

    logits: Array  # (batch, width, vocabulary shard)
    result: Array  # (batch, width, columns), with the drafts; see sampling/device.py
    draft_probs: Array  # (batch, drafts, vocabulary shard), which the drafts were drawn from
    draft_logits: Array  # the same shape
    hidden_states: Array | None = None  # see Activations
    attentions: Array | None = None
    cross_attentions: Array | None = None


class FusedGraph(SamplingGraph):
    """Takes each row's last two tokens. A row's count is the most tokens that the round may give it."""

    kind = "fused"
    output_type = FusedOutputs

    @classmethod
    def plan(cls, blueprint: Blueprint, buckets: Buckets) -> list[Graph]:
        if not blueprint.is_fused:
            return []
        width = blueprint.config.speculation_length
        return [cls(batch, width, context) for batch in buckets.batches for context in buckets.contexts]

    @property
    def num_drafts(self) -> int:
        return self.width - 1

    def idle_inputs(self, blueprint: Blueprint) -> TokenInputs:
        return idle_tokens(blueprint, self.batch, 2, idle_sampling(blueprint, self.batch, 1 + 2 * self.num_drafts))

    def forward(self, model: StaticModel, inputs: TokenInputs) -> FusedOutputs:
        assert inputs.sampling is not None
        last_two = inputs.tokens.long()
        spans = Spans.unpack(inputs.spans)
        sampler = model.sampler(inputs.sampling)
        uniforms = inputs.sampling.uniforms[..., None]

        loop = DraftLoop(self._proposer(model, last_two, spans), sampler, model.history, partial(self.place, model))
        drafts, confidences = loop.run(spans, uniforms[:, self.width :])

        num_drafted = is_offered(drafts.tokens).float().sum(1).long()
        at = self.place(model, spans.starts, torch.minimum(spans.counts, num_drafted + 1), self.width)
        tokens = torch.cat([last_two[:, 1:], at_least(drafts.tokens[..., 0], 0).long()], 1)
        logits, activations = model.run_target(tokens, at)
        scores = sampler.process_logits(logits, model.history.update(tokens, at), at.positions)
        verified = sampler.sample(logits, scores, uniforms[:, : self.width], drafts)

        # There is one step more than there are drafts.
        proposed = F.pad(torch.cat([drafts.tokens, confidences], -1), (0, 0, 0, 1), value=-1)
        return FusedOutputs(logits, torch.cat([verified, proposed], -1), drafts.probs, drafts.logits, *activations)

    def _proposer(self, model: StaticModel, last_two: Tensor, spans: Spans) -> Proposer:
        if model.config.assistant_early_exit:
            return EarlyExitProposer(model.target, model.config.assistant_early_exit, last_two[:, 1:])
        if model.has_eagle_head:
            return EagleProposer(model.draft, last_two[:, 1:], self.place(model, spans.starts, spans.counts, 1))
        if not model.has_predictor:
            return DraftModelProposer(model.draft, last_two)
        hidden = model.hidden_states.read(at_least(spans.starts - 1, 0))
        return PredictorProposer(model.draft, last_two[:, 1:], hidden, self.place(model, spans.starts, spans.counts, 1))
