"""A tokenizer's tokens as bytes. Decoded text will not do: it tidies spaces and cannot hold part of a character."""

import functools
import json
import re
import sys
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_NOT_TEXT = re.compile("([\udc80-\udcff]+)")  # how `surrogateescape` keeps bytes that are not UTF-8
_LONGEST_MATCH = 32


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others as the characters from 256 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


class Spelling:
    """`pieces` holds each id's bytes, and `ids` the reverse. A special token is spelt as its name.

    It encodes with the ids below `size` only: a tokenizer may have gained tokens that its model lacks.
    """

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.tokenizer, self.size, vocabulary = tokenizer, size, tokenizer.get_vocab()
        added, alphabet = tokenizer.get_added_vocab(), _byte_alphabet()
        backend = getattr(tokenizer, "backend_tokenizer", None)
        decoder = json.dumps(json.loads(backend.to_str())["decoder"]) if backend else ""
        is_byte_level = "ByteLevel" in decoder or hasattr(tokenizer, "byte_decoder")
        self.pieces = [b""] * (max(vocabulary.values()) + 1)
        fallbacks: dict[bytes, int] = {}
        self.ids: dict[bytes, int] = {}
        for token, index in sorted(vocabulary.items(), key=lambda item: item[1]):
            byte = _BYTE_TOKEN.fullmatch(token)
            if is_byte_level and token not in added and set(token) <= alphabet.keys():
                piece = bytes(alphabet[character] for character in token)
            else:
                piece = bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
            self.pieces[index] = piece
            if index < size:
                (fallbacks if byte else self.ids).setdefault(piece, index)
        self.ids = fallbacks | self.ids
        first = tokenizer.encode("a")[:1]
        self.start: list[int] = first if first == [tokenizer.bos_token_id] else []  # what it puts before any text

    def spell(self, tokens: list[int]) -> bytes:
        """A model's head may be wider than its tokenizer, and those ids spell nothing."""
        return b"".join(self.pieces[token] for token in tokens if token < len(self.pieces))

    def encode(self, data: bytes) -> list[tuple[int, int]]:
        """Tokens that spell exactly `data`, each with its length. They are the tokenizer's own wherever possible."""
        tokens: list[tuple[int, int]] = []
        for run in filter(None, _NOT_TEXT.split(data.decode(errors="surrogateescape"))):
            rest = run.encode(errors="surrogateescape")
            tail: list[tuple[int, int]] = []
            end = len(rest)
            # From the end, because a tokenizer may put a space in front.
            for token in [] if _NOT_TEXT.match(run) else self.tokenizer.encode(run, add_special_tokens=False)[::-1]:
                piece = self.pieces[token]
                if not rest.endswith(piece, 0, end):
                    break
                tail += [(token, len(piece))] if token < self.size else self.match_longest(piece)[::-1]
                end -= len(piece)
            tokens += self.match_longest(rest[:end]) + tail[::-1]
        return tokens

    def match_longest(self, data: bytes) -> list[tuple[int, int]]:
        tokens, start = [], 0
        while start < len(data):
            sizes = range(min(_LONGEST_MATCH, len(data) - start), 0, -1)
            size = next((size for size in sizes if data[start : start + size] in self.ids), 1)
            tokens.append((self.ids.get(data[start : start + size], self.tokenizer.unk_token_id or 0), size))
            start += size
        return tokens


def spelling_of(tokenizer: Any, size: int | None = None) -> Spelling:
    return _spelling(tokenizer, len(tokenizer), size if size and size < len(tokenizer) else sys.maxsize)


@functools.lru_cache(maxsize=8)
def _spelling(tokenizer: Any, length: int, size: int) -> Spelling:
    """`length` is part of the key, since tokens can be added."""
    return Spelling(tokenizer, size)
