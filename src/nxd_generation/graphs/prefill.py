"""The graphs that write a chunk of one prompt into any slot."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..modeling.state import SCORE_WIDTH
from ..ops import Placement, at_least
from .base import Graph, SampledOutputs, SamplingGraph
from .blueprint import Blueprint
from .buckets import Buckets
from .inputs import Array, SamplingInputs, Spans, TokenInputs, idle_tokens, place_first
from .model import StaticModel
from .packed import FirstPackedGraph, PackedGraph

EMBEDS_WIDTH = 128


class EmbedsInputs(NamedTuple):
    embeds: Array  # (1, width, hidden size) float32
    tokens: Array  # (1, width) int32, for the penalties; -1 where a position's token is not known
    spans: Array
    sampling: SamplingInputs | None
    adapters: Array | None


class DraftPrefillOutputs(NamedTuple):
    logits: Array  # (1, 1, vocabulary shard); nobody reads them, but a graph has to return something


class ScoreOutputs(NamedTuple):
    logits: Array  # (1, width, vocabulary shard)
    logprobs: Array  # (1, width - 1, 1), of the token in the next column


class PrefillGraph(SamplingGraph):
    """Caches a chunk, and samples the token after it."""

    kind = "prefill"
    is_prefill = True

    @classmethod
    def plan(cls, blueprint: Blueprint, buckets: Buckets) -> list[Graph]:
        if PackedGraph.plan(blueprint, buckets):
            return []
        packed_widths = {graph.width for graph in FirstPackedGraph.plan(blueprint, buckets)}
        graphs: list[Graph] = []
        for width in buckets.widths[:-1]:
            contexts = [context for context in buckets.contexts if context >= width]
            # A narrow graph serves short prompts and the tails of long ones, so two contexts are enough.
            # Where the short prompts have a graph of their own, one between those two takes the tails.
            wanted = {contexts[len(contexts) // 2]} if width in packed_widths else {contexts[0], contexts[-1]}
            graphs += [cls(1, width, context) for context in sorted(wanted)]
        return graphs + [graph for graph in _plan_widest(blueprint, buckets) if type(graph) is cls]

    def forward(self, model: StaticModel, inputs: TokenInputs) -> SampledOutputs:
        return self._prefill(model, inputs, embeds=None)

    def _prefill(
        self, model: StaticModel, inputs: TokenInputs, embeds: Tensor | None, at: Placement | None = None
    ) -> SampledOutputs:
        tokens = inputs.tokens.long()
        spans = Spans.unpack(inputs.spans)
        at = at or self._place_chunk(model, spans)
        last = at_least(spans.counts - 1, 0)
        logits, activations = model.run_target(tokens, at, last, embeds)
        if inputs.sampling is None:
            return SampledOutputs(logits, None, *activations)
        sampler = model.sampler(inputs.sampling)
        scores = sampler.process_logits(logits, model.history.update(tokens, at), spans.starts + last)
        result = sampler.sample(logits, scores, inputs.sampling.uniforms[..., None])
        return SampledOutputs(logits, result, *activations)

    def _place_chunk(self, model: StaticModel, spans: Spans) -> Placement:
        return self.place(model, spans.starts, spans.counts, self.width, spans.slots)


class FirstPrefillGraph(PrefillGraph):
    """The same for a prompt's first chunk. It reads no cache, and writes to positions that the compiler knows."""

    kind = "first_prefill"

    @classmethod
    def plan(cls, blueprint: Blueprint, buckets: Buckets) -> list[Graph]:
        return [graph for graph in _plan_widest(blueprint, buckets) if type(graph) is cls]

    def _place_chunk(self, model: StaticModel, spans: Spans) -> Placement:
        return place_first(spans.slots, spans.counts, self.width)


def _plan_widest(blueprint: Blueprint, buckets: Buckets) -> list[Graph]:
    """The graphs for whole chunks. Where graphs are few, the first chunk has its own."""
    width = buckets.widths[-1]
    later: list[Graph] = [PrefillGraph(1, width, context) for context in buckets.contexts if context >= width]
    if not buckets.minimise_graphs or len(later) == 1:
        return later
    first = FirstPrefillGraph(1, width, width)
    # Three cache buckets fill the default budget, so the smallest gives way: to the copy graph, if there is one.
    if blueprint.config.cache_buckets is None and len(later) == 3:
        return later[1:] if blueprint.config.batch_size > 1 else [first, *later[1:]]
    return [first, *(graph for graph in later if graph.context > width)]


class EmbedsPrefillGraph(PrefillGraph):
    """The same for a prompt that comes as embeddings."""

    kind = "embeds_prefill"

    @classmethod
    def plan(cls, blueprint: Blueprint, buckets: Buckets) -> list[Graph]:
        if not blueprint.config.inputs_embeds:
            return []
        return [cls(1, min(EMBEDS_WIDTH, buckets.widths[-1]), buckets.contexts[-1])]

    def idle_inputs(self, blueprint: Blueprint) -> EmbedsInputs:
        embeds = np.zeros((1, self.width, blueprint.checkpoint.config.hidden_size), np.float32)
        return EmbedsInputs(embeds, **super().idle_inputs(blueprint)._asdict())

    def forward(self, model: StaticModel, inputs: EmbedsInputs) -> SampledOutputs:  # type: ignore[override]
        return self._prefill(model, TokenInputs(inputs.tokens, inputs.spans, inputs.sampling), inputs.embeds)


class DraftPrefillGraph(Graph):
    """Writes a chunk into the cache of a fused draft model."""

    kind = "draft_prefill"
    output_type = DraftPrefillOutputs
    is_prefill = True

    @classmethod
    def plan(cls, blueprint: Blueprint, buckets: Buckets) -> list[Graph]:
        if not blueprint.has_draft_model:
            return []
        widths = buckets.widths[:1] if buckets.minimise_graphs else buckets.widths
        return [cls(1, width, buckets.contexts[-1]) for width in widths]

    def idle_inputs(self, blueprint: Blueprint) -> TokenInputs:
        return idle_tokens(blueprint, 1, self.width)._replace(adapters=None)

    def forward(self, model: StaticModel, inputs: TokenInputs) -> DraftPrefillOutputs:
        spans = Spans.unpack(inputs.spans)
        at = self.place(model, spans.starts, spans.counts, self.width, spans.slots)
        last = at_least(spans.counts - 1, 0)
        return DraftPrefillOutputs(model.draft(inputs.tokens.long(), at, last[:, 0]).logits)


class ScoreGraph(Graph):
    """Caches a chunk, and scores each of its tokens after the one before."""

    kind = "score"
    output_type = ScoreOutputs
    is_prefill = True

    @classmethod
    def plan(cls, blueprint: Blueprint, buckets: Buckets) -> list[Graph]:
        if not blueprint.config.prompt_scoring:
            return []
        context = buckets.contexts[-1]
        return [cls(1, min(SCORE_WIDTH, context), context)]

    def num_scored(self, batch_size: int) -> int:
        return self.width

    def idle_inputs(self, blueprint: Blueprint) -> TokenInputs:
        return idle_tokens(blueprint, 1, self.width)

    def forward(self, model: StaticModel, inputs: TokenInputs) -> ScoreOutputs:
        tokens = inputs.tokens.long()
        spans = Spans.unpack(inputs.spans)
        at = self.place(model, spans.starts, spans.counts, self.width, spans.slots)
        logits = model.target(tokens, at).logits
        if model.has_sampler:
            model.history.write(tokens, at)
        vocabulary = model.target.vocabulary(tokens.device)
        logprobs = vocabulary.pick(vocabulary.log_softmax(logits[:, :-1]), tokens[:, 1:, None].float())
        return ScoreOutputs(logits, logprobs)
