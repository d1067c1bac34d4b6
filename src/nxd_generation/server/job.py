"""One HTTP request's sequences, as the engine's thread and the event loop share them."""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple

from ..engine.request import Request
from .errors import ApiError


class Progress(NamedTuple):
    num_generated: int
    finish_reason: str | None


class Job:
    """The engine only overwrites `progress`, so nothing piles up behind a slow reader."""

    def __init__(self, requests: Sequence[Request], streams: bool, arrived: float) -> None:
        self.requests, self.streams = requests, streams
        self.progress: dict[Request, Progress] = {}
        self.last_token_at = dict.fromkeys(requests, arrived)
        self.error: ApiError | None = None
        self.changed, self._loop = asyncio.Event(), asyncio.get_running_loop()

    @property
    def unfinished(self) -> int:
        return len(self.requests) - sum(bool(each.finish_reason) for each in list(self.progress.values()))

    def publish(self, request: Request) -> tuple[int, int, float]:
        """Gives how many tokens the request had before, how many it gained, and the seconds since its last."""
        before, now = self.progress.get(request, Progress(0, None)).num_generated, time.perf_counter()
        self.progress[request] = Progress(request.num_generated, request.finish_reason)
        seconds, self.last_token_at[request] = now - self.last_token_at[request], now
        if self.streams or request.finish_reason:
            self._wake()
        return before, request.num_generated - before, seconds

    def fail(self, error: ApiError) -> None:
        self.error = error
        self._wake()

    def _wake(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self.changed.set)
