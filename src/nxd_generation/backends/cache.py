"""Where built kernels and compiled graphs are kept between runs."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nxd_generation"
    return Path(os.environ.get("NXD_GENERATION_CACHE") or base) / name
