"""One rank's copy of a transformers model, with static shapes and no weights yet: what every architecture shares."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..compat import skip_initialisation
from ..config import NxDNeuronConfig
from ..ops import MASKED, ChipOps, Ops, Placement, constant, fill
from ..sampling.vocabulary import Vocabulary
from .attention import IMPLEMENTATION, ForwardContext
from .checkpoint import Checkpoint
from .experts import Mixture
from .families import UNLISTED, auto_class, family_of
from .layers import Embedding, Linear, Matrix, frozen
from .lora import LoraRows, LoraTables
from .network import Network
from .norm import RmsNorm, is_rms_norm
from .sharding import split, split_heads
from .state import SlotState


class Activations(NamedTuple):
    """What a pass saw, in float32. Each is None unless the config asks for it. Heads come last, to be joined there."""

    hidden_states: Tensor | None = None  # (layers + 1, batch, width, size)
    attentions: Tensor | None = None  # (layers, batch, width, context, this rank's heads)
    cross_attentions: Tensor | None = None  # the same, over the encoder's output

    @classmethod
    def stack(cls, hidden_states: Sequence[Tensor] | None, *maps: Sequence[Tensor] | None) -> "Activations":
        """From each layer's own: (batch, width, size), and (batch, heads, width, context)."""
        return cls(
            torch.stack([each.float() for each in hidden_states]) if hidden_states else None,
            *(torch.stack(list(layers)).permute(0, 1, 3, 4, 2) if layers else None for layers in maps),
        )


class DecoderOutput(NamedTuple):
    logits: Tensor  # (batch, steps, vocabulary shard), float32
    hidden: Tensor  # (batch, steps, size), the hidden states that they come from
    final: Tensor | None = None  # (batch, width, size), the same for every column
    activations: Activations = Activations()


class Head(nn.Module):
    """The language-model head. In prefill it scores one column, chosen before the matmul."""

    def __init__(self, ops: Ops, context: ForwardContext, table: Embedding, is_tied: bool) -> None:
        super().__init__()
        self.ops = ops
        self.context = context
        self.out_features = table.weight.shape[0]
        self._table = (table,)  # in a tuple, so that a tied weight keeps its one name
        self.table = None if is_tied else table

    def forward(self, hidden: Tensor) -> Tensor:
        self.context.final = hidden
        if self.context.last is not None and self.context.is_packed:
            hidden = hidden.index_select(0, self.context.last)
        elif self.context.last is not None:
            hidden = hidden.gather(1, self.context.last[:, None, None].expand(-1, 1, hidden.shape[-1]))
        self.context.hidden = hidden
        (table,) = self._table
        return self.ops.linear(hidden, table.weight, self.out_features, table.row_scale)


class Decoder(Network, ABC):
    """A transformers model with our layers in place of its own, cut down to one rank's part.

    `dtype` is that of the arithmetic, and by default of the cache. A fused draft takes the target's `vocab_size`.
    """

    heads: int  # this rank's query heads
    all_kv_heads: int  # the last layer's, on all ranks together
    lora_rows: LoraRows | None = None  # if it has tables for adapters

    def __init__(
        self,
        checkpoint: Checkpoint,
        shapes: NxDNeuronConfig,
        ops: Ops,
        rank: int,
        dtype: torch.dtype,
        vocab_size: int | None = None,
        copies_tied_head: bool = False,
    ) -> None:
        super().__init__(shapes, ops)
        self.rank = rank
        self.dtype = dtype
        self.cache_dtype = getattr(torch, shapes.kv_cache_dtype) if shapes.kv_cache_dtype else dtype
        self.context = ForwardContext()
        whole = copy.deepcopy(checkpoint.config)
        self.config = whole.get_text_config()
        # Training may leave these otherwise in a config, and the inner model reads them there.
        self.config.return_dict = True
        self.config.output_router_logits = False
        self.family = family_of(self.config)
        self.vocab_size = vocab_size or self.config.vocab_size
        implementation = "eager" if whole.is_encoder_decoder else IMPLEMENTATION  # theirs is never called
        with torch.device("meta"), skip_initialisation():
            self.model = auto_class(whole).from_config(whole, attn_implementation=implementation).eval()
        self._adapt_vocabulary(checkpoint, copies_tied_head)
        self._adapt(checkpoint, shapes)
        self._fuse_norms()
        self._adapt_the_rest()
        if shapes.quantization:
            for module in self.model.modules():
                if isinstance(module, Matrix):
                    module.quantize(shapes.quantization)

    @abstractmethod
    def _adapt(self, checkpoint: Checkpoint, shapes: NxDNeuronConfig) -> None:
        """Shard the layers, and give them their state."""

    @abstractmethod
    def _run(self, tokens: Tensor, at: Placement, embeds: Tensor | None, keeps_hidden_states: bool) -> DecoderOutput:
        """`forward`, once `context` is set up."""

    @abstractmethod
    def first_layers(self, count: int) -> AbstractContextManager[None]:
        """Leave out the later layers."""

    def _adapt_vocabulary(self, checkpoint: Checkpoint, copies_tied_head: bool) -> None:
        self.real_tokens = min(self.vocab_size, self.config.vocab_size)
        rows = self.vocab_rows = split(self.vocab_size, self.ops.degree, self.rank).within(self.real_tokens)
        self.vocab_width = rows.size
        # Only rank 0 is traced, so whatever depends on the rank has to be a weight.
        self.vocab_offset = frozen(torch.tensor([self.rank * rows.size]).float()) if self.ops.degree > 1 else None
        original = self.model.get_submodule(self.family.embedding)
        self._replace(self.family.embedding, Embedding, rows=rows)
        embedding = self.model.get_submodule(self.family.embedding)
        head = self.model.get_output_embeddings()
        if checkpoint.head_size:
            head = nn.Linear(head.in_features, checkpoint.head_size, device="meta")
        head_rows = None if checkpoint.head_size else rows
        table = embedding if checkpoint.is_tied else Embedding(self.ops, "lm_head", head, head_rows)
        if checkpoint.is_tied and copies_tied_head:
            table = Embedding(self.ops, self.family.embedding, original, rows)
        self.model.set_output_embeddings(Head(self.ops, self.context, table, is_tied=table is embedding))

    def _fuse_norms(self) -> None:
        """An unlisted model keeps its own, since a class's name does not say what it computes."""
        if not isinstance(self.ops, ChipOps) or self.family is UNLISTED:
            return
        for path, module in list(self.model.named_modules()):
            if is_rms_norm(module):
                self.model.set_submodule(path, RmsNorm(self.ops, module, self.family.norm_offset))

    def _adapt_the_rest(self) -> None:
        """Give every rank the other matrices whole, and make buffers parameters, since Neuron takes them for state."""
        for path, module in list(self.model.named_modules()):
            if isinstance(module, nn.Linear):
                self._replace(path, Linear)
            elif not isinstance(module, SlotState):
                for name, buffer in list(module.named_buffers(recurse=False)):
                    delattr(module, name)
                    setattr(module, name, frozen(buffer))

    def add_lora_tables(self, kind: type[LoraTables] = LoraTables) -> None:
        """Give them to every linear layer but the head and a mixture's router."""
        self.lora_rows = LoraRows(self.shapes)
        routers = {module.router for module in self.model.modules() if isinstance(module, Mixture)}
        for module in list(self.model.modules()):
            if isinstance(module, Linear) and module not in routers:
                module.lora = kind(module, self.lora_rows)

    def dense_linears(self) -> list[Linear]:
        """The linear layers that every decode step multiplies by, apart from those of a mixture."""
        mixtures = (module for module in self.model.modules() if isinstance(module, Mixture))
        apart = {module for mixture in mixtures for module in mixture.modules()}
        return [module for module in self.model.modules() if isinstance(module, Linear) and module not in apart]

    def choose_adapters(self, at: Placement) -> None:
        """Call it before each pass."""
        if self.lora_rows is not None:
            self.lora_rows.start(at)

    def vocabulary(self, device: torch.device) -> Vocabulary:
        offset = torch.zeros(1, dtype=torch.float32, device=device) if self.vocab_offset is None else self.vocab_offset
        return Vocabulary(self.ops, self.vocab_size, self.vocab_width, offset)

    def real_heads(self) -> list[int]:
        """Where the model's heads are among those of all ranks, which include padding."""
        heads = self.config.num_attention_heads
        parts = [split_heads(heads, self.all_kv_heads, self.ops.degree, rank)[0] for rank in range(self.ops.degree)]
        return [rank * part.size + index for rank, part in enumerate(parts) for index in range(part.stop - part.start)]

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.get_submodule(self.family.embedding)(tokens, self.vocabulary(tokens.device))

    def forward(
        self,
        tokens: Tensor,
        at: Placement,
        last: Tensor | None = None,
        embeds: Tensor | None = None,
        shows_activations: bool = False,
    ) -> DecoderOutput:
        """Run tokens (batch, width) through the cache. With last (batch,), only that column is scored.

        If `at` is packed, `last` lists the rows to score. embeds (batch, width, size) replace the tokens' own.
        """
        self.context.start(at, last, keeps_attentions=shows_activations and self.shapes.output_attentions)
        self.choose_adapters(at)
        try:
            return self._run(tokens, at, embeds, shows_activations and self.shapes.output_hidden_states)
        finally:
            self.context.clear()

    def _output(
        self, logits: Tensor, hidden_states: Sequence[Tensor] | None, cross_attentions: Sequence[Tensor] | None = None
    ) -> DecoderOutput:
        context = self.context
        assert context.hidden is not None
        activations = Activations.stack(hidden_states, context.attentions, cross_attentions)
        return DecoderOutput(self._mask_padding(logits.float()), context.hidden, context.final, activations)

    def _mask_padding(self, logits: Tensor) -> Tensor:
        if self.vocab_width * self.ops.degree == self.real_tokens:
            return logits
        return fill(logits, self.vocabulary(logits.device).ids < constant(self.real_tokens, logits), MASKED)
