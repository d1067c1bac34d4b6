"""Which tower a checkpoint has, and which settings it cannot run with."""

from transformers import PretrainedConfig

from ...config import NxDNeuronConfig
from .configs import IDEFICS, QWEN
from .images import ImageFormat
from .qwen import QwenTower
from .siglip import GemmaTower, IdeficsTower
from .tower import Tower

DEFAULT_MAX_IMAGES = 16
DEFAULT_MAX_PATCHES = 4096  # about a million pixels


def tower_type(config: PretrainedConfig) -> type[Tower]:
    if config.model_type in QWEN:
        return QwenTower
    return IdeficsTower if config.model_type in IDEFICS else GemmaTower


def max_patches(image_format: ImageFormat, shapes: NxDNeuronConfig) -> int:
    """The most that one call of the tower reads."""
    if image_format.tile:
        return image_format.tile_patches
    return max(shapes.vision_buckets or [min(DEFAULT_MAX_PATCHES, shapes.sequence_length * image_format.merge**2)])


def check_tower(config: PretrainedConfig | None, shapes: NxDNeuronConfig) -> None:
    """`config` is the whole model's, or None if no tower is compiled."""
    if config is None:
        for name in filter(lambda name: getattr(shapes, name), ("max_num_images", "vision_buckets")):
            raise ValueError(
                f"`{name}` needs a vision tower, and this model is compiled without one. Leave it out, or load a "
                "checkpoint that takes images with NeuronModelForImageTextToText."
            )
        return
    image_format = ImageFormat.of(config)
    if image_format.tile and shapes.vision_buckets:
        raise ValueError(f"`vision_buckets` does not apply to `{config.model_type}`, whose tiles all have one size.")
    per_token = image_format.merge**2
    if any(size % per_token for size in shapes.vision_buckets or ()):
        raise ValueError(f"Each of `vision_buckets` must be a multiple of {per_token}, the patches in a token.")
