"""Checks the options for pictures, as far as that needs no model."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..messages import check_choice, check_integer, suggest
from .limits import MAX_PIXELS

NAME = "mm_processor_kwargs"

_SWITCHES = ("do_image_splitting", "do_pan_and_scan")
_COUNTS = ("min_pixels", "max_pixels")
_EDGES = ("shortest_edge", "longest_edge")
_KEYS = (*_SWITCHES, *_COUNTS, "size")
_HOST = re.compile(r"[\w.-]+|[\da-f]*:[\da-f]*:[\da-f:.]*", re.ASCII)  # the second is an IPv6 address


def read_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The others that a processor takes would change its tiles, for which the graphs are compiled."""
    settings = {key: value for key, value in given.items() if value is not None}
    for key, value in settings.items():
        if key in _SWITCHES:
            check_choice(f"{NAME}.{key}", value, (True, False))
            settings[key] = bool(value)
        elif key in _COUNTS:
            check_integer(f"{NAME}.{key}", value, 1, MAX_PIXELS)
        elif key == "size":
            _check_size(value)
        else:
            raise ValueError(f"`{NAME}` may have {', '.join(_KEYS)}; got `{key:.80}`.{suggest(key[:80], _KEYS)}")
    return settings


def _check_size(size: Any) -> None:
    if not isinstance(size, Mapping) or not size or size.keys() - _EDGES:
        raise ValueError(f'`{NAME}.size` must be an object such as {{"longest_edge": 1024}}.')
    for edge, value in size.items():
        check_integer(f"{NAME}.size.{edge}", value, 1, MAX_PIXELS)


def read_hosts(names: Iterable[str]) -> tuple[str, ...]:
    """As `urlsplit` spells a URL's host."""
    hosts = tuple(name.lower().strip("[]") for name in names)
    for host in hosts:
        if not _HOST.fullmatch(host):
            raise ValueError(
                "`allowed_media_domains` takes whole names of hosts, such as images.example.com, with no scheme, port "
                f"or wildcard; got {host!r:.80}."
            )
    return hosts
