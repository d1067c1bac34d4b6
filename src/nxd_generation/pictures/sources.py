"""From where a message says that a picture is, to its bytes."""

import base64
import errno
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from .fetching import Fetcher
from .limits import MAX_BYTES, PictureError, check_bytes

_DATA_HEADER = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_DATA_FORM = "`data:image/jpeg;base64,...`"
_SCHEME = re.compile(r"(data|https?|file):", re.IGNORECASE)


def read_source(source: Any, fetcher: Fetcher, is_local: bool) -> Any:
    """The file's bytes, or `source` itself if it names no file. Only one that `is_local` may be a path."""
    match = _SCHEME.match(source) if isinstance(source, str) else None
    scheme = match and match[1].lower()
    if scheme == "data":
        return _read_data_url(source)
    if scheme in ("http", "https"):
        return fetcher.fetch(source)
    if not is_local:
        raise PictureError(f"must be a URL of the form {_DATA_FORM}. Local files are never read for a request.")
    if scheme == "file":
        return read_file(url2pathname(urlsplit(source).path))
    return read_file(source) if isinstance(source, str | os.PathLike) else source


def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, RuntimeError, ValueError) as error:
        if getattr(error, "errno", None) == errno.ENAMETOOLONG:
            raise PictureError(f"is too long for a path. If it is base64, write it as {_DATA_FORM}.") from None
        raise PictureError(f"cannot be read ({getattr(error, 'strerror', None) or 'it is no valid path'}).") from None
    check_bytes(len(data))
    return data


def _read_data_url(url: str) -> bytes:
    """Its media type is not looked at: clients call every picture a JPEG."""
    header = _DATA_HEADER.match(url)
    if header is None:
        raise PictureError(f"is a data URL that is not in base64. Write it as {_DATA_FORM}.")
    check_bytes((len(url) - header.end()) // 2)  # at least this many, even with line breaks
    try:
        # Tools wrap base64 in lines, use its other alphabet, or leave out its padding.
        digits = url[header.end() :].encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise PictureError(f"is a data URL whose base64 is not valid. Write it as {_DATA_FORM}.") from None
