"""What a prompt's images mean for its positions: where a chunk may end, what can be reused, and each token's marks."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from .images import Image
from .splice import MARKS_WIDTH


def within(images: Sequence[Image], start: int, stop: int) -> list[Image]:
    """Those with a token in the positions [start, stop)."""
    return [image for image in images if image.start < stop and image.stop > start]


def chunk_end(images: Sequence[Image], start: int, stop: int) -> int:
    """Where a chunk from `start` ends that would end at `stop`. It cuts no image whose tokens see each other."""
    for image in images:
        if image.format.is_bidirectional and image.start < stop < image.stop:
            return image.start if image.start > start else image.stop
    return stop


def shared_length(held: Sequence[tuple], wanted: Sequence[Image], length: int) -> int:
    """How many of `length` equal tokens have the same images too. `held` has the identities of a slot's images."""
    for identity, image in zip_longest(held, wanted):
        if image is None:
            return min(length, identity[0])
        if identity != image.identity:
            return min(length, image.start, identity[0] if identity else length)
        if length < image.stop:
            return min(length, image.start)
    return length


def marks(images: Sequence[Image], start: int, stop: int) -> np.ndarray:
    """The Marks (stop - start, MARKS_WIDTH) of those positions."""
    positions = np.arange(start, stop)
    table = np.zeros((len(positions), MARKS_WIDTH), np.int32)
    is_image, last_seen, shifts, axes = table[:, 0], table[:, 1], table[:, 2], table[:, 3:]
    last_seen[:] = positions
    axes[:] = positions[:, None]
    shift_so_far = 0
    for image in within(images, 0, stop):
        own = (positions >= image.start) & (positions < image.stop)
        is_image[own] = 1
        last_seen[own] = image.stop - 1
        axes[own] = image.start + shift_so_far
        axes[own, 1:] += image.token_places()[positions[own] - image.start].astype(np.int32)
        shift = max(image.rows, image.columns) // image.format.merge - image.num_tokens
        shifts[positions == image.stop - 1] = shift
        axes[positions >= image.stop] += shift
        shift_so_far += shift
    return table
