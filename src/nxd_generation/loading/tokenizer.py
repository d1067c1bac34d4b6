"""Finds a model's tokenizer, and tells whether two models share one."""

import functools
import tempfile
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..compat import load_tokenizer
from ..config import read_json
from .hub import ModelFolder

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SETTINGS_FILES = ("tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = (*_VOCABULARY_FILES, "tokenizer_config.json")

_COMPARED_TOKENS = 200


def read_tokenizer(folder: Path) -> Any:
    """The tokenizer in the folder, or None."""
    if not any((folder / name).is_file() for name in TOKENIZER_FILES):
        return None
    settings = folder / "tokenizer_config.json"
    try:
        tokenizer = load_tokenizer(folder, read_json(settings) if settings.is_file() else {})
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise ValueError(f"The tokenizer in {folder} cannot be read: {error!s:.300}") from error
    # A vision model's older checkpoints keep the template that shows pictures in a file that only a processor reads.
    processors_template = folder / "chat_template.json"
    if processors_template.is_file() and not (folder / "chat_template.jinja").is_file():
        tokenizer.chat_template = read_json(processors_template).get("chat_template") or tokenizer.chat_template
    return tokenizer


def read_adapted_tokenizer(folder: Path, base: Path) -> Any:
    """That of an adapter. If its folder has no vocabulary, the files that it has outrank those of its `base`."""
    if any((folder / name).is_file() for name in _VOCABULARY_FILES):
        return read_tokenizer(folder)
    own = {name: folder / name for name in _SETTINGS_FILES if (folder / name).is_file()}
    if not own:
        return read_tokenizer(base)
    with tempfile.TemporaryDirectory() as both:
        for name, path in ({path.name: path for path in base.iterdir()} | own).items():
            Path(both, name).symlink_to(path.resolve())
        return read_tokenizer(Path(both))


def tokenizer_of(model: Any) -> Any:
    """The model's own, or for a transformers model the one that is already on disk beside its checkpoint."""
    if isinstance(model, PreTrainedModel) and model.name_or_path:
        return _local_tokenizer(model.name_or_path)
    return getattr(model, "tokenizer", None)


@functools.lru_cache(maxsize=4)
def _local_tokenizer(name: str) -> Any:
    try:
        return read_tokenizer(ModelFolder(name, local_files_only=True).path)
    except (OSError, ValueError):
        return None


def have_same_tokens(tokenizer: Any, draft_tokenizer: Any) -> bool:
    """False if two known tokenizers disagree on a spread of ids."""
    if tokenizer is None or draft_tokenizer is None:
        return True
    shared = min(tokenizer.vocab_size, draft_tokenizer.vocab_size)
    margin = shared // 10  # a fine-tune may rename the special tokens at either end
    ids = list(range(margin, shared - margin, max(shared // _COMPARED_TOKENS, 1)))
    return tokenizer.convert_ids_to_tokens(ids) == draft_tokenizer.convert_ids_to_tokens(ids)
