"""Finds a model's folder, on disk or on the Hugging Face Hub, and downloads only the files that are needed."""

import contextlib
import glob
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from transformers import GenerationConfig, PretrainedConfig

from ..config import CONFIG_FILE
from ..modeling.checkpoint import INDEX_FILE
from . import configs, pooling
from .adapters.config import ADAPTER_CONFIG_FILE
from .manifest import MANIFEST_FILE
from .processor import PROCESSOR_FILES

HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only", "subfolder")

# A `*` also matches `/`, so no pattern starts with one: repositories keep other formats in subfolders.
SMALL_FILES = (
    configs.MODEL_CONFIG_FILE,
    configs.GENERATION_CONFIG_FILE,
    ADAPTER_CONFIG_FILE,
    INDEX_FILE,
    CONFIG_FILE,
    MANIFEST_FILE,
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "normalizer.json",
    *PROCESSOR_FILES,
    *pooling.PATTERNS,
)
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class ModelFolder:
    """A model's files. For a name on the Hub, `path` is in the Hub's cache and at first has only `patterns`."""

    def __init__(
        self,
        model_id: str | os.PathLike[str],
        patterns: Iterable[str] = SMALL_FILES,
        subfolder: str | None = None,
        **hub_options: Any,
    ) -> None:
        self._model_id = model_id
        self._subfolder = PurePosixPath(subfolder or "")
        self._hub_options = hub_options
        root = Path(model_id).expanduser()
        self._is_on_hub = not root.is_dir()
        if self._is_on_hub:
            if isinstance(model_id, os.PathLike) or root.exists():
                raise _no_folder(root)
            root = self._download(patterns, shows_progress=False)
            # A snapshot is named after its commit. Later files must come from it, even if the branch moves on.
            self._hub_options["revision"] = root.name
        self.path = root / self._subfolder
        if subfolder and not self.path.is_dir():
            raise FileNotFoundError(f"`{model_id}` has no model in a `subfolder` named {subfolder!r}.")

    def fetch(self, names: Iterable[str], shows_progress: bool = False) -> None:
        """Download those of these files that the repository has. A folder on disk stays as it is."""
        is_forced = self._hub_options.get("force_download")
        wanted = [glob.escape(name) for name in names if is_forced or not (self.path / name).exists()]
        if self._is_on_hub and wanted:
            # The Hub's client warns if nothing matches, so ask for the config too.
            self._download([*wanted, configs.MODEL_CONFIG_FILE], shows_progress and sys.stderr.isatty())

    def _download(self, patterns: Iterable[str], shows_progress: bool) -> Path:
        prefix = PurePosixPath(glob.escape(str(self._subfolder)))
        allowed = [str(prefix / pattern) for pattern in patterns]
        name = str(self._model_id)
        try:
            with contextlib.nullcontext() if shows_progress else _no_progress_bars():
                return Path(snapshot_download(name, allow_patterns=allowed, **self._hub_options))
        except HFValidationError:
            raise _no_folder(Path(name).expanduser()) from None
        except OSError as error:
            raise FileNotFoundError(_explain(error, name, self._hub_options.get("revision"))) from error


def read_generation_config(model_id: Any, config: Any, revision: str | None = None) -> GenerationConfig:
    """The defaults of generate() for a model that someone else loaded.

    They are those of the checkpoint `model_id`, or those in `config` if it is None or cannot be found.
    """
    config = config if isinstance(config, PretrainedConfig) else None
    if model_id:
        with contextlib.suppress(FileNotFoundError):
            files = (configs.MODEL_CONFIG_FILE, configs.GENERATION_CONFIG_FILE)
            folder = ModelFolder(model_id, files, revision=revision)
            return configs.read_generation_defaults(folder.path, config, is_users_config=True)
    return GenerationConfig() if config is None else GenerationConfig.from_model_config(config)


def _no_folder(path: Path) -> FileNotFoundError:
    return FileNotFoundError(f"There is no folder {path}. Give a model's folder, or its name on the Hugging Face Hub.")


def _explain(error: OSError, name: str, revision: str | None) -> str:
    if isinstance(error, GatedRepoError):
        return f"`{name}` is a gated model. Ask for access on its page on the Hugging Face Hub, then {_LOG_IN}."
    if isinstance(error, RevisionNotFoundError):
        return f"`{name}` has no branch, tag or commit {revision or 'main'!r} on the Hub. Check `revision`."
    if isinstance(error, RepositoryNotFoundError):
        return (
            f"`{name}` is neither a folder here nor a model on the Hugging Face Hub. Check the spelling. "
            f"If the model is private, {_LOG_IN}."
        )
    reason = " ".join(str(error).split())
    return f"`{name}` is not a folder here and could not be fetched from the Hugging Face Hub: {reason}"


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    were_on = not are_progress_bars_disabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # HF_HUB_DISABLE_PROGRESS_BARS has the last word, and says so
        disable_progress_bars()
    try:
        yield
    finally:
        if were_on:
            enable_progress_bars()
