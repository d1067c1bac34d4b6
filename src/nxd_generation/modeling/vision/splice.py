"""How an image's features enter the text model, whose own code knows nothing of images."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from ...config import NxDNeuronConfig
from ...ops import Ops, Placement, fill
from ..decoder import Decoder
from ..layers import Rotary
from ..state import ByPosition
from .configs import QWEN, rotary_sections
from .images import ImageFormat


class Marks(NamedTuple):
    """What the host says of each token in a chunk. They travel as the columns of one input, in this order."""

    is_image: Tensor  # (1, width)
    last_seen: Tensor  # (1, width), the last position that it attends to
    shifts: Tensor  # (1, width), see RotaryShifts
    axes: Tensor  # (1, width, 3), its rotary positions in time, rows and columns

    @classmethod
    def unpack(cls, marks: Tensor) -> "Marks":
        """marks: (1, width, MARKS_WIDTH)."""
        marks = marks.long()
        return cls(marks[..., 0] > 0, marks[..., 1].contiguous(), marks[..., 2], marks[..., 3:])


MARKS_WIDTH = 6


class RotaryShifts(ByPosition):
    """By how much each position moves the rotary positions of all that follow it; (slots, length).

    An image takes only as many rotary positions as its longer side has tokens. Its last token holds the difference,
    and all others hold 0. Kept by position, it is copied and rewound as the cache is.
    """

    shifts: Tensor

    def __init__(self, ops: Ops, config: NxDNeuronConfig) -> None:
        super().__init__(ops, config, "shifts", torch.int32)

    def before(self, at: Placement) -> Tensor:
        """Their sum (batch, 1) up to each row's first token."""
        is_earlier = torch.arange(at.context, device=at.slots.device) < at.positions[:, :1]
        return fill(at.read(self.shifts, 1).float(), is_earlier).sum(1, keepdim=True)


class MultiAxisRotary(nn.Module):
    """Qwen's rotary embedding (M-RoPE), in which each frequency follows time, rows or columns. In text, all agree."""

    marks: Marks | None = None  # during a pass with images

    def __init__(self, plain: Rotary, decoder: Decoder, sections: list[int], is_interleaved: bool) -> None:
        super().__init__()
        self.plain = plain
        self.context = decoder.context
        self.sections = sections
        self.is_interleaved = is_interleaved
        self.state = RotaryShifts(decoder.ops, decoder.shapes)

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        at = self.context.placement(window=0, ring=0)
        if self.marks is None:
            self.state.write(torch.zeros_like(at.positions), at)
            return self.plain.rotate(x, (at.rotary_positions.float() + self.state.before(at))[..., None])
        self.state.write(self.marks.shifts, at)
        time, row, column = (self.marks.axes[..., axis : axis + 1].float() for axis in range(3))
        follows_row, follows_column = self._followers(x.device)
        return self.plain.rotate(x, torch.where(follows_row, row, torch.where(follows_column, column, time)))

    def _followers(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Which frequencies follow the row, and which the column."""
        of_time, of_rows, of_columns = self.sections
        index = torch.arange(len(self.plain.get_parameter("frequencies")), device=device)
        if self.is_interleaved:
            return (index % 3 == 1) & (index < 3 * of_rows), (index % 3 == 2) & (index < 3 * of_columns)
        return (index >= of_time) & (index < of_time + of_rows), index >= of_time + of_rows


class Splice:
    """Fits a decoder for the images of the whole model with this `config`."""

    def __init__(self, decoder: Decoder, config: PretrainedConfig) -> None:
        self._decoder = decoder
        self._format = ImageFormat.of(config)
        self._rotary: MultiAxisRotary | None = None
        if config.model_type in QWEN:
            base = decoder.model.model
            is_interleaved = config.model_type.startswith("qwen3")
            self._rotary = MultiAxisRotary(base.rotary_emb, decoder, rotary_sections(config), is_interleaved)
            base.rotary_emb = self._rotary

    def embed(self, tokens: Tensor, features: Tensor, marks: Marks) -> Tensor:
        """The embeddings (1, width, size) of tokens (1, width). features: (1, width, features a token, size)."""
        own = self._decoder.embed(tokens)
        return torch.where(marks.is_image[..., None], features[:, :, 0].to(own.dtype), own)

    def place(self, at: Placement, marks: Marks) -> Placement:
        return replace(at, last_seen=marks.last_seen) if self._format.is_bidirectional else at

    @contextlib.contextmanager
    def showing(self, features: Tensor, marks: Marks) -> Iterator[None]:
        """For one pass: the images' positions, and the further features that Qwen3-VL adds after its first layers."""
        layers: Any = self._decoder.model.get_submodule(self._decoder.family.layers)
        with contextlib.ExitStack() as undo:
            for index, layer in zip(range(1, self._format.num_features), layers, strict=False):
                undo.enter_context(layer.register_forward_hook(partial(_add, features[:, :, index])))
            if self._rotary is not None:
                self._rotary.marks = marks
                undo.callback(setattr, self._rotary, "marks", None)
            yield


def _add(features: Tensor, layer: nn.Module, inputs: Any, hidden: Tensor) -> Tensor:
    """features (1, width, size) are zero for text."""
    return hidden + features.to(hidden.dtype)
