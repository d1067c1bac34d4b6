"""Gives a chunk of a prompt the features of its images."""

from collections.abc import Callable, Sequence

import numpy as np

from ..graphs.images import ImageInputs
from ..modeling.vision import spans
from ..modeling.vision.images import Image

Encode = Callable[[Image], np.ndarray]  # runs the tower, and gives the features (tokens, ...)


class ImageFeatures:
    """It keeps the features of an image that a chunk has cut, until the slot's next chunk has taken the rest."""

    def __init__(self) -> None:
        self._cut: dict[int, tuple[Image, np.ndarray]] = {}  # by slot

    def fill(self, inputs: ImageInputs, slot: int, images: Sequence[Image], chunk: range, encode: Encode) -> None:
        inputs.marks[0, : len(chunk)] = spans.marks(images, chunk.start, chunk.stop)
        cut, kept = self._cut.pop(slot, (None, None))
        for image in spans.within(images, chunk.start, chunk.stop):
            features = kept if kept is not None and image is cut else encode(image)
            start = max(image.start, chunk.start)
            stop = min(image.stop, chunk.stop)
            own = inputs.features[0, start - chunk.start : stop - chunk.start]
            own[:] = features[start - image.start : stop - image.start].reshape(own.shape)
            if stop < image.stop:
                self._cut[slot] = image, features
