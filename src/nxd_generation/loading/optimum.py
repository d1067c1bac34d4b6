"""Reads a folder that optimum-neuron exported."""

from pathlib import Path

from ..config import CONFIG_FILE, NxDNeuronConfig, read_json
from ..messages import logger
from .manifest import MANIFEST_FILE


def is_optimum_export(folder: Path) -> bool:
    return "_serialized_key" in read_json(folder / CONFIG_FILE)


def read_optimum_export(folder: Path) -> NxDNeuronConfig:
    """The shapes in a folder that optimum-neuron wrote. They name the checkpoint that has the weights."""
    if not is_optimum_export(folder):
        raise FileNotFoundError(
            f"{folder} has a {CONFIG_FILE} but no {MANIFEST_FILE}. If it is a saved model, copy or export "
            f"it again. If it is a checkpoint, move {CONFIG_FILE} away and pass `neuron_config`."
        )
    stored = NxDNeuronConfig.from_pretrained(folder)
    if stored.checkpoint_id is None:
        raise ValueError(f"{folder / CONFIG_FILE} names no `checkpoint_id`. Run it with `from_optimum`.")
    logger.warning(
        "optimum-neuron compiled %s: using its shapes for %s, but not its graphs. `from_optimum` runs it as it is.",
        folder,
        stored.checkpoint_id,
    )
    return stored
