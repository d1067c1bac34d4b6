"""The least that a call of a graph needs, from the model's shapes alone. Nothing here looks at a lowered graph."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from typing import Any

from torch import Tensor, nn

from ..backends.xla.costs import Costs
from ..graphs.base import Graph, SamplingGraph
from ..graphs.copy import CopyGraph
from ..graphs.embed import EmbedGraph
from ..graphs.encode import FRAMES_PER_POSITION, DraftEncodeGraph, EncodeGraph
from ..graphs.fused import FusedGraph
from ..graphs.images import VisionGraph
from ..graphs.model import StaticModel
from ..graphs.prefill import DraftPrefillGraph, ScoreGraph
from ..modeling.attention import CachedAttention, SharedAttention
from ..modeling.decoder import Decoder, Head
from ..modeling.eagle import EagleHead
from ..modeling.encoder_decoder import EncoderDecoder
from ..modeling.experts import Mixture
from ..modeling.experts.weights import expert_size
from ..modeling.families import takes_audio
from ..modeling.layers import Embedding, Linear, SplitNorm, stored_type
from ..modeling.lora import LoraTables
from ..modeling.recurrent import Scan, Snapshots
from ..modeling.state import KVCache, SourceCache
from ..modeling.vision.tower import Tower

FLOAT32 = 4  # bytes
NOTHING = Costs(0, 0, 0, 0, 0, 0, 0, 0, 0)


def least_costs(model: StaticModel, graph: Graph) -> Costs:
    """For a full bucket on one rank of `model`, which needs no weights.

    A pass reads each weight once, and the cache as far back as a token can see. It writes the new keys and values and
    the logits, and keeps one hidden state. Its operations are its matmuls and collectives.
    """
    if isinstance(graph, CopyGraph):
        caches = [module for module in model.target.modules() if isinstance(module, KVCache | SourceCache | Snapshots)]
        slot = sum(cache.nbytes for cache in caches) // model.config.batch_size
        return replace(NOTHING, operations=1, cache_read=slot, written=slot)
    if isinstance(graph, EncodeGraph):
        network = model.draft if isinstance(graph, DraftEncodeGraph) else model.target
        return _Pass(network, graph, graph.width, scored=0).encoder_costs()
    if isinstance(graph, VisionGraph):
        return _tower_costs(model.vision, graph.width)
    following = [_Pass(model.draft, graph, graph.width, scored=0).following_costs()] if model.has_eagle_head else []
    if isinstance(graph, EmbedGraph):
        return _total([_Pass(model.target, graph, graph.width, scored=0).costs(), *following])
    scored = graph.num_scored(model.config.batch_size)
    decoder = model.draft if isinstance(graph, DraftPrefillGraph) else model.target
    passes = [_Pass(decoder, graph, graph.width, scored).costs()]
    if isinstance(graph, FusedGraph):
        passes += [_draft_step(model, graph)] * graph.num_drafts
    chooses = isinstance(graph, ScoreGraph) or (isinstance(graph, SamplingGraph) and model.has_sampler)
    gathers = len(passes) if chooses and model.ops.degree > 1 else 0  # of the logits, one for each pass
    return _total([*passes, *following, replace(NOTHING, operations=gathers, sampler_collectives=gathers)])


def _tower_costs(tower: Tower, patches: int) -> Costs:
    """Its layers take every patch, and its projection every token. A window's patches attend only to each other."""
    in_layers = set(tower.layers.modules())
    tokens = patches // tower.format.merge**2
    linears = [module for module in tower.modules() if isinstance(module, Linear)]
    products = sum(
        (patches if each in in_layers else tokens) * each.in_features * each.out_features for each in linears
    )
    seen = sum(min(reach or patches, patches) for reach in tower.reaches())
    collectives = sum(each.is_partial for each in linears) if tower.ops.degree > 1 else 0
    return replace(
        NOTHING,
        operations=len(linears) + 2 * len(tower.layers) + collectives,
        flops=2 * products + 4 * patches * seen * tower.own_heads.size * tower.head_dim,
        weights_read=sum(each.weight.numel() for each in linears) * tower.dtype.itemsize,
        written=FLOAT32 * tokens * tower.format.num_features * tower.config.text_config.hidden_size,
        largest_temporary=patches * tower.size * tower.dtype.itemsize,
        layer_collectives=collectives,
    )


def _draft_step(model: StaticModel, graph: Graph) -> Costs:
    if not model.config.assistant_early_exit:
        return _Pass(model.draft, graph, 1, 1).costs()
    with model.target.first_layers(model.config.assistant_early_exit):
        return _Pass(model.target, graph, 1, 1).costs()


def _total(parts: list[Costs]) -> Costs:
    sums = Costs(*map(sum, zip(*map(astuple, parts), strict=True)))
    return replace(sums, largest_temporary=max(part.largest_temporary for part in parts))


class _Pass:
    """A decoder's pass over `width` tokens a row, of which it scores `scored`."""

    def __init__(self, decoder: Decoder, graph: Graph, width: int, scored: int) -> None:
        self.decoder = decoder
        self.batch = graph.batch
        self.width = width
        self.scored = scored
        self.cached = max(graph.context - graph.width, 0)  # positions before the first token
        self.tokens = graph.batch * width
        self.sums = int(decoder.ops.degree > 1)  # the collectives that join a split result
        self.skipped: set[nn.Module] = set()

    def costs(self) -> Costs:
        decoder = self.decoder
        if isinstance(decoder, EagleHead):
            self.skipped = {*decoder.combiners, decoder.table}
            return self._with_hidden_state([*self._parts(decoder.model), self._embedding(decoder.table)])
        if not isinstance(decoder, EncoderDecoder):
            return self._with_hidden_state(self._parts(decoder.model))
        layers = decoder.layers(decoder.decoder_layout)
        self.skipped = {*decoder.source_projections(), *layers[decoder.depth :]}
        table = decoder.model.get_submodule(decoder.family.embedding)
        parts = [*self._parts(decoder.decoder), self._head(decoder.model.get_output_embeddings())]
        return self._with_hidden_state(
            parts if table in decoder.decoder.children() else [*parts, self._embedding(table)]
        )

    def following_costs(self) -> Costs:
        """What an EAGLE-3 head adds to a pass of its target: it makes its keys and values, and attends to nothing."""
        head: Any = self.decoder
        modules = (*head.combiners, head.layer.self_attn.k_proj, head.layer.self_attn.v_proj)
        parts = [costs for module in modules for costs in self._parts(module)]
        return self._with_hidden_state([*parts, self._embedding(head.table)])

    def encoder_costs(self) -> Costs:
        """Each token attends to all, and the output is projected into every decoder layer's keys and values."""
        network: Any = self.decoder
        projections = network.source_projections()
        parts = [costs for module in (network.encoder, *projections) for costs in self._parts(module)]
        if not takes_audio(network.config):
            parts.append(self._embedding(network.model.get_submodule(network.family.embedding)))
        size = network.heads * network.head_dim
        attention = replace(NOTHING, operations=2, flops=4 * self.width**2 * size)
        written = replace(NOTHING, written=len(projections) * self.width * size * network.dtype.itemsize)
        return self._with_hidden_state([*parts, written, *[attention] * len(network.layers(network.encoder_layout))])

    def _with_hidden_state(self, parts: Iterable[Costs]) -> Costs:
        hidden = self.tokens * self.decoder.config.hidden_size * self.decoder.dtype.itemsize
        total = _total([replace(NOTHING, largest_temporary=hidden), *parts])
        return replace(total, operations=total.operations + total.layer_collectives)

    def _parts(self, module: nn.Module) -> Iterator[Costs]:
        if module in self.skipped:
            return
        if isinstance(module, SourceCache):
            yield self._cross_attention(module)
        elif isinstance(module, Snapshots):
            moved = self.batch * module.snapshot_bytes
            yield replace(NOTHING, cache_read=moved, written=moved)
        elif isinstance(module, Mixture):
            yield self._mixture(module)
        elif isinstance(module, Head):
            yield self._head(module)
        elif isinstance(module, Embedding):
            yield self._embedding(module)
        elif isinstance(module, CachedAttention | SharedAttention):
            yield self._attention(module)
        else:
            yield self._layer(module)
            for child in module.children():
                yield from self._parts(child)

    def _bytes(self, weight: Tensor) -> int:
        return weight.numel() * (stored_type(weight, self.decoder.dtype) if weight.is_meta else weight.dtype).itemsize

    def _layer(self, module: nn.Module) -> Costs:
        costs = replace(NOTHING, weights_read=sum(map(self._bytes, module.parameters(recurse=False))))
        if isinstance(module, Linear):
            flops = 2 * self.tokens * module.in_features * module.out_features
            return replace(costs, operations=1, flops=flops, layer_collectives=self.sums * module.is_partial)
        if isinstance(module, Scan):  # each token's query meets the state
            return replace(NOTHING, operations=1, flops=2 * self.tokens * module.state.snapshots[0, 0].numel())
        if isinstance(module, LoraTables):  # a row needs one entry
            entry = module.a[0].numel() + module.b[0].numel()
            read = min(self.batch, len(module.a)) * entry * self.decoder.dtype.itemsize
            return replace(NOTHING, operations=2, flops=2 * self.tokens * entry, weights_read=read)
        if isinstance(module, nn.Conv1d):  # Whisper's, of which the second halves the frames
            steps = self.tokens * FRAMES_PER_POSITION // module.stride[0]
            return replace(costs, operations=1, flops=2 * steps * module.weight.numel())
        return replace(costs, layer_collectives=self.sums * isinstance(module, SplitNorm))

    def _embedding(self, table: Embedding) -> Costs:
        rows = self.tokens * self._bytes(table.weight[0])
        is_split = table.sources["weight"].part is not None
        return replace(NOTHING, weights_read=rows, layer_collectives=self.sums * is_split)

    def _cross_attention(self, cache: SourceCache) -> Costs:
        _, heads, _, dim = cache.values.shape
        size = cache.length * heads * dim
        read = 2 * self.batch * size * cache.keys.itemsize
        return replace(NOTHING, operations=2, flops=4 * self.tokens * size, cache_read=read)

    def _head(self, head: Head) -> Costs:
        if not self.scored:
            return NOTHING
        row = (head.table or self.decoder.model.get_submodule(self.decoder.family.embedding)).weight[0]
        logits = self.batch * self.scored * head.out_features
        weights = head.out_features * self._bytes(row)
        return replace(
            NOTHING, operations=1, flops=2 * logits * len(row), weights_read=weights, written=FLOAT32 * logits
        )

    def _mixture(self, mixture: Mixture) -> Costs:
        config = self.decoder.config
        inner = -(-expert_size(config) // self.decoder.ops.degree)
        columns = mixture.num_experts + 3 * inner * config.num_experts_per_tok  # the router's, and the chosen experts'
        columns += 3 * mixture.shared.gate.out_features if mixture.shared else 0
        return replace(
            NOTHING,
            operations=4,
            flops=2 * self.tokens * config.hidden_size * columns,
            weights_read=mixture.active_bytes(self.tokens, self.decoder.dtype),
            layer_collectives=self.sums,
        )

    def _attention(self, attention: CachedAttention | SharedAttention) -> Costs:
        has_own_cache = isinstance(attention, CachedAttention)
        cache = attention.cache
        _, kv_heads, _, dim = cache.values.shape
        position = 2 * kv_heads * dim * cache.keys.itemsize  # its key and its value
        reach = attention.window or self.cached + self.width
        pairs = self.batch * sum(min(self.cached + 1 + column, reach) for column in range(self.width))
        return replace(
            NOTHING,
            operations=2,
            flops=4 * pairs * self.decoder.heads * dim,
            cache_read=self.batch * min(self.cached, reach - 1) * position,
            written=self.tokens * position * has_own_cache,
        )
