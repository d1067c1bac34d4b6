"""From tokens to text that is safe to stream: whole characters, and no part of a stop string."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any

from ..spelling import spelling_of


class Detokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._pieces = spelling_of(tokenizer).pieces
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = added | set(tokenizer.all_special_ids)
        spaced = next((i for i, piece in enumerate(self._pieces) if piece[:1] == b" " and piece[1:].isalpha()), None)
        # SentencePiece starts a text with a space, which decoding takes off again.
        self.strips_space = spaced is not None and not tokenizer.decode([spaced]).startswith(" ")

    def piece(self, token: int) -> bytes:
        return self._pieces[token] if token < len(self._pieces) else b""

    def visible(self, token: int) -> bytes:
        return b"" if token in self._special else self.piece(token)

    def stop_rule(self, stops: Sequence[str], prompt_length: int) -> Callable[[list[int]], bool] | None:
        """Whether a row's last token completes a stop string. The prompt takes no part in a match."""
        patterns = [stop.encode() for stop in stops]
        longest = max(map(len, patterns), default=0)

        def has_stopped(tokens: list[int]) -> bool:
            index, tail = len(tokens) - 1, self.visible(tokens[-1])
            wanted = len(tail) + longest if tail else 0
            while index > prompt_length and len(tail) < wanted:
                index -= 1
                tail = self.visible(tokens[index]) + tail
            return any(pattern in tail for pattern in patterns)

        return has_stopped if stops else None


class TextStream:
    """One answer's text. `released` counts the tokens whose text has been given out."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], starts_text: bool) -> None:
        self._detokenizer, self._stops = detokenizer, [stop.encode() for stop in stops]
        self._strips = starts_text and detokenizer.strips_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._bytes, self._ends, self._sent = bytearray(), [0], 0
        self.released = 0

    def push(self, tokens: Sequence[int], is_last: bool) -> str:
        """The text that has become safe with these further tokens."""
        for token in tokens:
            piece = self._detokenizer.visible(token)
            self._bytes += piece.removeprefix(b" ") if self._strips and len(self._ends) == 1 else piece
            self._ends.append(len(self._bytes))
        unsent = bytes(self._bytes[self._sent :])
        matches = [unsent.find(stop) for stop in self._stops if stop in unsent]
        safe = min(matches) if matches else len(unsent) - (0 if is_last else self._held_back(unsent))
        self._sent += safe
        # A token that runs into a stop string counts, if some of it was text.
        count = bisect_left(self._ends, self._sent) if matches else bisect_right(self._ends, self._sent) - 1
        self.released = max(self.released, count)
        return self._decoder.decode(unsent[:safe], final=is_last)

    def _held_back(self, text: bytes) -> int:
        """The length of the longest ending that could grow into a stop string."""
        sizes = (
            size
            for stop in self._stops
            for size in range(1, min(len(stop), len(text) + 1))
            if text.endswith(stop[:size])
        )
        return max(sizes, default=0)
