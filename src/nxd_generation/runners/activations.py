"""Keeps a sequence's hidden states and attention weights, position by position."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..modeling.decoder import Activations
from ..modeling.vision.images import Image
from ..modeling.vision.spans import chunk_end


@dataclass
class ActivationLog:
    """A call overwrites it from its first position on, as it does the cache. So rejected drafts leave nothing."""

    names: tuple[str, ...]  # the fields of Activations that are wanted
    hidden_states: list[Tensor] = field(default_factory=list)  # each (layers + 1, size)
    attentions: list[Tensor] = field(default_factory=list)  # each (layers, heads, positions up to the last it sees)
    cross_attentions: list[Tensor] = field(default_factory=list)  # each (layers, heads, source length)
    encoder_hidden_states: Tensor | None = None  # (layers + 1, source length, size)
    encoder_attentions: Tensor | None = None  # (layers, heads, source length, source length)

    def record(
        self, seen: Activations, index: int, start: int, count: int, source_length: int, images: Sequence[Image] = ()
    ) -> None:
        """Take `count` columns of the batch's row `index`, which are the positions from `start` on."""
        columns = range(count)
        if seen.hidden_states is not None:
            self.hidden_states[start:] = seen.hidden_states[:, index, :count].clone().unbind(1)
        if seen.attentions is not None:
            ends = [chunk_end(images, position, position + 1) for position in range(start, start + count)]
            self.attentions[start:] = [seen.attentions[:, index, i, : ends[i]].mT.clone() for i in columns]
        if seen.cross_attentions is not None:
            self.cross_attentions[start:] = [
                seen.cross_attentions[:, index, i, :source_length].mT.clone() for i in columns
            ]

    def record_encoder(self, seen: Activations, length: int) -> None:
        if seen.hidden_states is not None:
            self.encoder_hidden_states = seen.hidden_states[:, 0, :length]
        if seen.attentions is not None:
            self.encoder_attentions = seen.attentions[:, 0, :length, :length].permute(0, 3, 1, 2)
