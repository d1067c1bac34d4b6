"""The rows of a job. Each is checked before the model loads, and held until its turn, so each is packed small."""

import hashlib
import json
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..api.errors import respell
from ..engine.request import Request
from ..requests.options import COMMAND_NEW_TOKENS, Options
from ..requests.prompts import Prompt
from ..requests.text import TextRequests
from .records import Entry
from .results import describe, optional_keys
from .settings import RowSettings, read_settings

Result = dict[str, Any]


class Task(NamedTuple):
    """A row whose turn has come."""

    requests: list[Request]
    options: Options
    results: Callable[[], list[Result]]  # once it is finished

    @property
    def is_finished(self) -> bool:
        return all(request.finish_reason for request in self.requests)


class Row(ABC):
    __slots__ = ("digest", "line")

    def __init__(self, line: int, content: Any, flags_digest: str) -> None:
        self.line = line
        self.digest = digest_of([line, content, flags_digest])

    @property
    def num_results(self) -> int:
        return 1

    @abstractmethod
    def task(self, text_requests: TextRequests) -> Task: ...

    @abstractmethod
    def owns(self, result: Result) -> bool:
        """Whether a result in a file came from this very row, under the same flags."""

    @abstractmethod
    def has_failed(self, result: Result) -> bool: ...


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


# From an entry, its options and its own system message, to its prompt.
Encoder = Callable[[Entry, Options, str | None], Prompt]


class PromptRow(Row):
    """A `prompt` or `messages`, beside labels and settings of its own."""

    __slots__ = ("_extras_json", "_is_chat", "_num_results", "_tokens", "_with_pictures")

    def __init__(
        self,
        entry: Entry,
        settings: RowSettings,
        is_chat: bool,
        encode: Encoder,
        text_requests: TextRequests,
        flags_digest: str,
    ) -> None:
        super().__init__(entry.line, [entry.prompt, entry.extras], flags_digest)
        self._is_chat = is_chat
        self._extras_json = json.dumps(entry.extras, ensure_ascii=False)
        try:
            options = text_requests.options(is_chat, settings.options.values)
            prompt = encode(entry, options, settings.system)
            if settings.options.values or prompt.image_inputs:
                text_requests.build([prompt], options, COMMAND_NEW_TOKENS)
            else:  # the command has checked the rest
                text_requests.check_length(prompt.tokens, options)
        except ValueError as error:
            raise ValueError(respell(str(error), settings.options.spelling, in_openai_words=False)) from None
        self._tokens = array("i", prompt.tokens)
        # Pixels are too large to hold, so they are read again in the row's turn.
        self._with_pictures = partial(encode, entry, options, settings.system) if prompt.image_inputs else None
        self._num_results = options.num_return_sequences
        if taken := (entry.extras.keys() - settings.keys) & set(optional_keys(options)):
            raise ValueError(f"The key `{min(taken)}` is part of the result. Remove or rename it.")

    @property
    def num_results(self) -> int:
        return self._num_results

    def task(self, text_requests: TextRequests) -> Task:
        extras = json.loads(self._extras_json)
        settings = read_settings(extras, text_requests.builder.adapters)
        options = text_requests.options(self._is_chat, settings.options.values)
        prompt = self._with_pictures() if self._with_pictures else Prompt(self._tokens.tolist())
        requests = text_requests.build([prompt], options, COMMAND_NEW_TOKENS)
        return Task(requests, options, lambda: self._results(extras, requests, options, text_requests))

    def _results(
        self, extras: Result, requests: Sequence[Request], options: Options, text_requests: TextRequests
    ) -> list[Result]:
        return [
            extras
            | {"line": self.line, **describe(request, options, text_requests, self.digest), "row_digest": self.digest}
            for request in requests
        ]

    def owns(self, result: Result) -> bool:
        return result.get("row_digest") == self.digest

    def has_failed(self, result: Result) -> bool:
        return result.get("finish_reason") == "error"
