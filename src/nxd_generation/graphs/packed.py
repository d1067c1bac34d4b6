"""The graphs in which several rows share a call, each with as many tokens as it needs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..modeling.families import UNLISTED, family_of, recurrent_layers
from ..ops import Placement
from .base import Graph, SampledOutputs, SamplingGraph
from .blueprint import Blueprint
from .buckets import Buckets
from .inputs import Array, SamplingInputs, Spans, idle_adapters, idle_sampling
from .model import StaticModel


class PackedInputs(NamedTuple):
    tokens: Array  # (width, 1) int32: one row's after another's, then the padding
    spans: Array  # (width, 3) int32: each token's slot, its position, and 1 unless it is padding
    last: Array  # (rows,) int32, where each row's last token is
    sampling: SamplingInputs | None  # for those rows
    adapters: Array | None


def can_pack(blueprint: Blueprint, buckets: Buckets) -> bool:
    if blueprint.config.batch_size == 1:
        return False
    if blueprint.encoder_length or blueprint.activation_names:  # they are laid out by row
        return False
    text_config = blueprint.checkpoint.config.get_text_config()
    if family_of(text_config) is UNLISTED:  # only a whole chunk shows whether its attention is causal
        return False
    # Such layers get their keys from the cache, even those of the same call.
    shares_keys = getattr(text_config, "num_kv_shared_layers", 0)
    # Only the host can go through a recurrent layer slot by slot.
    return not (buckets.minimise_graphs and (shares_keys or recurrent_layers(text_config)))


class PackedGraph(SamplingGraph):
    """Caches the next tokens of several slots, and samples the token after each one's last.

    A row may be a chunk of a prompt, or the one token of a running row. Each token reads its own slot, which only a
    back end on the host can do without gathering caches. There it takes the place of PrefillGraph.
    """

    kind = "packed"
    is_prefill = True

    @classmethod
    def plan(cls, blueprint: Blueprint, buckets: Buckets) -> list[Graph]:
        if buckets.minimise_graphs or not can_pack(blueprint, buckets):
            return []
        return [cls(1, width, buckets.contexts[-1]) for width in buckets.widths]

    def num_scored(self, batch_size: int) -> int:
        return min(batch_size, self.width)

    def idle_inputs(self, blueprint: Blueprint) -> PackedInputs:
        rows = self.num_scored(blueprint.config.batch_size)
        return PackedInputs(
            tokens=np.zeros((self.width, 1), np.int32),
            spans=np.zeros((self.width, 3), np.int32),
            last=np.zeros(rows, np.int32),
            sampling=idle_sampling(blueprint, rows, 1),
            adapters=idle_adapters(blueprint),
        )

    def forward(self, model: StaticModel, inputs: PackedInputs) -> SampledOutputs:
        tokens = inputs.tokens.long()
        last = inputs.last.long()
        at = self._place_tokens(model, Spans.unpack(inputs.spans))
        logits = model.run_packed(tokens, at, last)
        if inputs.sampling is None:
            return SampledOutputs(logits)
        model.history.write(tokens, at)
        at_last = at.select(last)
        sampler = model.sampler(inputs.sampling)
        scores = sampler.process_logits(logits, at_last.read(model.history.tokens, 1), at_last.positions)
        return SampledOutputs(logits, sampler.sample(logits, scores, inputs.sampling.uniforms[..., None]))

    def _place_tokens(self, model: StaticModel, spans: Spans) -> Placement:
        return replace(self.place(model, spans.starts, spans.counts, 1, spans.slots.contiguous()), is_packed=True)


class FirstPackedGraph(PackedGraph):
    """The same for rows that all start at position 0. They attend only to each other, so it reads no cache."""

    kind = "first_packed"

    @classmethod
    def plan(cls, blueprint: Blueprint, buckets: Buckets) -> list[Graph]:
        if not (buckets.minimise_graphs and can_pack(blueprint, buckets)):
            return []
        # A wider one would lose time on two or three short prompts.
        width = buckets.widths[-2:][0]
        return [cls(1, width, width)]

    def _place_tokens(self, model: StaticModel, spans: Spans) -> Placement:
        return replace(super()._place_tokens(model, spans), is_first=True)
