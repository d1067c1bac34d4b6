"""A vision model's processor, kept as its files until a picture needs it: text and saving do without Pillow."""

import tempfile
from pathlib import Path
from typing import Any

from .processor import PROCESSOR_FILES, read_processor


class LazyProcessor:
    def __init__(self, folder: Path | None = None) -> None:
        self._files = _read_files(folder) if folder else {}
        self._processor: Any = None

    def get(self, tokenizer: Any) -> Any:
        if self._processor is None:
            with tempfile.TemporaryDirectory() as folder:
                self.save(Path(folder))
                self._processor = read_processor(Path(folder), tokenizer)
        return self._processor

    def set(self, processor: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            processor.save_pretrained(folder)
            self._files = _read_files(Path(folder))
        self._processor = processor

    def save(self, folder: Path) -> None:
        for name, contents in self._files.items():
            (folder / name).write_bytes(contents)


def _read_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in PROCESSOR_FILES if (folder / name).is_file()}
