"""What one rank of a model holds and reads, for any number of slots and on any chip."""

from dataclasses import replace

from ..graphs.base import Graph
from ..graphs.blueprint import Blueprint
from ..graphs.images import VisionGraph
from ..graphs.model import StaticModel
from ..modeling.decoder import Decoder
from ..modeling.experts import Mixture
from ..modeling.experts.forms import choose_form
from ..modeling.experts.weights import expert_size
from ..modeling.families import num_decoder_layers
from ..modeling.layers import Linear, stored_type
from ..modeling.predictor import Predictor
from ..modeling.recurrent import Scan, Snapshots
from ..modeling.state import KVCache, SourceCache
from ..ops import ChipOps
from ..ops.runs import BLOCK


class Footprint:
    """Making one builds the model without weights, which is the slow part of planning. All else is arithmetic."""

    def __init__(self, blueprint: Blueprint) -> None:
        config = blueprint.config
        model = StaticModel(replace(blueprint, copies_tied_head=False), ChipOps(config.tp_degree), config.torch_dtype)
        self.blueprint = blueprint
        self.weight_bytes = model.weight_bytes()
        self.tied_head_bytes = _tied_head_bytes(model)  # what a copy of each would add
        self.slot_bytes = model.state_bytes() // config.batch_size

        self._decoder = model.target
        self._tower = model.vision if blueprint.vision else None
        modules = list(model.target.modules())
        self._caches = [module for module in modules if isinstance(module, KVCache | SourceCache | Snapshots)]
        self._scans = [module for module in modules if isinstance(module, Scan)]
        self._mixtures = [module for module in modules if isinstance(module, Mixture)]
        linears = [module for module in modules if isinstance(module, Linear)]
        self._widest = max(linear.out_features for linear in linears)
        self._dense_bytes = self._matrix_bytes(model.target.dense_linears())

    def _matrix_bytes(self, linears: list[Linear]) -> int:
        """Those of these layers and of the head."""
        decoder = self._decoder
        head = decoder.vocab_width * decoder.config.hidden_size
        embedding = decoder.model.get_submodule(decoder.family.embedding)
        itemsize = stored_type(embedding.weight, decoder.dtype).itemsize
        tables = sum(table.numel() for linear in linears if linear.lora for table in linear.lora.parameters())
        return (head + sum(linear.weight.numel() for linear in linears)) * itemsize + tables * decoder.dtype.itemsize

    def activation_bytes(self, graph: Graph) -> int:
        """A few float32 copies of the largest tensors: attention scores, the MLP's inside, and the logits."""
        if self._tower is not None and isinstance(graph, VisionGraph):
            widest = max(module.out_features for module in self._tower.layers.modules() if isinstance(module, Linear))
            return 4 * graph.width * (2 * self._tower.own_heads.size * graph.width + 4 * widest)
        decoder = self._decoder
        steps = graph.num_scored(self.blueprint.config.batch_size)
        per_token = 2 * decoder.heads * graph.context + 4 * self._widest
        layers = num_decoder_layers(decoder.config)
        if self.blueprint.config.output_hidden_states:
            per_token += 2 * layers * decoder.config.hidden_size
        if self.blueprint.config.output_attentions:
            per_token += 2 * layers * decoder.heads * (graph.context + self.blueprint.encoder_length)
        per_row = graph.width * per_token + 12 * steps * decoder.vocab_width
        per_row += self._scan_activations(graph.width)
        return 4 * graph.batch * per_row + self._expert_activation_bytes(graph.batch * graph.width)

    def _scan_activations(self, width: int) -> int:
        """The numbers that one recurrent layer holds for a row: its blocks, and what makes each snapshot."""
        if not self._scans:
            return 0
        _, entries, heads, key_size, value_size = self._scans[0].state.snapshots.shape
        blocks = 4 * width * (min(width, BLOCK) + key_size + value_size)
        return heads * (blocks + min(width, entries) * key_size * (width + 2 * value_size))

    def _expert_activation_bytes(self, tokens: int) -> int:
        """One layer's blocks of tokens in float32, and a gathered copy of one of its three projections."""
        if not self._mixtures:
            return 0
        decoder = self._decoder
        mixture = self._mixtures[0]
        form = choose_form(tokens, mixture.top_k, mixture.num_experts)
        per_row = 2 * decoder.config.hidden_size + 4 * expert_size(decoder.config) // decoder.ops.degree
        return 4 * form.num_blocks * form.block_size * per_row + mixture.bytes_read(tokens, decoder.dtype) // 3

    def decode_bytes(self, batch: int, context: int) -> int:
        """What one decode step has to read: every matrix that it multiplies by, and its bucket of the cache."""
        experts = sum(mixture.bytes_read(batch, self._decoder.dtype) for mixture in self._mixtures)
        cache_of_one_row = sum(cache.bytes_read(1, context) for cache in self._caches)
        return self._dense_bytes + experts + batch * cache_of_one_row


def _tied_head_bytes(model: StaticModel) -> int:
    """A predictor looks tokens up in its target's table, so its head shares with nothing."""
    decoders = [child for child in model.children() if isinstance(child, Decoder) and not isinstance(child, Predictor)]
    tied = [decoder for decoder in decoders if decoder.model.get_output_embeddings().table is None]
    weights = [weight for each in tied for weight in each.model.get_submodule(each.family.embedding).parameters()]
    return sum(weight.numel() * stored_type(weight, model.config.torch_dtype).itemsize for weight in weights)
