"""Fetches pictures over HTTP, from the hosts that the user has listed and from no others."""

import contextlib
import http.client
import socket
import threading
import time
from collections.abc import Collection
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from .limits import MAX_BYTES, PictureError, check_bytes

FETCH_SECONDS = 15  # for all pictures of a prompt
MAX_REDIRECTS = 3

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "nxd-generation", "Accept": "image/jpeg, image/png, image/webp, image/gif, image/bmp"}
_LEFT_AS_THEY_ARE = "%/?:@!$&'()*+,;=[]"


class Fetcher:
    """For one prompt. Its errors name a host at most, since the rest of a URL may be a secret."""

    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts = hosts
        self._deadline = time.monotonic() + FETCH_SECONDS

    def fetch(self, url: str) -> bytes:
        for hop in range(MAX_REDIRECTS + 1):
            parts = self._checked(url, "redirects to" if hop else "is at")
            try:
                location, data = self._get(parts)
                if location is None:
                    return data
                url = urljoin(url, location)
            except PictureError:
                raise
            except (OSError, ValueError, http.client.HTTPException) as error:
                self._seconds_left()
                reason = getattr(error, "strerror", None) or type(error).__name__
                raise PictureError(f"could not be fetched from {parts.hostname} ({reason}).") from None
        raise PictureError(f"is redirected more than {MAX_REDIRECTS} times. Give its final URL.")

    def _checked(self, url: str, verb: str) -> SplitResult:
        try:
            parts = urlsplit(url)
        except ValueError:
            raise PictureError(f"{verb} a URL that is not valid.") from None
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise PictureError(f"{verb} a URL that is not fetched: it must be http or https, with a host and no user.")
        if parts.hostname not in self._hosts:
            raise PictureError(
                f"{verb} the host {parts.hostname!r:.80}, and nothing is fetched from a host that "
                "`allowed_media_domains` does not list. Send the picture itself, as a `data:` URL."
            )
        return parts

    def _get(self, parts: SplitResult) -> tuple[str | None, bytes]:
        """Where a redirect leads, or else the body. It connects to the very name that was checked, with no proxy."""
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(parts.hostname or "", parts.port or kind.default_port, timeout=self._seconds_left())
        target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), _LEFT_AS_THEY_ARE)
        with contextlib.ExitStack() as stack:
            stack.callback(connection.close)
            connection.connect()
            # A socket's own timeout starts again with each byte that a slow host sends.
            watchdog = threading.Timer(self._seconds_left(), _hang_up, [connection.sock])
            stack.callback(watchdog.cancel)
            watchdog.start()
            connection.request("GET", target, headers=_HEADERS)
            response = stack.enter_context(connection.getresponse())
            if response.status in _REDIRECTS and (location := response.getheader("Location")):
                return location, b""
            if response.status != 200:
                raise PictureError(f"could not be fetched: {parts.hostname} answered {response.status}.")
            check_bytes(response.length or 0)
            data = response.read(MAX_BYTES + 1)
        self._seconds_left()  # hanging up looks like the end of a body
        check_bytes(len(data))
        return None, data

    def _seconds_left(self) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise PictureError(f"did not arrive within {FETCH_SECONDS} seconds. Send it as a `data:` URL.")
        return left


def _hang_up(connected: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)
