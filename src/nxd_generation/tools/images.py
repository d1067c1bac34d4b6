"""Prompts with random images for `verify`: one for each vision graph, and one for each graph that prefills images."""

import inspect
import itertools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..graphs.images import ImagePrefillGraph, VisionGraph
from ..modeling.vision.configs import IDEFICS
from ..modeling.vision.images import CHANNELS
from .internals import internals_of

ImageInputs = dict[str, Tensor]  # as a processor gives them, for one prompt

_SMALL_IMAGE = 8  # tokens, so that it fits a narrow graph


def image_prompts(model: Any, text: list[int], longest: int) -> list[ImageInputs]:
    """Those of at most `longest` tokens. `text` has the tokens to put around the images."""
    internals = internals_of(model)
    image_format = internals.blueprint.image_format
    if image_format is None:
        return []
    sizes = [graph.width // image_format.merge**2 for graph in internals.graphs if isinstance(graph, VisionGraph)]
    widths = [graph.width for graph in internals.graphs if isinstance(graph, ImagePrefillGraph)]
    small = sizes[0] if image_format.tile else min(sizes[0], _SMALL_IMAGE)
    # A prompt's last chunk is narrow if it has few tokens more than whole chunks hold.
    past_image = -(-(small + 3) // widths[-1]) * widths[-1]
    wanted = [(small, min(width, longest) if width > small + 3 else past_image + width) for width in widths]
    if not image_format.tile:
        most = longest - 4  # a bucket that is as large as a slot never holds an image of its own size
        fitting = (min(size, most) for smaller, size in itertools.pairwise([0, *sizes]) if smaller < most)
        wanted += [(size, size + 4) for size in fitting]
    return [_prompt(model, size, length, text) for size, length in wanted if size + 4 <= length <= longest]


def _prompt(model: Any, size: int, length: int, text: list[int]) -> ImageInputs:
    """An image of up to `size` tokens, as near the end as it can be."""
    blueprint = internals_of(model).blueprint
    assert blueprint.vision is not None and blueprint.image_format is not None
    config = blueprint.vision.config
    image_format = blueprint.image_format
    generator = torch.Generator().manual_seed(length)
    if image_format.tile:
        side = config.vision_config.image_size
        pixels = torch.rand(1, CHANNELS, side, side, generator=generator)
        inputs = {"pixel_values": pixels[None] if config.model_type in IDEFICS else pixels}
    else:
        rows = max(int((size / 2) ** 0.5), 1)  # not square, so that rows cannot pass for columns
        size -= size % rows
        grid = [1, rows * image_format.merge, size // rows * image_format.merge]
        pixels = torch.rand(grid[1] * grid[2], image_format.patch_values, generator=generator)
        inputs = {"pixel_values": pixels, "image_grid_thw": torch.tensor([grid])}

    words = [token for token in text if token != image_format.token]
    *before, opening, after = (words[index % len(words)] for index in range(length - size))
    opening = getattr(config, "vision_start_token_id", opening)
    before = [token for token in before if token != opening] if "image_grid_thw" in inputs else before
    return inputs | {"input_ids": torch.tensor([[*before, opening, *[image_format.token] * size, after]])}


@torch.no_grad()
def next_logits(reference: PreTrainedModel, inputs: ImageInputs) -> Tensor:
    """transformers' logits (vocabulary,) after the prompt."""
    is_image = (inputs["input_ids"] == reference.config.image_token_id).long()
    accepted = inspect.signature(reference.forward).parameters
    marks = {name: is_image for name in ("token_type_ids", "mm_token_type_ids") if name in accepted}
    pixels = inputs["pixel_values"].to(reference.dtype)
    logits = reference(**inputs | marks | {"pixel_values": pixels}, use_cache=False, logits_to_keep=1).logits
    reference.model.rope_deltas = None  # Qwen would go on using this prompt's
    return logits[0, -1].float()
