"""What the engine asks of a drafter."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ..runners.base import Draft, Outcome, Row


class Drafter(ABC):
    """Guesses the next tokens of several rows. The target verifies them, so no guess can change the output.

    A row has a `slot`, its `tokens` so far (the prompt without padding, then the output) and `max_drafts`.
    """

    capacity = sys.maxsize  # the most tokens of a row that it can see
    has_logits = False  # its drafts come with `logits`, which fuzzy acceptance needs
    _has_confidence = False  # it ends a draft below a row's `min_confidence`

    def forget(self, slot: int) -> None:  # noqa: B027
        """A new sequence has this slot."""

    def _restart(self, slot: int, tokens: list[int]) -> None:
        """As `forget`, but what it holds of the slot's last sequence may serve the new one, `tokens`."""
        self.forget(slot)

    def _catch_up(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """Work that is done once for a row, and so is not counted against drafting."""

    @abstractmethod
    def propose(self, rows: Sequence[Row]) -> Sequence[Draft]:
        """For each row, a draft of up to `max_drafts` tokens. It may be empty."""

    def observe(self, rows: Sequence[Row], outcomes: Sequence[Outcome]) -> None:  # noqa: B027
        """Called after verifying. Each row is about to gain its outcome's `tokens`: the accepted drafts, and one."""
