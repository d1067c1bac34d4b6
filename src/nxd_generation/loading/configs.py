"""Reads config.json and generation_config.json with transformers' own loaders."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PretrainedConfig

from ..compat import check_release, config_values, explicit_options, generation_config_from_model
from ..config import read_json
from ..modeling.eagle.config import NOT_ALONE

MODEL_CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"

_REFUSALS = (TypeError, ValueError, AttributeError)  # what GenerationConfig raises for a bad value


def read_config(folder: Path) -> PretrainedConfig:
    """The whole model's config, which may hold that of a text model."""
    path = folder / MODEL_CONFIG_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no config.json, so it is neither a checkpoint nor a saved model.")
    values = read_json(path)
    if describes_head(values):
        raise ValueError(f"{folder} {NOT_ALONE}")
    return make_config(values, path)


def describes_head(values: dict[str, Any]) -> bool:
    """Whether a config.json is that of a draft head. The first EAGLE-3 heads call themselves plain Llamas."""
    is_named = "eagle3" in str(values.get("architectures")).lower()
    return is_named or "draft_vocab_size" in values or "speculators_model_type" in values


def make_config(values: dict[str, Any], path: Path) -> PretrainedConfig:
    """From the values of the config.json at `path`."""
    model_type = values.get("model_type")
    _check_model_type(model_type, path)
    try:
        with _plain_copy(MODEL_CONFIG_FILE, config_values(values)) as copy:
            config = AutoConfig.from_pretrained(copy, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise types of their own
        raise ValueError(f"{path} (architecture `{model_type}`) cannot be read: {error!s:.200}") from None
    config.name_or_path = ""  # or it would name the copy
    return config


def _check_model_type(model_type: Any, path: Path) -> None:
    if not isinstance(model_type, str):
        raise ValueError(f"{path} names no architecture in `model_type`. Download or export the model again.")
    check_release(model_type)
    if model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"The architecture `{model_type}` in {path} is not supported: transformers {transformers.__version__} "
            "does not have it, and a checkpoint's own code never runs here."
        )


def read_generation_defaults(folder: Path, config: PretrainedConfig | None, is_users_config: bool) -> GenerationConfig:
    """The defaults of generate(): generation_config.json, or else what the model's config says about generating.

    `config` is that config, if known. One that the user gave may differ from config.json, and then wins.
    """
    if (folder / GENERATION_CONFIG_FILE).is_file():
        values = read_json(folder / GENERATION_CONFIG_FILE)
        with _blaming(folder / GENERATION_CONFIG_FILE, values), _plain_copy(GENERATION_CONFIG_FILE, values) as copy:
            return GenerationConfig.from_pretrained(copy)
    path = folder / MODEL_CONFIG_FILE
    values = read_json(path) if path.is_file() else {}
    with _blaming(path, values):
        defaults = generation_config_from_model(values, config)
    if config is not None and is_users_config:
        defaults.update(**explicit_options(GenerationConfig.from_model_config(config)))
    return defaults


@contextlib.contextmanager
def _plain_copy(name: str, values: dict[str, Any]) -> Iterator[str]:
    """A folder with `values` in the file `name`. transformers reads only files, and refuses a byte-order mark."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(json.dumps(values))
        yield folder


@contextlib.contextmanager
def _blaming(path: Path, values: dict[str, Any]) -> Iterator[None]:
    """Name the file that has these generation settings, and the field, which transformers' own error may not."""
    try:
        yield
    except _REFUSALS as error:
        for name, value in values.items():
            if _has_wrong_type(name, value):
                raise ValueError(f"`{name}` in {path} has the wrong type; got {value!r:.60}.") from None
        raise ValueError(f"{path} holds a value that transformers refuses: {error}") from None


def _has_wrong_type(name: str, value: Any) -> bool:
    try:
        GenerationConfig(**{name: value})
    except _REFUSALS as error:
        return not isinstance(error, ValueError)
    return False
