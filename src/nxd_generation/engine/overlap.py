"""Launches the next decode step before reading the last one, so that the device does not wait for the host.

The next step takes its tokens from the device. It is wasted on a row that turns out to have ended, or whose token the
host has to choose; what it wrote there lies past the end of what the slot holds.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..runners.base import Outcome, Reader, Row, Runner
from ..stats import Stats
from .request import Request


class _Call(NamedTuple):
    rows: dict[Request, Row]
    read: Reader


class Overlap:
    def __init__(self, runner: Runner, stats: Stats) -> None:
        self.runner, self.stats = runner, stats
        self._launched: _Call | None = None

    def decode(
        self, ready: Sequence[Request], make_row: Callable[[Request], Row], may_run_ahead: bool
    ) -> tuple[list[Request], list[Row], list[Outcome]]:
        """One step's results. A request that was not ready when the step was launched joins the next."""
        call, self._launched = self._launched, None
        if call is None or not any(request in call.rows for request in ready):
            if call:
                call.read([])
            call = self._launch({request: make_row(request) for request in ready})

        following = {}
        for request in ready if may_run_ahead else ():
            if request not in call.rows:
                following[request] = make_row(request)
            elif len(request.tokens) + 1 < request.max_length:
                following[request] = Row(
                    request.slot, request.tokens, len(request.tokens), request.params, is_ahead=True
                )
        launched = self._launch(following) if following else None

        requests = [request for request in ready if request in call.rows]
        rows = [call.rows[request] for request in requests]
        outcomes = call.read(rows)
        for request, outcome in zip(requests, outcomes, strict=True):
            if not outcome.tokens:
                following.pop(request, None)
        self._launched = launched
        return requests, rows, outcomes

    def _launch(self, rows: dict[Request, Row]) -> _Call:
        return _Call(rows, self.runner.launch(list(rows.values()), self.stats))
