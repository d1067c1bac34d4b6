"""The graphs for images: the tower over one image, and a prefill in which some tokens are an image's."""

from typing import NamedTuple

import numpy as np

from ..modeling.vision.splice import MARKS_WIDTH, Marks
from ..modeling.vision.tower import Patches
from .base import Graph, SampledOutputs
from .blueprint import Blueprint
from .buckets import Buckets
from .inputs import Array, SamplingInputs, Spans, TokenInputs
from .model import StaticModel
from .prefill import PrefillGraph


class VisionInputs(NamedTuple):
    """See Patches."""

    values: Array  # (1, width, values) float32
    places: Array  # (1, width, 2) int32
    grid: Array  # (1, 2) int32


class VisionOutputs(NamedTuple):
    features: Array  # (1, tokens, features a token * hidden size) float32


class ImageInputs(NamedTuple):
    features: Array  # (1, width, features a token, hidden size) float32, and 0 for text
    marks: Array  # (1, width, MARKS_WIDTH) int32; see Marks
    tokens: Array
    spans: Array
    sampling: SamplingInputs | None
    adapters: Array | None


class VisionGraph(Graph):
    """Turns one image or tile into its tokens' features. Its width is in patches, and it touches no slot."""

    kind = "vision"
    output_type = VisionOutputs
    is_prefill = True

    @classmethod
    def plan(cls, blueprint: Blueprint, buckets: Buckets) -> list[Graph]:
        return [cls(1, width, width) for width in buckets.vision_widths]

    def num_scored(self, batch_size: int) -> int:
        return 0

    def idle_inputs(self, blueprint: Blueprint) -> VisionInputs:
        assert blueprint.image_format is not None
        return VisionInputs(
            values=np.zeros((1, self.width, blueprint.image_format.patch_values), np.float32),
            places=np.zeros((1, self.width, 2), np.int32),
            grid=np.ones((1, 2), np.int32),
        )

    def forward(self, model: StaticModel, inputs: VisionInputs) -> VisionOutputs:
        return VisionOutputs(model.vision(Patches(inputs.values, inputs.places.long(), inputs.grid.long())).float())


class ImagePrefillGraph(PrefillGraph):
    """Caches a chunk, with those features in the places of its image tokens."""

    kind = "image_prefill"

    @classmethod
    def plan(cls, blueprint: Blueprint, buckets: Buckets) -> list[Graph]:
        if blueprint.image_format is None:
            return []
        widest = max(buckets.widths[-1], min(blueprint.image_format.unbroken_tokens, buckets.contexts[-1]))
        return [cls(1, width, buckets.contexts[-1]) for width in (*buckets.widths[:-1], widest)]

    def idle_inputs(self, blueprint: Blueprint) -> ImageInputs:
        assert blueprint.image_format is not None
        shape = (1, self.width, blueprint.image_format.num_features, blueprint.checkpoint.config.hidden_size)
        marks = np.zeros((1, self.width, MARKS_WIDTH), np.int32)
        return ImageInputs(np.zeros(shape, np.float32), marks, **super().idle_inputs(blueprint)._asdict())

    def forward(self, model: StaticModel, inputs: ImageInputs) -> SampledOutputs:  # type: ignore[override]
        marks = Marks.unpack(inputs.marks)
        embeds = model.splice.embed(inputs.tokens.long(), inputs.features, marks)
        at = model.splice.place(self._place_chunk(model, Spans.unpack(inputs.spans)), marks)
        with model.splice.showing(inputs.features, marks):
            return self._prefill(model, TokenInputs(inputs.tokens, inputs.spans, inputs.sampling), embeds, at)
