"""What the engine asks of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ..runners.base import Row
from ..stats import Stats


class Drafter(ABC):
    capacity: int  # the most tokens of a row that it can see
    has_logits = False  # fuzzy acceptance and the confidence threshold need them

    @abstractmethod
    def forget(self, slot: int) -> None:
        """A new request has this slot."""

    def catch_up(self, rows: Sequence[Row], stats: Stats) -> None:  # noqa: B027
        """Work that is done once for a row, and so is not counted against drafting."""

    @abstractmethod
    def propose(self, rows: Sequence[Row], stats: Stats) -> None:
        """Give each row a `draft` of up to `max_drafts` tokens."""

    def observe(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """Called after verifying, before the rows gain their tokens."""
