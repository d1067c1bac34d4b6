"""The towers of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5. They read an image of any shape, with rotary positions."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...compat import rope_settings
from ...ops import MASKED, at_least, fill
from ..layers import frozen
from .tower import Attend, LayerLayout, Patches, Tower

ROTARY_BASE = 10000.0


class QwenTower(Tower):
    layout = LayerLayout(norms=("norm1", "norm2"), qkv=("attn.qkv",), attention_output="attn.proj")
    layers_path = "visual.blocks"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        base = rope_settings(self.config.vision_config)[0].get("rope_theta", ROTARY_BASE)
        half = self.head_dim // 2  # one half turns with the row, and the other with the column
        self.frequencies = frozen(1 / base ** (torch.arange(0, half, 2, dtype=torch.float32) / half))

    def _keep_own_parts(self) -> None:
        del self.model.language_model
        for name, module in list(self.model.visual.named_children()):
            if type(module).__name__.endswith("RotaryEmbedding"):
                delattr(self.model.visual, name)

    def forward(self, patches: Patches) -> Tensor:
        visual = self.model.visual
        hidden = self._embed_patches(patches, visual.patch_embed.proj)
        if hasattr(visual, "pos_embed"):
            hidden = hidden + _stretch_table(visual.pos_embed.weight, patches).to(self.dtype)

        angles = (patches.places[..., None].float() * self.frequencies).flatten(2)
        angles = torch.cat([angles, angles], -1)[:, None]
        rotated = partial(_with_rotation, angles.cos(), angles.sin())
        to_all = to_near = rotated(self._attend_to_all(patches))
        if self.format.window:
            to_near = rotated(partial(_attend_in_windows, _window_mask(patches, self.format.window)))

        deep_layers = list(getattr(visual, "deepstack_visual_indexes", ()))
        deep_features = []
        for index, (layer, reach) in enumerate(zip(self.layers, self.reaches(), strict=True)):
            hidden = self._run_layer(layer, hidden, to_near if reach else to_all)
            if index in deep_layers:
                deep_features.append(visual.deepstack_merger_list[deep_layers.index(index)](hidden[0]))
        return torch.cat([visual.merger(hidden[0]), *deep_features], -1)[None]


def _stretch_table(table: Tensor, patches: Patches) -> Tensor:
    """A square table of positions (side * side, size), stretched bilinearly over the image; (1, patches, size)."""
    side = round(len(table) ** 0.5)
    places = patches.places.float() * (side - 1) / at_least(patches.grid - 1, 1)[:, None].float()
    below = places.long()
    share_above = places - below.float()
    taps = ((below, 1 - share_above), ((below + 1).clamp(0, side - 1), share_above))
    corners = [
        F.embedding(row[..., 0] * side + column[..., 1], table).float() * (row_share[..., :1] * column_share[..., 1:])
        for row, row_share in taps
        for column, column_share in taps
    ]
    return sum(corners[1:], corners[0])


def _with_rotation(cos: Tensor, sin: Tensor, attend: Attend) -> Attend:
    """cos, sin: (1, 1, patches, dim) float32."""

    def rotate(x: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        exact = x.float()
        return (exact * cos + torch.cat([-exact[..., half:], exact[..., :half]], -1) * sin).to(x.dtype)

    return lambda query, key, value: attend(rotate(query), rotate(key), value)


# A window is one run of patches, and at the image's edge a short one. So in blocks as long as a whole window, a patch
# finds its window in its own block and the two beside it. The cost grows with the patches, and not with their square.


def _window_mask(patches: Patches, window: int) -> Tensor:
    """Which of those neighbours each patch sees; (blocks, block, 3 * block)."""
    block = window**2
    windows = torch.div(patches.places[0], window, rounding_mode="floor")
    number = 1 + windows[:, 0] * patches.grid[0, 1] + windows[:, 1]
    is_real = torch.arange(len(number), device=number.device) < patches.num_real
    number = fill(number, is_real)[None, :, None]  # padding is a window of its own
    return _in_blocks(number, block)[0] == _with_neighbours(number, block)[0].transpose(1, 2)


def _attend_in_windows(visible: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    _, _, count, dim = query.shape
    block = visible.shape[1]
    scores = _in_blocks(query[0], block) @ _with_neighbours(key[0], block).transpose(2, 3)
    weights = fill(scores.float() * dim**-0.5, visible, MASKED).softmax(-1).to(value.dtype)
    mixed = weights @ _with_neighbours(value[0], block)
    return mixed.flatten(1, 2)[None, :, :count].transpose(1, 2)


def _in_blocks(x: Tensor, block: int) -> Tensor:
    """(heads, patches, dim) to (heads, blocks, block, dim)."""
    return F.pad(x, (0, 0, 0, -x.shape[1] % block)).unflatten(1, (-1, block))


def _with_neighbours(x: Tensor, block: int) -> Tensor:
    """(heads, patches, dim) to (heads, blocks, 3 * block, dim)."""
    blocks = F.pad(_in_blocks(x, block), (0, 0, 0, 0, 1, 1))
    return torch.cat([blocks[:, :-2], blocks[:, 1:-1], blocks[:, 2:]], 2)
