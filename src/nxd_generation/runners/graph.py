"""Runs rows on our own graphs: picks the bucket, fills the inputs and reads the result."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.base import Backend
from ..graphs.base import Graph, SampledOutputs, SamplingGraph
from ..graphs.copy import CopyGraph
from ..graphs.decode import DecodeGraph, VerifyGraph
from ..graphs.embed import EmbedGraph
from ..graphs.encode import DraftEncodeGraph, EncodeGraph
from ..graphs.fused import FusedGraph
from ..graphs.images import ImagePrefillGraph, VisionGraph
from ..graphs.packed import FirstPackedGraph, PackedGraph
from ..graphs.prefill import DraftPrefillGraph, EmbedsPrefillGraph, PrefillGraph, ScoreGraph
from ..graphs.table import GraphTable
from ..modeling.lora import Adapter
from ..modeling.vision.images import Image
from ..modeling.vision.spans import chunk_end, within
from ..sampling.params import SamplingParams
from ..stats import Stats
from .base import Outcome, Reader, Row, Scored
from .calls import GraphCaller, Launch
from .capabilities import Capabilities
from .costs import Costs
from .images import ImageFeatures
from .packing import pack_pieces, pack_sampling, pack_step
from .pieces import Piece, cut_to_fill, group_whole
from .rewinds import Rewinds


class _Encoded(NamedTuple):
    """What a slot's cross-attention state was made from."""

    digest: Hashable
    length: int
    adapter: Adapter | None


class GraphRunner(GraphCaller):
    costs: Costs

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.blueprint = backend.blueprint
        self.config = backend.config
        self.graphs = backend.graphs
        self._table = GraphTable(self.graphs)
        vision = self.blueprint.vision
        self.capabilities = replace(
            Capabilities.of_graphs(self.config, self.blueprint.checkpoint.config, vision and vision.config),
            can_share_prefill=any(isinstance(graph, PackedGraph) for graph in self.graphs),
            mixed_widths=self._table.widths(PackedGraph),
        )
        self.costs = Costs(backend)

        self._rewinds = Rewinds(backend.meta_model.rewind_limits())
        self._draft_rewinds = Rewinds(backend.meta_model.rewind_limits(of_draft=True), is_fused_draft=True)
        self._is_loaded = False
        self._image_features = ImageFeatures()
        self._encoded: dict[tuple[type[Graph], int], _Encoded] = {}  # by the graph that wrote it, and by slot

    def weight_bytes(self) -> int:
        """What the loaded weights take on one rank."""
        return self.backend.weight_bytes()

    def state_bytes(self) -> int:
        """What all slots take on one rank."""
        return self.backend.state_bytes()

    def load(self) -> None:
        if not self._is_loaded:
            self.backend.check_host()
            # What is made in inference mode could not be traced, nor written to outside it.
            with torch.inference_mode(False):
                self.backend.load()
            self._is_loaded = True

    def recover(self) -> bool:
        was_corrupt = super().recover()
        if was_corrupt:
            self._encoded.clear()
        return was_corrupt

    def can_sample(self, params: SamplingParams) -> bool:
        return self.config.on_device_sampling and params.fits_graph(self.config.max_topk, self.config.token_masks)

    def broadcast(self, value: Any) -> Any:
        return self.backend.broadcast(value)

    def earliest_restart(self, slot: int, of_draft: bool = False) -> int:
        return (self._draft_rewinds if of_draft else self._rewinds).earliest_restart(slot)

    def saved_position(self, slot: int) -> int:
        return self._rewinds.saved_position(slot)

    def prefill(self, rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        chosen: dict[int, Outcome] = {}  # by slot
        shared = set()
        for graph_type, pieces in self._shared_calls([row for row in rows if self._prefill_type(row) is PrefillGraph]):
            chosen |= self._run_packed(graph_type, pieces, stats)
            shared |= {piece.row.slot for piece in pieces}
        for row in (row for row in rows if row.slot not in shared):
            outputs = self._prefill_target(row, stats)
            if not row.is_partial:
                (chosen[row.slot],) = self._read(outputs, [row], [0], stats)
        return [Outcome() if row.is_partial else chosen[row.slot] for row in rows]

    def extend(self, row: Row, stats: Stats) -> None:
        if row.start < len(row.tokens):
            self.prefill([replace(row, is_partial=True)], stats)

    def _shared_calls(self, rows: Sequence[Row]) -> list[tuple[type[PackedGraph], list[Piece]]]:
        if widths := self.capabilities.mixed_widths:
            return [(PackedGraph, pieces) for pieces in cut_to_fill(rows, widths)]
        if not self.capabilities.can_share_prefill:
            return []
        (width,) = self._table.widths(FirstPackedGraph)
        short = [row for row in rows if row.start == 0 and len(row.tokens) <= width]
        return [(FirstPackedGraph, pieces) for pieces in group_whole(short, width)]

    def _run_packed(self, graph_type: type[PackedGraph], pieces: list[Piece], stats: Stats) -> dict[int, Outcome]:
        """Gives the outcomes of the pieces that choose a token, by slot."""
        graph = self._table.find(graph_type, width=sum(piece.stop - piece.start for piece in pieces))
        for row, start, stop in pieces:
            self._rewinds.write(row.slot, start, stop - start)
        inputs = graph.idle_inputs(self.blueprint)
        pack_pieces(inputs, graph, pieces)
        outputs = self._run(graph, inputs, stats)
        stats.prefill_positions += graph.width - sum(piece.row.is_riding for piece in pieces)
        indices = [index for index, piece in enumerate(pieces) if piece.chooses]
        rows = [pieces[index].row for index in indices]
        return {row.slot: each for row, each in zip(rows, self._read(outputs, rows, indices, stats), strict=True)}

    def prefill_draft(self, row: Row, stats: Stats) -> None:
        """Add the row's tokens to the cache of the fused draft model."""
        self._encode(DraftEncodeGraph, row, stats)
        for _ in self._prefill_chunks(DraftPrefillGraph, row, stats):
            pass

    def embed(self, row: Row, stats: Stats) -> Tensor:
        chunks = self._prefill_chunks(EmbedGraph, row, stats)
        hidden = torch.cat([self._fetch(outputs.hidden, stats)[0, : len(span)] for outputs, span in chunks])
        if hidden[:, 0].isnan().any():
            self._raise_nan("model", [row.slot])
        return hidden

    def write_slot(self, slot: int, tokens: list[int], layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._rewinds.write(slot, 0, len(tokens))
        self.backend.write_slot(slot, tokens, layers)

    def _encode(self, graph_type: type[EncodeGraph], row: Row, stats: Stats) -> None:
        """Give the row's slot the encoder's output, unless it has that or can copy it."""
        given = row.encoder_input
        log = row.activations if row.start == 0 else None
        if given is None:
            return
        wanted = _Encoded(given.digest, given.length, self._adapters.by_slot.get(row.slot))
        holders = [slot for slot in range(self.config.batch_size) if self._encoded.get((graph_type, slot)) == wanted]
        if log is None and row.slot in holders:
            return
        if log is None and holders and graph_type is EncodeGraph and row.start == 0:
            return self.copy(holders[0], row.slot, 0, stats)
        graph = self._table.find(graph_type, width=given.length)
        inputs = graph.idle_inputs(self.blueprint)
        inputs.values[0, ..., : given.values.shape[-1]] = given.values
        inputs.spans[0] = (row.slot, 0, given.length)
        self._encoded.pop((graph_type, row.slot), None)
        outputs = self._run(graph, inputs, stats)
        self._encoded[graph_type, row.slot] = wanted
        stats.encoder_positions += graph.width
        if log is not None:
            log.record_encoder(self._fetch_activations(outputs, log, stats), given.length)

    def _encode_image(self, image: Image, stats: Stats) -> np.ndarray:
        """Its features (tokens, size)."""
        graph = self._table.find(VisionGraph, width=image.num_patches)
        inputs = graph.idle_inputs(self.blueprint)
        inputs.values[0, : image.num_patches], inputs.places[0, : image.num_patches] = image.patches()
        inputs.grid[0] = (image.rows, image.columns)
        features = self._fetch(self._run(graph, inputs, stats).features, stats)[0].numpy()
        stats.encoder_positions += graph.width
        return features[image.tower_order().argsort()]

    def _prefill_type(self, row: Row) -> type[PrefillGraph]:
        if row.embeds is not None:
            return EmbedsPrefillGraph
        images = within(row.images, row.start, len(row.tokens))
        # A draft that cannot read the target's images takes their tokens for text.
        return ImagePrefillGraph if images and images[0].format == self.capabilities.image_format else PrefillGraph

    def _prefill_target(self, row: Row, stats: Stats) -> SampledOutputs:
        """Gives the last chunk's outputs."""
        self._encode(EncodeGraph, row, stats)
        for outputs, span in self._prefill_chunks(self._prefill_type(row), row, stats):
            self._log_activations(outputs, [(row, 0, span)], stats)
        return outputs

    def _prefill_chunks(self, graph_type: type[Graph], row: Row, stats: Stats) -> Iterator[tuple[Any, range]]:
        """Run the row's new tokens a chunk at a time. Gives each chunk's outputs and positions."""
        rewinds = self._draft_rewinds if graph_type is DraftPrefillGraph else self._rewinds
        start = row.start
        while True:
            graph, count = self._table.next_chunk(graph_type, start, len(row.tokens))
            if graph_type is ImagePrefillGraph:
                count = chunk_end(row.images, start, start + count) - start
                graph = self._table.find(graph_type, width=count, context=start + count)
            rewinds.write(row.slot, start, count)
            stop = start + count
            is_last = stop == len(row.tokens)
            inputs = graph.idle_inputs(self.blueprint)
            inputs.spans[0] = (row.slot, start, count)
            inputs.tokens[0, :count] = row.tokens[start:stop]
            if graph_type is EmbedsPrefillGraph:
                assert row.embeds is not None
                inputs.embeds[0, :count] = row.embeds[start:stop].numpy()
                if row.params.unknown_tokens:
                    inputs.tokens[0, :count] = -1
            if graph_type is ImagePrefillGraph:
                encode = partial(self._encode_image, stats=stats)
                self._image_features.fill(inputs, row.slot, row.images, range(start, stop), encode)
            if is_last and not (row.is_partial or row.wants_logits) and inputs.sampling is not None:
                assert isinstance(graph, SamplingGraph)
                pack_sampling(inputs.sampling, graph, [row], [0])
            outputs = self._run(graph, inputs, stats)
            stats.prefill_positions += graph.width
            yield outputs, range(start, stop)
            if is_last:
                return
            start = stop

    def decode(self, rows: Sequence[Row], stats: Stats) -> list[Outcome]:
        return self.launch(rows, stats)(rows)

    def launch(self, rows: Sequence[Row], stats: Stats) -> Reader:
        graph_type: type[SamplingGraph]
        if any(row.drafts_in_graph for row in rows):
            graph_type = FusedGraph
            counts = [1 + row.max_drafts for row in rows]
        else:
            counts = [1 + len(row.draft.tokens) for row in rows]
            graph_type = VerifyGraph if max(counts) > 1 else DecodeGraph
        slots = [row.slot for row in rows]
        context = max(row.start + count for row, count in zip(rows, counts, strict=True))
        graph = self._table.find(graph_type, max(slots) + 1, max(counts), context)

        for row, count in zip(rows, counts, strict=True):
            self._rewinds.write(row.slot, row.start, count)
            if row.drafts_in_graph:
                self._draft_rewinds.write(row.slot, row.start, count)
            if row.draft.probs:  # they are on the host, so the host accepts
                row.wants_logits = True
        inputs = graph.idle_inputs(self.blueprint)
        pack_step(inputs, graph, rows, counts)
        outputs = self._run(graph, inputs, stats)
        if graph.is_async(self.config):
            self._unread[id(outputs)] = Launch(outputs, slots)

        def read(wanted: Sequence[Row]) -> list[Outcome]:
            self._unread.pop(id(outputs), None)
            if len(wanted) < len(rows):
                self._look_for_nan(Launch(outputs, slots), stats)
            if self.blueprint.activation_names:
                spans = [range(row.start, row.start + count) for row, count in zip(rows, counts, strict=True)]
                self._log_activations(outputs, list(zip(rows, slots, spans, strict=True)), stats)
            if graph_type is FusedGraph:
                return self._read_fused(outputs, wanted, stats)
            return self._read(outputs, wanted, [row.slot for row in wanted], stats)

        return read

    def copy(self, source: int, slot: int, length: int, stats: Stats) -> None:
        graph = self._table.find(CopyGraph, context=length)
        inputs = graph.idle_inputs(self.blueprint)
        inputs.source[0] = source
        inputs.destination[0] = slot
        inputs.length[0] = length
        encoded = self._encoded.get((EncodeGraph, source))
        if encoded is not None and self._encoded.get((EncodeGraph, slot)) != encoded:  # beams share theirs
            assert inputs.source_length is not None
            inputs.source_length[0] = encoded.length
        self._encoded.pop((EncodeGraph, slot), None)
        self._rewinds.copy(source, slot)
        self._run(graph, inputs, stats)
        if encoded is not None:
            self._encoded[EncodeGraph, slot] = encoded

    def score(self, row: Row, top: int, stats: Stats) -> list[Scored]:
        score_next = self._score_chunk if self.config.prompt_scoring else self._score_by_decoding
        scored: list[Scored] = []
        while row.start + len(scored) < len(row.tokens) - 1:
            scored += score_next(row, row.start + len(scored), top, stats)
        return scored

    def _score_chunk(self, row: Row, start: int, top: int, stats: Stats) -> list[Scored]:
        graph = self._table.find(ScoreGraph)
        tokens = row.tokens[start : start + graph.width]
        count = len(tokens) - 1  # the last one is scored, and not cached
        self._rewinds.write(row.slot, start, count)
        inputs = graph.idle_inputs(self.blueprint)
        inputs.tokens[0, : len(tokens)] = tokens
        inputs.spans[0] = (row.slot, start, count)
        outputs = self._run(graph, inputs, stats)
        stats.prefill_positions += graph.width

        logprobs = self._fetch(outputs.logprobs, stats)[0, :count, 0]
        if logprobs.isnan().any():
            self._raise_nan("model", [row.slot])
        if not top:
            return [Scored(logprob, []) for logprob in logprobs.tolist()]
        logits = self._fetch(outputs.logits, stats, is_sharded=True)[0]
        return [Scored.of(token, step, top) for token, step in zip(tokens[1:], logits, strict=False)]

    def _score_by_decoding(self, row: Row, start: int, top: int, stats: Stats) -> list[Scored]:
        (outcome,) = self.decode([Row(row.slot, row.tokens[: start + 1], start, row.params, wants_logits=True)], stats)
        assert outcome.logits is not None
        return [Scored.of(row.tokens[start + 1], outcome.logits[0], top)]
