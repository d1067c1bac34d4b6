"""Reads a picture as a viewer would show it: upright, in RGB, and over white."""

import contextlib
import io
import re
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from .limits import MAX_PIXELS, PictureError, check_bytes, check_size

# Pillow knows dozens more, some of them through other programs. A phone's MPO opens as a JPEG.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_JPEG_SCANS = 500  # each takes a few bytes, and a pass over all pixels. Encoders write about ten.

_CONVERT = "Save it as JPEG, PNG, WebP, GIF or BMP."
_DAMAGED = "is cut short or damaged. Save it again."
_CLOSED = "is a PIL image whose file was closed before it was read. Call its `load()` while the file is open."
# How other files start, and what to say of them.
_OTHER_FILES = {
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP": _DAMAGED,
    rb"....ftypavi[fs]": f"is an AVIF, which is not read. {_CONVERT}",
    rb"....ftyp(hei|hev|mif1|msf1)": f"is a HEIC, as iPhones save photos, which is not read. {_CONVERT}",
    rb"....ftyp|\x1aE\xdf\xa3": "is a video, which is not read. Save a frame of it as a JPEG.",
    rb"II[*+]\0|MM\0[*+]": f"is a TIFF or a camera's raw file, which is not read. {_CONVERT}",
    rb"%PDF": "is a PDF, which is not read. Save each page as a PNG.",
    rb"(?i).{0,1000}<(!doctype html|html)": "is a web page. Give the picture itself.",
    rb".{0,1000}<svg": "is an SVG, which has no pixels. Export it as a PNG.",
    rb"\Z": "is empty.",
}
# By EXIF's orientation, what makes the picture upright.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_picture(given: Any) -> Image.Image:
    """A file's bytes or a PIL image, within the limits. Only the header is read."""
    picture = _open(given) if isinstance(given, bytes) else given
    if not isinstance(picture, Image.Image):
        raise PictureError(f"must be a PIL image, a path, a file's bytes or a URL; got {type(given).__name__}.")
    check_size(*picture.size)
    return picture


def _open(data: bytes) -> Image.Image:
    check_bytes(len(data))
    if data.startswith(b"\xff\xd8") and data.count(b"\xff\xda") > MAX_JPEG_SCANS:
        raise PictureError(f"is a JPEG with more than {MAX_JPEG_SCANS} scans. Save it again.")
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PictureError(f"has more pixels than the limit of {MAX_PIXELS:,}. Scale it down.") from None
    except Exception:  # Pillow's parsers raise many kinds, and their messages may quote the file
        known = (said for start, said in _OTHER_FILES.items() if re.match(start, data, re.DOTALL))
        raise PictureError(next(known, f"is not a picture in a known format. {_CONVERT}")) from None


def decode(picture: Image.Image, longest_side: int | None = None) -> Image.Image:
    """A new image with no metadata. An animation gives its first frame."""
    was_closed = getattr(picture, "fp", True) is None and bool(getattr(picture, "tile", None))
    try:
        picture.load()
        shown = _over_white(_in_8_bits(picture))
    except Exception:
        raise PictureError(_CLOSED if was_closed else _DAMAGED) from None
    shown.info = {}
    with contextlib.suppress(Exception):  # viewers show a picture with broken tags as it is
        if (turn := _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            shown = shown.transpose(turn)
    size = fitted(shown.size, longest_side)
    return shown if size == shown.size else shown.resize(size, reducing_gap=2)


def fitted(size: tuple[int, int], longest_side: int | None) -> tuple[int, int]:
    scale = min(longest_side / max(size), 1) if longest_side else 1
    return round(size[0] * scale), round(size[1] * scale)


def _in_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey, which leaves it nearly all white."""
    if not picture.mode.startswith("I"):
        return picture
    levels = np.asarray(picture)
    if picture.mode == "I" and levels.max() < 256:  # that mode does not say how many of its bits count
        return picture
    return Image.fromarray((levels.clip(0, 2**16 - 1) >> 8).astype(np.uint8))


def _over_white(picture: Image.Image) -> Image.Image:
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
