"""The kinds of value that an option can have. Each checks a value, and gives it in the one form that is used."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..messages import check_choice, check_integer, check_number
from ..pictures.settings import read_hosts, read_settings
from ..text.chat.tools import Tool, read_tool_choice, read_tools
from ..text.prompts import check_is_unicode

MAX_LOGIT_BIAS = 100  # OpenAI's, which is as good as certain


class Kind:
    """A value with a structure of its own, such as a list of lists. Whatever uses it checks it."""

    def read(self, name: str, value: Any) -> Any:
        return value


@dataclass(frozen=True)
class Integer(Kind):
    low: float = -math.inf
    high: float = math.inf

    def read(self, name: str, value: Any) -> int:
        check_integer(name, value, self.low, self.high)
        return int(value)


@dataclass(frozen=True)
class Number(Kind):
    low: float = -math.inf
    high: float = math.inf

    def read(self, name: str, value: Any) -> float:
        check_number(name, value, self.low, self.high)
        return float(value)


class Flag(Kind):
    def read(self, name: str, value: Any) -> bool:
        check_choice(name, value, (True, False))
        return bool(value)


@dataclass(frozen=True)
class Choice(Kind):
    choices: tuple[Any, ...]

    def read(self, name: str, value: Any) -> Any:
        check_choice(name, value, self.choices)
        return value


class Text(Kind):
    def read(self, name: str, value: Any) -> str:
        if not isinstance(value, str) or not value:
            raise ValueError(f"`{name}` must be a string, and not empty; got {value!r:.80}.")
        check_is_unicode(value)
        return value


class Source(Text):
    """A text that is long enough to be kept in a file."""


class Strings(Kind):
    """One string, or a list of them."""

    def read(self, name: str, value: Any) -> tuple[str, ...]:
        strings = tuple(value) if isinstance(value, list | tuple) else (value,)
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(f"`{name}` must be a string or a list of strings, none empty; got {value!r:.80}.")
        return strings


class TokenIds(Kind):
    """One token id, or a list of them."""

    def read(self, name: str, value: Any) -> tuple[int, ...]:
        items = value if isinstance(value, list | tuple | set | range) else [value]
        # transformers also takes these as tensors with a dimension more.
        ids = [token for item in items for token in (item if isinstance(item, list) else [item])]
        return tuple(Integer(0).read(name, token) for token in ids)


class Decay(Kind):
    """After how many tokens something starts, and the factor by which it grows with each one."""

    def read(self, name: str, value: Any) -> tuple[float, ...]:
        if not isinstance(value, list | tuple) or len(value) not in (0, 2):
            raise ValueError(f"`{name}` must be a pair of numbers; got {value!r:.80}.")
        return (Number().read(name, value[0]), Number(0).read(name, value[1])) if value else ()


class Seeds(Kind):
    """One integer, or a list with one for each prompt."""

    def read(self, name: str, value: Any) -> int | tuple[int, ...]:
        if isinstance(value, list | tuple):
            return tuple(Integer().read(name, seed) for seed in value)
        return Integer().read(name, value)


class LogitBias(Kind):
    """A number for each of some token ids, which JSON writes as strings."""

    def read(self, name: str, value: Any) -> dict[int, float]:
        if not isinstance(value, Mapping):
            raise ValueError(f"`{name}` must map token ids to numbers; got {type(value).__name__}.")
        biases = {}
        for key, bias in value.items():
            digits = str(plain(key))
            if not (digits.isascii() and digits.isdigit() and len(digits) < 10):
                raise ValueError(f"`{name}` must have token ids as its keys; got {key!r:.40}.")
            biases[int(digits)] = Number(-MAX_LOGIT_BIAS, MAX_LOGIT_BIAS).read(name, plain(bias))
        return biases


class Confidences(Kind):
    """For each trace its score, or its token confidences with NaN after the end."""

    def read(self, name: str, value: Any) -> list[list[float]]:
        try:
            traces = [self._read_trace(trace) for trace in value]
        except (TypeError, OverflowError):
            traces = []
        if not traces or not all(trace and all(map(math.isfinite, trace)) for trace in traces):
            raise ValueError(
                f"`{name}` must hold, for each of one or more traces, its lowest group confidence or its token "
                f"confidences; got {reprlib.repr(value)}."
            )
        return traces

    def _read_trace(self, trace: Any) -> list[float]:
        confidences = trace if isinstance(trace, Iterable) else [trace]
        return [float(confidence) for confidence in confidences if not math.isnan(confidence)]


class JsonSchema(Kind):
    """A schema as a dict, or a pydantic model."""

    def read(self, name: str, value: Any) -> dict[str, Any]:
        schema = value.model_json_schema() if hasattr(value, "model_json_schema") else value
        if not isinstance(schema, dict):
            raise ValueError(f"`{name}` must be a JSON schema as a dict, or a pydantic model; got {value!r:.80}.")
        return schema


class Variables(Kind):
    """Values by name."""

    def read(self, name: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise ValueError(f"`{name}` must be an object with a value for each name; got {value!r:.80}.")
        return dict(value)


class PictureSettings(Variables):
    def read(self, name: str, value: Any) -> Any:
        return read_settings(super().read(name, value)) or None


class Hosts(Strings):
    def read(self, name: str, value: Any) -> tuple[str, ...]:
        return read_hosts(super().read(name, value))


class Tools(Kind):
    def read(self, name: str, value: Any) -> tuple[Tool, ...]:
        return read_tools(value)


class ToolChoice(Kind):
    def read(self, name: str, value: Any) -> str | Tool:
        return read_tool_choice(value)


def plain(value: Any) -> Any:
    """`value` with tensors and arrays as Python's numbers and lists, also inside a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value
