"""The pictures of one prompt, whose headers are all checked before any of them is decoded."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ..text.chat.content import PicturePart
from .fetching import Fetcher
from .files import decode, fitted, open_picture
from .limits import LOW_DETAIL_SIDE, MAX_PROMPT_PIXELS, PictureError, TooManyPictures
from .sources import read_source

_LONGEST_PATH = 255  # a longer text is more likely a picture's data


class Album:
    """`hosts` are those that a picture may be fetched from."""

    def __init__(self, parts: Sequence[PicturePart], hosts: Collection[str] = ()) -> None:
        self._parts = parts
        self._opened = []
        fetcher = Fetcher(hosts)
        for part in parts:
            with _naming(part):
                self._opened.append(open_picture(read_source(part["source"], fetcher, part["is_local"])))
            if sum(picture.width * picture.height for picture in self._opened) > MAX_PROMPT_PIXELS:
                raise TooManyPictures(
                    f"`messages` have pictures of more than {MAX_PROMPT_PIXELS:,} pixels in all. Scale them down."
                )

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """As they will be decoded, though perhaps on their side."""
        pairs = zip(self._parts, self._opened, strict=True)
        return [fitted(picture.size, _longest_side(part)) for part, picture in pairs]

    def decode(self) -> list[Any]:
        """PIL images. It empties the album, so that no picture is in memory twice."""
        decoded = []
        for part in self._parts:
            with _naming(part):
                decoded.append(decode(self._opened.pop(0), _longest_side(part)))
        return decoded


def _longest_side(part: PicturePart) -> int | None:
    return LOW_DETAIL_SIDE if part["is_low_detail"] else None


@contextlib.contextmanager
def _naming(part: PicturePart) -> Iterator[None]:
    try:
        yield
    except PictureError as error:
        source = part["source"]
        name = os.fspath(source) if part["is_local"] and isinstance(source, str | os.PathLike) else ""
        is_path = 0 < len(name) <= _LONGEST_PATH and not name.lower().startswith(("data:", "http:", "https:"))
        raise ValueError(f"`{part['field']}`{f' ({name})' if is_path else ''} {error}") from None
