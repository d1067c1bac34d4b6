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
_LAYOUT: Any = {"whitespace_flexible": False, "whitespace_pattern": " ?"}


class Masker:
    """One sequence's place in the grammar."""

    def __init__(self, matcher: LLMatcher, prompt_length: int) -> None:
        self._matcher, self._read = matcher, prompt_length

    def __call__(self, tokens: list[int]) -> np.ndarray:
        self._matcher.consume_tokens(tokens[self._read :])
        self._read = len(tokens)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if self._matcher.is_error():
            raise ValueError(f"`response_format` could not be followed: {self._matcher.get_error().splitlines()[0]}")
        return mask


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
        # llguidance's own key could tell it to ignore the rules that it cannot enforce.
        schema = {name: value for name, value in schema.items() if name != "x-guidance"}
        try:
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_LAYOUT)
            matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            raise ApiError(400, f"`response_format` cannot be enforced: {error!s:.300}", "response_format") from None
        return matcher
