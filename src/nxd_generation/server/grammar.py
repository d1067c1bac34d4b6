"""`response_format` as a mask of allowed tokens for each step, from llguidance."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from .errors import ApiError
from .protocol import ResponseFormat

# With free white space, a small model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "whitespace_pattern": " ?"}
# Forcing would tokenise fixed text, and could turn it into a special token.
_GRAMMAR = '%llguidance {"no_forcing": true}\nstart: %json '


class Masker:
    """One sequence's place in the grammar. If it cannot go on, it sets `error` and allows any token."""

    def __init__(self, matcher: LLMatcher, prompt_length: int) -> None:
        self._matcher, self._read = matcher, prompt_length
        self.error: ApiError | None = None

    def __call__(self, tokens: list[int]) -> np.ndarray:
        self._matcher.consume_tokens(tokens[self._read :])
        self._read = len(tokens)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if not self._matcher.is_error():
            return mask
        cause = self._matcher.get_error().partition("\n")[0]
        self.error = ApiError(400, f"`response_format` could not be followed: {cause}", "response_format")
        return np.full_like(mask, 2**32 - 1)


def _exact(digits: str) -> int:
    """llguidance holds numbers as doubles."""
    if abs(int(digits)) > 2**53:
        raise ValueError(f"{digits:.30} is beyond 2**53")
    return int(digits)


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, eos: Sequence[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos = tokenizer, vocab_size, list(eos)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return from_tokenizer(self._tokenizer, max(self._vocab_size, len(self._tokenizer)), self._eos)

    def compile(self, wanted: ResponseFormat) -> LLMatcher:
        if not self._eos:
            raise ApiError(400, "`response_format` needs a model with an EOS token.", "response_format")
        if wanted.type == "json_schema" and wanted.json_schema is None:
            raise ApiError(
                400, "`response_format` of type `json_schema` needs `json_schema.schema`.", "response_format"
            )
        schema = wanted.json_schema.rules if wanted.type == "json_schema" and wanted.json_schema else {"type": "object"}
        try:
            # This also replaces a client's own settings, which could have rules ignored.
            text = json.dumps(schema | {"x-guidance": _LAYOUT})
            json.loads(text, parse_int=_exact)
            matcher = LLMatcher(self._vocabulary, _GRAMMAR + text, log_level=0)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            raise ApiError(400, f"`response_format` cannot be enforced: {error!s:.300}", "response_format") from None
        return matcher
