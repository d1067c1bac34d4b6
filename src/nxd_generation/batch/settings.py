"""A row's own settings, under the names that the server takes."""

import functools
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from transformers import GenerationConfig

from ..api.fields import ALIASES, OPTION_FIELDS, BodyOptions
from ..api.vllm_fields import REFUSED
from ..requests import kinds
from ..requests.options import SPECS
from ..text.chat.content import PicturePart, local_picture

MAX_N = 16  # a column of that name may only count the rows

# Common names for a column. `threshold` does nothing without `enable_conf`, and is a setting only beside that.
_LABELS = ("threshold", "documents", "priority")
_LIST = re.compile(r"""\s*\[\s*["'\]]""")
_SYSTEM = ("system", "system_prompt")
_PICTURES = ("image", "images", "image_path", "image_url")
# Copied to a result, these would look applied. Fields that only label a request, such as `model`, pass like an `id`.
_UNSUPPORTED = """
    assistant_model best_of drafter echo eos_token_ids function_call functions generation_config instructions
    logits_processor modalities prompt_cache_options prompt_cache_retention prompt_logprobs raw return_token_ids
    return_tokens_as_token_ids sampling_params stopping_criteria stream_options suffix use_model_defaults verbosity
    web_search_options
"""


class RowSettings(NamedTuple):
    options: BodyOptions
    system: str | None
    keys: frozenset[str]  # of the record, that these came from


def is_empty(value: Any) -> bool:
    """A table's export gives every row every key, with null, NaN or nothing where the row has no value."""
    return value is None or value == "" or is_nan(value)


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def read_settings(extras: Mapping[str, Any], adapters: Collection[str] = ()) -> RowSettings:
    """`extras` are a record's keys besides its prompt. Its `model` is a label, unless it is one of `adapters`."""
    names = {key: _as_name(key) for key, value in extras.items() if not is_empty(value)}
    options = BodyOptions()
    system = None
    keys = set()
    for key, name in names.items():
        value = extras[key]
        if name in _LABELS and not (name == "threshold" and "enable_conf" in names.values()):
            continue
        if name in _SYSTEM:
            system = kinds.Text().read(key, value)
        elif name == "model" and str(value).strip() in adapters:
            options.set("adapter_names", str(value).strip(), key)
        elif name == "logprobs":
            _take_logprobs(options, _typed(value, "top_logprobs"))
        elif name in OPTION_FIELDS:
            if (typed := _typed(value, ALIASES.get(name, name))) != "":
                options.take(name, typed)
        elif name in _other_settings():
            raise ValueError(
                f"`{key}` is a setting that a row cannot have for itself. Remove it, and use a flag if there is one, "
                "or rename it if it is only a label."
            )
        else:
            continue
        keys.add(key)
    if options.spelling.get("num_return_sequences") == "n" and options.values["num_return_sequences"] > MAX_N:
        raise ValueError(
            f"`n` asks for more than {MAX_N} answers. Rename it, to `num_return_sequences` if that is meant."
        )
    return RowSettings(options, system, frozenset(keys))


def read_pictures(extras: Mapping[str, Any]) -> list[PicturePart]:
    """Those that a record names beside its prompt. For a model that takes only text, these keys are labels."""
    given = {key: value for key, value in extras.items() if _as_name(key) in _PICTURES and not is_empty(value)}
    lists = {key: value if isinstance(value, list) else [value] for key, value in given.items()}
    return [local_picture(source, key) for key, sources in lists.items() for source in sources]


def _as_name(key: str) -> str:
    return key.strip().lower().replace(" ", "_").replace("-", "_")  # a column may be called "Max tokens"


def _take_logprobs(options: BodyOptions, value: Any) -> None:
    """A chat's is true or false, and a completion's is how many of the likeliest tokens to give."""
    options.set("output_logprobs", value is not False, "logprobs")
    if not isinstance(value, bool):
        options.set("top_logprobs", value, "logprobs")


def _typed(value: Any, name: str) -> Any:
    """A table's cells are all text. What does not read as JSON is left for the option to refuse."""
    kind = SPECS[name].kind if name in SPECS else None
    is_list = isinstance(kind, kinds.Strings) and isinstance(value, str) and _LIST.match(value)
    is_text = isinstance(kind, kinds.Text | kinds.Strings) and not is_list
    if isinstance(value, str) and not is_text:
        try:
            value = json.loads(value.lower() if value.strip().lower() in ("true", "false") else value)
        except (ValueError, RecursionError):
            if is_list:
                raise ValueError(f'`{name}` starts as a list, and is not JSON. Write it as ["a", "b"].') from None
            return value.strip()
    is_whole = isinstance(value, float) and value.is_integer()  # pandas writes 5.0 in a column with gaps
    return int(value) if is_whole and isinstance(kind, kinds.Integer | kinds.Seeds) else value


@functools.cache
def _other_settings() -> frozenset[str]:
    transformers_options = vars(GenerationConfig()).keys() - {"transformers_version"}
    return frozenset([*SPECS, *transformers_options, *REFUSED, *_UNSUPPORTED.split()])
