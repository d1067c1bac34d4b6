"""The one module that owns a model's weights and state. Every graph runs on it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..modeling.checkpoint import Checkpoint, ModelCheckpoint, View
from ..modeling.decoder import Activations, Decoder
from ..modeling.layers import frozen, stored_type
from ..modeling.lora import LoraTables
from ..modeling.state import HiddenStateRing, RewindLimit, SlotState, TokenHistory
from ..modeling.vision.splice import Splice
from ..modeling.vision.tower import Tower
from ..ops import Ops, Placement
from ..sampling.device import DeviceSampler
from ..sampling.params import Settings
from .blueprint import Blueprint
from .inputs import SamplingInputs


class StaticModel(nn.Module):
    """One rank's part of a model. Weights and state start on the meta device, where they take no memory.

    `dtype` is that of the arithmetic and the cache.
    """

    target: Decoder
    draft: Any  # a Decoder, a Predictor or an EagleHead, if the blueprint has a draft
    vision: Tower  # if it has a tower
    splice: Splice
    history: TokenHistory  # if it `has_sampler`
    hidden_states: HiddenStateRing  # if it `has_predictor`

    def __init__(self, blueprint: Blueprint, ops: Ops, dtype: torch.dtype, rank: int = 0) -> None:
        super().__init__()
        self.config = blueprint.config
        self.ops = ops
        self.has_sampler = blueprint.has_sampler
        self.has_predictor = blueprint.has_predictor
        self.has_eagle_head = blueprint.has_eagle_head
        for name, network in blueprint.networks(ops, rank, dtype).items():
            self.add_module(name, network)
        if blueprint.vision is not None:
            self.splice = Splice(self.target, blueprint.vision.config)
        if self.config.max_loras:
            self.target.add_lora_tables()
        if self.has_predictor:
            self.hidden_states = HiddenStateRing(ops, self.config, self.target.config.hidden_size, dtype)
        if self.has_sampler:
            self.history = TokenHistory(ops, self.config)

    def run_target(
        self, tokens: Tensor, at: Placement, last: Tensor | None = None, embeds: Tensor | None = None
    ) -> tuple[Tensor, Activations]:
        """The logits of tokens (batch, width), or only those of the column last (batch, 1)."""
        output = self.target(tokens, at, None if last is None else last[:, 0], embeds, shows_activations=True)
        if self.has_predictor:
            positions = at.write_positions if last is None else at.write_positions.gather(1, last)
            self.hidden_states.write(output.hidden, at.slots, positions)
        return output.logits, output.activations

    def run_packed(self, tokens: Tensor, at: Placement, last: Tensor) -> Tensor:
        """The logits (rows, 1, vocabulary) of those tokens (width, 1) that last (rows,) points to."""
        output = self.target(tokens, at, last)
        if self.has_predictor:
            at_last = at.select(last)
            self.hidden_states.write(output.hidden, at_last.slots, at_last.write_positions)
        return output.logits

    def use_adapters(self, entries: Tensor) -> None:
        """entries (slots,) say which entry of the tables each slot uses in this call. A fused draft has none."""
        assert self.target.lora_rows is not None
        self.target.lora_rows.by_slot = entries

    def lora_tables(self) -> dict[str, LoraTables]:
        """By their paths."""
        return {path: module for path, module in self.named_modules() if isinstance(module, LoraTables)}

    def sampler(self, inputs: SamplingInputs) -> DeviceSampler:
        vocabulary = self.target.vocabulary(inputs.settings.device)
        return DeviceSampler(Settings.unpack(inputs.settings), vocabulary, self.config.max_topk, inputs.constraints)

    def slot_states(self, include_draft: bool = True) -> list[SlotState]:
        """All that a slot holds. An EAGLE-3 head's state is written with the target's, and so counts as that."""
        include_draft = include_draft or self.has_eagle_head
        parts = [part for name, part in self.named_children() if include_draft or name != "draft"]
        return [module for part in parts for module in part.modules() if isinstance(module, SlotState)]

    def rewind_limits(self, of_draft: bool = False) -> list[RewindLimit]:
        """Those of the target's state, or of a fused draft's cache, which is filled apart from it."""
        own = set(self.slot_states(include_draft=False))
        states = set(self.slot_states()) - own if of_draft else own
        return [state.rewind_limit for state in states if state.rewind_limit]

    def state_bytes(self) -> int:
        return sum(state.nbytes for state in self.slot_states())

    def weight_bytes(self, dtype: torch.dtype | None = None) -> int:
        """What the weights take. Those that are not loaded yet count as `dtype`, by default `torch_dtype`."""
        total = 0
        for weight in self.parameters():
            own_type = stored_type(weight, dtype or self.config.torch_dtype) if weight.is_meta else weight.dtype
            total += weight.numel() * own_type.itemsize
        return total

    def read_weights(self, checkpoints: Mapping[str, Checkpoint]) -> Iterator[tuple[nn.Module, str, Tensor]]:
        """Each parameter that a checkpoint fills: its module, its name there, and this rank's part as it is held."""
        for decoder, checkpoint in checkpoints.items():
            for module, name, source in getattr(self, decoder).sources():
                weight = source.read(checkpoint)
                dtype = torch.float32 if source.is_float32 else self.config.torch_dtype
                yield module, name, weight.to(stored_type(weight, dtype))

    def load_weights(self, blueprint: Blueprint) -> None:
        """Share the weights of a model in memory, where their type allows, and copy those of files.

        Reading a mapped file that someone has since cut short would kill the process.
        """
        for decoder, checkpoint in blueprint.checkpoints.items():
            copy = not _is_in_memory(checkpoint)
            for module, name, weight in self.read_weights({decoder: checkpoint}):
                dtype = torch.promote_types(weight.dtype, self.target.dtype)  # float32 stays so
                setattr(module, name, frozen(weight.to(stored_type(weight, dtype), copy=copy)))

    def allocate_state(self, zeros: Callable[..., Tensor] = torch.zeros) -> None:
        for state in self.slot_states():
            state.allocate(zeros)
        self.allocate_lora_tables(zeros)

    def allocate_lora_tables(self, zeros: Callable[..., Tensor] = torch.zeros) -> None:
        for tables in self.lora_tables().values():
            tables.allocate(zeros, self.target.dtype)


def _is_in_memory(checkpoint: Checkpoint) -> bool:
    while isinstance(checkpoint, View):
        checkpoint = checkpoint.whole
    return isinstance(checkpoint, ModelCheckpoint)
