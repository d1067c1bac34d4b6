"""Compiled graphs on disk, with the identity that says what they were compiled from.

ModelBuilder v2 has no cache of its own. The identity holds no weights, so fine-tunes of one model share graphs.
"""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import transformers

from ...config import read_json
from ...graphs.blueprint import Blueprint
from ...messages import logger
from ...modeling.checkpoint import Checkpoint
from ..cache import cache_folder
from .sdk import release

GRAPHS_FILE, IDENTITY_FILE = "graphs.nxd", "graphs.json"

_PACKAGE = Path(__file__).parents[2]
_GRAPH_SOURCES = ("compat.py", "ops.py", "sampling/*.py", "modeling/*.py", "graphs/*.py", "backends/neuron/tracing.py")
_NOT_IN_THE_GRAPHS = {"architectures", "dtype", "torch_dtype", "transformers_version", "tie_word_embeddings"}
_SHAPING_FIELDS = (
    "batch_size",
    "sequence_length",
    "tp_degree",
    "torch_dtype",
    "max_topk",
    "on_device_sampling",
    "async_mode",
    "assistant_early_exit",
    "token_masks",
    "quantization",
    "draft_quantization",
)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:24]


def _architecture(checkpoint: Checkpoint) -> dict[str, Any]:
    values = json.loads(checkpoint.config.to_json_string(use_diff=False))
    kept = {name: value for name, value in values.items() if name[0] != "_" and name not in _NOT_IN_THE_GRAPHS}
    return kept | {"is_tied": checkpoint.is_tied}


def identify(blueprint: Blueprint, versions: dict[str, str], build: dict[str, Any]) -> dict[str, str]:
    """All that the graphs depend on. `build` holds the compiler's settings for each graph."""
    sources = [path.read_text("utf-8") for pattern in _GRAPH_SOURCES for path in sorted(_PACKAGE.glob(pattern))]
    config = blueprint.config.to_dict()
    return {
        **versions,
        "transformers": ".".join(map(str, release(transformers.__version__))),
        "nxd_generation's graph code": _digest(sources),
        "config.json": _digest([_architecture(checkpoint) for checkpoint in blueprint.checkpoints.values()]),
        "the compile settings": _digest([build, [config[name] for name in _SHAPING_FIELDS]]),
    }


def cached_path(identity: dict[str, str]) -> Path:
    return cache_folder("neuron") / f"{_digest(identity)}.nxd"


def find_saved(folder: Path, identity: dict[str, str]) -> Path | None:
    """The graphs in a saved model, unless something that they depend on has changed."""
    stored = read_json(folder / IDENTITY_FILE)
    # What an older compiler made still runs.
    changed = [name for name in identity if name != "neuronx-cc" and stored.get(name) != identity[name]]
    if changed:
        logger.warning("Since %s was saved, %s changed: compiling it again.", folder, " and ".join(changed))
        return None
    return folder / GRAPHS_FILE


def save(graphs: Path, identity: dict[str, str], folder: Path) -> None:
    shutil.copyfile(graphs, folder / GRAPHS_FILE)
    (folder / IDENTITY_FILE).write_text(json.dumps(identity, indent=2) + "\n")
