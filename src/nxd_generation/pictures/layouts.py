"""How each kind of processor lays a picture out as tokens, so that their number is known before the work."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..messages import check_integer
from .settings import NAME

MAX_TILED_SIDE = 4096  # Idefics 3's processor scales any larger one down again

Size = tuple[int, int]  # width and height


class Plan(NamedTuple):
    keywords: dict[str, Any]  # for the image processor
    num_tokens: int  # that the pictures take, at the least


class Layout:
    """Gemma 3's: each picture is one tile, unless it is also cut into crops."""

    setting_names: tuple[str, ...] = ("do_pan_and_scan",)

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._images = processor.image_processor
        # What the processor replaces with a picture's tokens, and how a chat template writes that.
        self.placeholder = str(getattr(processor, "boi_token", processor.image_token))
        self.written = self.placeholder

    @property
    def reserved(self) -> set[str]:
        """What the processor would take for a picture or a video, wherever it stood in a text."""
        owners = (self._processor, self._processor.tokenizer)
        tokens = (getattr(owner, name, None) for owner in owners for name in ("image_token", "video_token"))
        return {self.placeholder, *map(str, filter(None, tokens))}

    def plan(self, sizes: Sequence[Size], settings: Mapping[str, Any], max_patches: int) -> Plan:
        for key in settings.keys() - self.setting_names:
            raise ValueError(f"`{NAME}` has `{key}`, and this model takes only {', '.join(self.setting_names)}.")
        return self._plan(sizes, settings, max_patches)

    def _plan(self, sizes: Sequence[Size], settings: Mapping[str, Any], max_patches: int) -> Plan:
        return Plan(dict(settings), len(sizes) * getattr(self._processor, "image_seq_length", 1))

    def cheaper(self, room: int) -> dict[str, Any]:
        """Settings with which a picture takes at most `room` tokens. Empty if there are none."""
        return {}


class Tiles(Layout):
    """Idefics 3's and SmolVLM's: a grid of tiles, and one more for the whole picture."""

    setting_names = ("do_image_splitting", "size")

    def _plan(self, sizes: Sequence[Size], settings: Mapping[str, Any], max_patches: int) -> Plan:
        keywords = dict(settings)
        if "size" in settings:
            if "shortest_edge" in settings["size"]:
                raise ValueError(f"`{NAME}.size` takes only `longest_edge` for this model.")
            check_integer(f"{NAME}.size.longest_edge", settings["size"]["longest_edge"], 2, MAX_TILED_SIDE)
        grids = (self._images.get_number_of_image_patches(height, width, dict(keywords)) for width, height in sizes)
        return Plan(keywords, self._processor.image_seq_len * sum(max(tiles, 1) for tiles, _, _ in grids))

    def cheaper(self, room: int) -> dict[str, Any]:
        return {"do_image_splitting": False} if self._processor.image_seq_len <= room else {}


class Patches(Layout):
    """Qwen's: a picture keeps its shape, and its area decides the number of patches."""

    setting_names = ("min_pixels", "max_pixels", "size")

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self.written = f"<|vision_start|>{self.placeholder}<|vision_end|>"

    @property
    def reserved(self) -> set[str]:
        return super().reserved | {"<|placeholder|>"}  # some releases of the processor use it on their way

    def _plan(self, sizes: Sequence[Size], settings: Mapping[str, Any], max_patches: int) -> Plan:
        # These "edges" are areas.
        own, given = self._images.size, settings.get("size", {})
        least = settings.get("min_pixels") or given.get("shortest_edge") or own["shortest_edge"]
        most = settings.get("max_pixels") or given.get("longest_edge") or own["longest_edge"]
        patch_area = self._images.patch_size**2
        if max_patches:
            most = min(most, max_patches * patch_area)
        while True:
            least = min(least, most)
            patches = [self._scaled_area(size, least, most) // patch_area for size in sizes]
            # Rounding a side up to whole patches can take a thin or a small picture past the area.
            if not max_patches or max(patches, default=0) <= max_patches or most <= patch_area:
                keywords: dict[str, Any] = {"size": {"shortest_edge": least, "longest_edge": most}}
                if getattr(self._images, "max_pixels", None):  # a processor that keeps these prefers them to `size`
                    keywords |= {"min_pixels": least, "max_pixels": most}
                return Plan(keywords, sum(patches) // self._images.merge_size**2)
            most = most * 9 // 10

    def cheaper(self, room: int) -> dict[str, Any]:
        """Half of the room stays for the answer."""
        token_area = (self._images.patch_size * self._images.merge_size) ** 2
        return {"max_pixels": room // 2 * token_area} if room > 1 else {}

    def _scaled_area(self, size: Size, least: int, most: int) -> int:
        resize = sys.modules[type(self._images).__module__].smart_resize
        height, width = resize(size[1], size[0], self._images.patch_size * self._images.merge_size, least, most)
        return int(height * width)


def layout_of(processor: Any) -> Layout:
    if hasattr(processor.image_processor, "max_image_size"):
        return Tiles(processor)
    return Patches(processor) if hasattr(processor.image_processor, "merge_size") else Layout(processor)
