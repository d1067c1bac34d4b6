"""A model has one cache, so calls from several threads take turns."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class _Turn:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_taken = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets a lock of its own."""
        return _Turn, ()


@contextmanager
def exclusive(*models: Any) -> Iterator[None]:
    # Subclasses of the mixin need not call its __init__, so the lock is made on first use.
    turns = {vars(model).setdefault("_turn", _Turn()) for model in models}
    with ExitStack() as stack:
        for turn in sorted(turns, key=id):
            stack.enter_context(turn.lock)
            if turn.is_taken:
                raise RuntimeError(
                    "The model was called from inside its own generate(), which would overwrite its cache."
                )
            stack.callback(setattr, turn, "is_taken", False)
            turn.is_taken = True
        yield
