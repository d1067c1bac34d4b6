"""The one module that owns a model's weights and state. Each graph is a trace of its `forward`."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..modeling.attention import cache_length
from ..modeling.checkpoint import Checkpoint
from ..modeling.decoder import Decoder
from ..modeling.layers import frozen, stored_type
from ..ops import Ops, Placement, at_least, fill
from ..sampling.acceptance import is_offered
from ..sampling.choose import Chooser, Drafts, Result
from ..sampling.params import Settings
from .blueprint import Blueprint
from .fused import Stepper, by_draft_model, by_early_exit, by_predictor, draft_in_graph
from .inputs import UNREAD, place
from .shapes import GraphShape


class Graphs(nn.Module):
    """One rank's module, with weights and state on the meta device. `dtype` is that of arithmetic and cache.

    Set `shape` before each call: all graphs share one signature, as Neuron requires.
    """

    target: Decoder
    draft: Any
    history: Tensor
    hidden: Tensor
    shape: GraphShape

    def __init__(self, blueprint: Blueprint, ops: Ops, dtype: torch.dtype, rank: int = 0) -> None:
        super().__init__()
        self.config, self.ops, self.predicts = blueprint.config, ops, blueprint.predicts
        for name, decoder in blueprint.decoders(ops, rank, dtype).items():
            self.add_module(name, decoder)
        if self.predicts:
            # The target's latest hidden states by position, in a ring with a spare place. Which of a round's is the
            # last accepted one may be settled on the host.
            ring = (self.config.batch_size, self.config.speculation_length + 1, self.target.config.hidden_size)
            self.register_buffer("hidden", torch.empty(ring, dtype=dtype, device="meta"))
        if blueprint.has_sampler:
            # Each slot's tokens by position, so that penalties need nothing from the host.
            size = (self.config.batch_size, cache_length(self.config.sequence_length))
            self.register_buffer("history", torch.empty(size, dtype=torch.int32, device="meta"))

    def sources(self, checkpoints: Mapping[str, Checkpoint]) -> Iterator[tuple[nn.Module, str, Callable[[], Tensor]]]:
        """Each parameter that a checkpoint fills: its module, its name there, and how to read this rank's part."""
        for decoder, checkpoint in checkpoints.items():
            for module, name, source in getattr(self, decoder).sources():
                yield module, name, partial(source.read, checkpoint)

    def read_weights(self, checkpoints: Mapping[str, Checkpoint]) -> Iterator[tuple[nn.Module, str, Tensor]]:
        """The same with each part read, and rounded to `torch_dtype`."""
        for module, name, read in self.sources(checkpoints):
            weight = read()
            yield module, name, weight.to(stored_type(weight, self.config.torch_dtype))

    def weight_bytes(self) -> int:
        """Before loading: what the weights take in `torch_dtype`."""
        dtype = self.config.torch_dtype
        return sum(w.numel() * stored_type(w, dtype).itemsize if w.is_meta else w.nbytes for w in self.parameters())

    def state_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def load(self, blueprint: Blueprint) -> "Graphs":
        """Take the weights, without a copy where their type allows, and start from zeroed state."""
        for module, name, weight in self.read_weights(blueprint.checkpoints):
            setattr(module, name, frozen(weight.to(stored_type(weight, self.target.dtype))))
        return self.zero_state()

    def zero_state(self, zeros: Callable[..., Tensor] = torch.zeros) -> "Graphs":
        for module in self.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, zeros(buffer.shape, dtype=buffer.dtype))
        return self

    def forward(
        self,
        tokens: Tensor,
        spans: Tensor,
        settings: Tensor | None = None,
        uniforms: Tensor | None = None,
        constraints: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Takes `GraphInputs`. Gives the logits (batch, steps, vocabulary shard), then the sampler's result.

        A fused graph adds the draft's distributions and logits, (batch, 2 * drafts, vocabulary shard). The host
        fetches logits of either kind only when it has to choose.
        """
        tokens, embeds = (tokens[..., -1], tokens[..., :-1]) if tokens.ndim == 3 else (tokens, None)
        tokens, spans, shape = tokens.long(), spans.long(), self.shape
        starts, counts = spans[:, 1:2], spans[:, 2:]
        if shape.kind == "copy":
            return self._copy_slot(tokens, spans[0])
        if shape.kind == "score":
            return self._score(tokens, self._place(starts, counts, shape.width, spans[:, 0]))
        chooser = None
        if settings is not None and uniforms is not None:
            chooser = Chooser(
                Settings.unpack(settings), self.target.vocabulary(tokens.device), self.config.max_topk, constraints
            )
            if shape.kind == "fused":
                return self._draft_and_verify(tokens, starts, counts, chooser, uniforms[..., None])

        at = self._place(starts, counts, shape.width, spans[:, 0] if shape.is_prefill else None)
        last = at_least(counts - 1, 0) if shape.is_prefill else None
        if shape.kind == "draft_prefill":
            return self.draft(tokens, at, None if last is None else last[:, 0])[:1]
        is_chained = shape.is_chained(self.config)
        if is_chained:
            tokens = torch.where(tokens == UNREAD, self.history[: len(tokens)].gather(1, starts).long(), tokens)
        logits = self._run_target(tokens, at, last, embeds)
        if chooser is None or uniforms is None:
            return (logits,)

        scores = chooser.penalise(logits, self._remember(tokens, at), at.positions if last is None else starts + last)
        drafts = None
        if shape.drafts:
            offered = torch.arange(1, shape.width, device=tokens.device) < counts
            drafts = Drafts(fill(tokens[:, 1:].float(), offered, -1)[..., None])
        result = chooser.choose(logits, scores, uniforms[..., None], drafts)
        if is_chained:
            self._remember(result[..., Result.TOKEN], at._replace(write_positions=at.write_positions + 1))
        return logits, result

    def _copy_slot(self, tokens: Tensor, span: Tensor) -> tuple[Tensor, ...]:
        """The slot's next step feeds the last token again, so the hidden states need no copy."""
        for module in self.target.modules():
            for name, state in list(module.named_buffers(recurse=False)):
                setattr(module, name, self.ops.copy_slot(state, span))
        if hasattr(self, "history"):
            self.history = self.ops.copy_slot(self.history, span)
        # Neuron cannot optimise the weights' layout if some graph reads no weight.
        return (self.target.embed(tokens).float(),)

    def _score(self, tokens: Tensor, at: Placement) -> tuple[Tensor, ...]:
        """Every column's logits, and the log-probability (1, width - 1, 1) of the token in the next column."""
        logits, vocabulary = self.target(tokens, at)[0], self.target.vocabulary(tokens.device)
        if hasattr(self, "history"):
            self._remember(tokens, at)
        return logits, vocabulary.pick(vocabulary.log_softmax(logits[:, :-1]), tokens[:, 1:, None].float())

    def _draft_and_verify(
        self, tokens: Tensor, starts: Tensor, counts: Tensor, chooser: Chooser, uniforms: Tensor
    ) -> tuple[Tensor, ...]:
        width = self.shape.width
        drafts, confidences = draft_in_graph(
            self._stepper(tokens, starts, counts),
            chooser,
            starts,
            counts,
            uniforms[:, width:],
            self._place,
            self._remember,
        )
        assert drafts.probs is not None and drafts.logits is not None
        drafted = is_offered(drafts.tokens).float().sum(1).long()
        at = self._place(starts, torch.minimum(counts, drafted + 1), width)
        tokens = torch.cat([tokens[:, 1:], at_least(drafts.tokens[..., 0], 0).long()], 1)
        logits = self._run_target(tokens, at)
        scores = chooser.penalise(logits, self._remember(tokens, at), at.positions)
        result = chooser.choose(logits, scores, uniforms[:, :width], drafts)
        proposed = F.pad(torch.cat([drafts.tokens, confidences], -1), (0, 0, 0, 1), value=-1)
        return logits, torch.cat([result, proposed], -1), torch.cat([drafts.probs, drafts.logits], 1)

    def _stepper(self, tokens: Tensor, starts: Tensor, counts: Tensor) -> Stepper:
        if self.config.assistant_early_exit:
            return by_early_exit(self.target, self.config.assistant_early_exit, tokens)
        if not self.predicts:
            return by_draft_model(self.draft, tokens)
        ring = self.hidden[: len(tokens)]
        place = at_least(starts - 1, 0) % self.config.speculation_length
        hidden = ring.gather(1, place[..., None].expand(-1, 1, ring.shape[-1]))
        return by_predictor(self.draft, tokens, hidden, self._place(starts, counts, 1))

    def _run_target(
        self, tokens: Tensor, at: Placement, last: Tensor | None = None, embeds: Tensor | None = None
    ) -> Tensor:
        """The logits of tokens (batch, width), or of the column last (batch, 1)."""
        logits, hidden = self.target(tokens, at, None if last is None else last[:, 0], embeds)
        if self.predicts:
            size = self.config.speculation_length
            positions = at.write_positions if last is None else at.write_positions.gather(1, last)
            places = fill(positions % size, positions < self.config.sequence_length, size)
            self.hidden = self.ops.put(self.hidden, (at.slots[:, None], places), hidden)
        return logits

    def _place(self, starts: Tensor, counts: Tensor, width: int, slots: Tensor | None = None) -> Placement:
        return place(slots, starts, counts, width, self.shape.context, self.config.sequence_length)

    def _remember(self, tokens: Tensor, at: Placement) -> Tensor:
        """Add tokens (batch, width) to the history; gives these rows' history (batch, context)."""
        self.history = self.ops.put(self.history, (at.slots[:, None], at.write_positions), tokens.int())
        return at.read(self.history, 1)
