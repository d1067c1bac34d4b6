"""Reads a vision model's processor, which turns pictures and text into its inputs."""

import importlib.util
import inspect
import re
from pathlib import Path
from typing import Any

import transformers

from ..config import read_json

# Its chat template is not among them: the tokenizer takes that over, and saves it.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

# For pictures the two do the same, and SmolVLM's own needs torchvision and num2words for videos.
_STAND_INS = {"SmolVLMProcessor": "Idefics3Processor"}


class _WithoutVideos:
    """Comes before a processor's class, to leave the video processor out of its parts."""

    attributes = ("image_processor", "tokenizer")
    video_processor = None

    @classmethod
    def get_attributes(cls) -> list[str]:
        return list(cls.attributes)

    def check_argument_for_proper_class(self, name: str, part: Any) -> None:
        """Any class of tokenizer will do."""


def read_processor(folder: Path, tokenizer: Any) -> Any:
    """transformers' processor around this tokenizer. It takes no videos, so it does without torchvision."""
    if importlib.util.find_spec("PIL") is None:
        raise ImportError("Pictures need Pillow. Install it with `pip install 'nxd-generation[images]'`.")
    settings: dict[str, Any] = {}
    for path in filter(Path.is_file, map(folder.joinpath, PROCESSOR_FILES)):
        settings |= read_json(path)
    name = _class_name(settings)
    if tokenizer is None or not name:
        raise ValueError(
            "Pictures need the model's processor and tokenizer, and it lacks one. Set `model.processor`, or save both "
            "in the model's folder with `processor.save_pretrained`."
        )
    try:
        return _assemble(getattr(transformers, _STAND_INS.get(name, name)), folder, tokenizer, settings)
    except ImportError as error:
        reason = " ".join(str(error).split())
        raise ImportError(f"`{name}` needs another package, most likely torchvision: {reason:.300}") from error
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise ValueError(f"The model's processor cannot be read: {error!s:.300}") from error


def _class_name(settings: dict[str, Any]) -> str:
    """An image processor that was saved alone names only itself."""
    own = str(settings.get("image_processor_type", ""))
    return str(settings.get("processor_class") or re.sub("ImageProcessor.*", "Processor", own))


def _assemble(kind: Any, folder: Path, tokenizer: Any, settings: dict[str, Any]) -> Any:
    parts = {
        "image_processor": _read_image_processor(folder, settings.get("image_processor") or settings),
        "tokenizer": tokenizer,
        "video_processor": None,
        "chat_template": tokenizer.chat_template,
    }
    accepted = inspect.signature(kind).parameters
    for_pictures = type(kind.__name__, (_WithoutVideos, kind), {})
    return for_pictures(**{name: value for name, value in (settings | parts).items() if name in accepted})


def _read_image_processor(folder: Path, settings: dict[str, Any]) -> Any:
    images = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    # Where Qwen's still keeps `max_pixels`, it puts its own defaults in place of a checkpoint's `size`.
    size = settings.get("size") or {}
    if getattr(images, "max_pixels", None) and not settings.get("max_pixels") and "longest_edge" in size:
        images.size = size
        images.min_pixels, images.max_pixels = size["shortest_edge"], size["longest_edge"]
    return images
