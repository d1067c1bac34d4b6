"""From what a processor gives to the images of each prompt."""

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..modeling.vision.images import CHANNELS, Image, ImageFormat
from ..runners.capabilities import Capabilities

# The processors' marks of the image tokens say no more than the ids do.
IMAGE_INPUTS = (
    "pixel_values",
    "pixel_attention_mask",
    "image_grid_thw",
    "token_type_ids",
    "mm_token_type_ids",
    "num_crops",
)
_CURE = "Make all inputs in one call of the model's own processor, without truncation"


def read_images(
    prompts: Sequence[list[int]], given: Mapping[str, Any], capabilities: Capabilities
) -> list[tuple[Image, ...]]:
    """Each prompt's images. As in transformers, the prompts take them from `given` in order."""
    if given.get("pixel_values") is None:
        return [()] * len(prompts)
    image_format = capabilities.image_format
    if image_format is None:
        raise ValueError(
            "This model is compiled without a vision tower, so it takes no images. Load a checkpoint that has one with "
            "NeuronModelForImageTextToText, and do not set `max_num_images` to 0."
        )
    if image_format.outgrows_window:
        raise ValueError(
            "This model's `sliding_window` is shorter than an image, where releases of transformers disagree on what "
            "its tokens see. Send it only text, or run it with transformers."
        )
    pixels = _read_pixels(given["pixel_values"])
    if image_format.tile:
        unplaced = deque(_tiles(pixels, given.get("pixel_attention_mask"), image_format))
    else:
        unplaced = deque(_whole_images(pixels, given.get("image_grid_thw"), image_format))
    _check_counts(prompts, unplaced, image_format)
    images = [_place(tokens, unplaced, image_format) for tokens in prompts]
    for own in images:
        _check_limits(own, capabilities)
    return images


def _read_pixels(pixel_values: Any) -> np.ndarray:
    if not isinstance(pixel_values, Tensor | np.ndarray) or not torch.as_tensor(pixel_values).is_floating_point():
        raise ValueError('`pixel_values` must be a tensor of floats. Call the processor with `return_tensors="pt"`.')
    pixels = torch.as_tensor(pixel_values).detach().float().cpu().numpy()
    if not np.isfinite(pixels).all():
        raise ValueError("`pixel_values` holds a NaN or an infinity.")
    return pixels


def _tiles(pixels: np.ndarray, mask: Any, image_format: ImageFormat) -> list[Image]:
    """pixels: (tiles, channels, height, width), or (batch, tiles, ...) with tiles of zeros for padding."""
    side = len(image_format.tile)
    size = image_format.patch_size
    in_patches = [length // size for length in pixels.shape[-2:]]
    if pixels.ndim not in (4, 5) or pixels.shape[-3] != CHANNELS or in_patches != [side, side]:
        raise ValueError(
            f"`pixel_values` must hold tiles of shape ({CHANNELS}, {side * size}, {side * size}); got {pixels.shape}. "
            "Leave the processor's tile size as the checkpoint has it."
        )
    tiles = pixels.reshape(-1, *pixels.shape[-3:])
    real = [index for index, tile in enumerate(tiles) if pixels.ndim == 4 or tile.any()]
    if mask is not None and not torch.as_tensor(mask).reshape(len(tiles), -1)[real].all():
        raise ValueError(
            "`pixel_attention_mask` hides a part of a tile, which is not supported. Let the processor resize."
        )
    return [Image(image_format, tiles[index], side, side) for index in real]


def _whole_images(pixels: np.ndarray, grids: Any, image_format: ImageFormat) -> list[Image]:
    """pixels: (patches, values), one image's after another's. grids: (images, 3), their frames, rows and columns."""
    grids = np.asarray([] if grids is None else torch.as_tensor(grids).cpu())
    if grids.ndim != 2 or grids.shape[1] != 3 or grids.dtype.kind != "i":
        raise ValueError(f"`pixel_values` needs an `image_grid_thw` of integers, with shape (images, 3). {_CURE}.")
    if (grids[:, 0] != 1).any():
        raise ValueError("`image_grid_thw` has several frames, and video is not supported. Pass frames as images.")
    sizes = grids.prod(1)
    is_whole = (grids > 0).all() and not (grids[:, 1:] % image_format.merge).any()
    if not is_whole or pixels.shape != (sizes.sum(), image_format.patch_values):
        raise ValueError(f"`pixel_values` of shape {pixels.shape} does not fit `image_grid_thw`. {_CURE}.")
    parts = np.split(pixels, sizes.cumsum())
    return [Image(image_format, part, *grid) for part, grid in zip(parts, grids[:, 1:].tolist(), strict=False)]


def _check_counts(prompts: Sequence[list[int]], images: Sequence[Image], image_format: ImageFormat) -> None:
    found = sum(tokens.count(image_format.token) for tokens in prompts)
    wanted = sum(image.num_tokens for image in images)
    if found != wanted:
        raise ValueError(f"`input_ids` hold {found} image tokens, and `pixel_values` fill {wanted}. {_CURE}.")


def _place(tokens: list[int], unplaced: deque[Image], image_format: ImageFormat) -> tuple[Image, ...]:
    """Take the images that this prompt's runs of image tokens stand for."""
    images = []
    position = 0
    for token, run in itertools.groupby(tokens):
        end = position + len(list(run))
        while token == image_format.token and position < end:
            images.append(replace(unplaced.popleft(), start=position))
            position = images[-1].stop
        if position > end:
            raise ValueError(f"In `input_ids`, the tokens of one image do not lie together. {_CURE}.")
        position = end
    if images and images[-1].stop == len(tokens):
        raise ValueError(f"`input_ids` end with an image token, and a prompt must end with text. {_CURE}.")
    return tuple(images)


def _check_limits(images: Sequence[Image], capabilities: Capabilities) -> None:
    """A tile is not a picture, and its tokens already limit how many a prompt can hold."""
    if not images or images[0].format.tile:
        return
    if len(images) > capabilities.max_images:
        raise ValueError(
            f"A prompt has {len(images)} images, and `max_num_images` is {capabilities.max_images}. Send fewer, or "
            "raise it."
        )
    largest = max(images, key=lambda image: image.num_patches)
    if largest.num_patches > capabilities.max_image_patches:
        pixels = capabilities.max_image_patches * largest.format.patch_size**2
        raise ValueError(
            f"An image has {largest.num_patches} patches, and the largest of `vision_buckets` holds "
            f"{capabilities.max_image_patches}. Give the processor `max_pixels={pixels}`, or compile with a larger one."
        )
