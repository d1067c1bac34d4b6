"""An image as the host holds it: its pixels, its place in a prompt, and the patches that a tower reads."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from transformers import PretrainedConfig

from ...compat import idefics_table_steps
from .configs import IDEFICS, QWEN

CHANNELS = 3


@dataclass(frozen=True, kw_only=True)
class ImageFormat:
    """How a family cuts an image into patches, and how many of those make a token."""

    token: int  # the id that stands for each of an image's tokens
    patch_size: int  # pixels on a side
    merge: int  # patches on a token's side
    frames: int = 1  # Qwen's patches hold the picture twice, as two frames of a video
    # If images come as tiles of one size: for each row or column of patches, that of the table of positions.
    tile: tuple[int, ...] = ()
    window: int = 0  # if most layers attend within windows, the patches on a window's side
    is_bidirectional: bool = False  # in the text model, an image's tokens all see each other
    outgrows_window: bool = False  # but a sliding window is shorter than they are
    num_features: int = 1  # vectors a token: its embedding, then what is added after each of the first layers

    @classmethod
    def of(cls, config: PretrainedConfig) -> "ImageFormat":
        """From the whole model's config."""
        vision = config.vision_config
        token = config.image_token_id
        if config.model_type in QWEN:
            return cls(
                token=token,
                patch_size=vision.patch_size,
                merge=vision.spatial_merge_size,
                frames=vision.temporal_patch_size,
                window=getattr(vision, "window_size", 0) // vision.patch_size,
                num_features=1 + len(getattr(vision, "deepstack_visual_indexes", ())),
            )
        side = vision.image_size // vision.patch_size
        if config.model_type in IDEFICS:
            steps = idefics_table_steps(config.model_type, side)
            return cls(token=token, patch_size=vision.patch_size, merge=config.scale_factor, tile=steps)
        merge = side // math.isqrt(config.mm_tokens_per_image)
        return cls(
            token=token,
            patch_size=vision.patch_size,
            merge=merge,
            tile=(*range(side),),
            is_bidirectional=True,
            outgrows_window=config.text_config.sliding_window < config.mm_tokens_per_image,
        )

    @property
    def patch_values(self) -> int:
        return CHANNELS * self.frames * self.patch_size**2

    @property
    def tile_patches(self) -> int:
        """0 if images may have any size."""
        return len(self.tile) ** 2

    @property
    def unbroken_tokens(self) -> int:
        """How many of an image's tokens must go through the text model in one call."""
        return self.tile_patches // self.merge**2 if self.is_bidirectional else 1


@dataclass(frozen=True, eq=False)
class Image:
    """What one call of the tower reads: a whole picture, or one tile of it."""

    format: ImageFormat
    pixels: np.ndarray  # float32: a tile (channels, height, width), or else patches (rows * columns, values)
    rows: int  # of patches
    columns: int
    start: int = 0  # the position of its first token in the prompt

    @property
    def num_patches(self) -> int:
        return self.rows * self.columns

    @property
    def num_tokens(self) -> int:
        return self.num_patches // self.format.merge**2

    @property
    def stop(self) -> int:
        return self.start + self.num_tokens

    @cached_property
    def identity(self) -> tuple[int, int, bytes]:
        """Equal for equal images in the same place. Their tokens are all one id, and say nothing."""
        return self.start, self.rows, hashlib.sha256(np.ascontiguousarray(self.pixels).data).digest()

    def token_places(self) -> np.ndarray:
        """Each token's row and column; (tokens, 2)."""
        return np.stack(np.divmod(np.arange(self.num_tokens), self.columns // self.format.merge), -1)

    def tower_order(self) -> np.ndarray:
        """The tokens in the order that the tower takes and gives them, which keeps each window together; (tokens,)."""
        if not self.format.window:
            return np.arange(self.num_tokens)
        rows, columns = (self.token_places() // (self.format.window // self.format.merge)).T
        return np.lexsort((columns, rows))

    def patches(self) -> tuple[np.ndarray, np.ndarray]:
        """The tower's input: the values (patches, values), and each patch's row and column (patches, 2)."""
        if self.format.tile:
            return self._cut_tile()
        merge = self.format.merge
        order = self.tower_order()
        within_token = np.stack(np.divmod(np.arange(merge**2), merge), -1)
        places = self.token_places()[order, None] * merge + within_token
        by_token = self.pixels.reshape(self.num_tokens, merge**2, -1)
        return by_token[order].reshape(self.num_patches, -1), places.reshape(-1, 2)

    def _cut_tile(self) -> tuple[np.ndarray, np.ndarray]:
        size = self.format.patch_size
        whole = self.pixels[:, : self.rows * size, : self.columns * size]  # a margin narrower than a patch is not read
        values = whole.reshape(CHANNELS, self.rows, size, self.columns, size).transpose(1, 3, 0, 2, 4)
        places = np.stack(np.meshgrid(self.format.tile, self.format.tile, indexing="ij"), -1)
        return values.reshape(self.num_patches, -1), places.reshape(-1, 2)
