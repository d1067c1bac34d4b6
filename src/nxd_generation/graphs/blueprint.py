"""All that a back end needs to build a model."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch

from ..config import NxDNeuronConfig, dtype_name
from ..messages import logger
from ..modeling.checkpoint import Checkpoint, KeptOpen
from ..modeling.decoder import Decoder
from ..modeling.families import check_model
from ..modeling.sharding import Source
from ..ops import Ops


@dataclass(frozen=True)
class Blueprint:
    checkpoint: Checkpoint
    config: NxDNeuronConfig

    def __post_init__(self) -> None:
        check_model(self.checkpoint.config, self.config)

    @property
    def checkpoints(self) -> dict[str, Checkpoint]:
        """By the name of the decoder that each fills."""
        return {"target": self.checkpoint}

    @property
    def has_sampler(self) -> bool:
        return self.config.on_device_sampling

    def kept_open(self) -> "Blueprint":
        return dataclasses.replace(self, checkpoint=KeptOpen(self.checkpoint))

    def _tensors(self, checkpoint: Checkpoint) -> list[Source]:
        """Every tensor that a decoder takes from its checkpoint, whole."""
        decoder = Decoder(checkpoint.config, checkpoint.is_tied, self.config, Ops(), 0, self.config.torch_dtype)
        return list({source.name: Source(source.name, source.shape) for _, _, source in decoder.sources()}.values())

    def check_weights(self) -> None:
        """Raise now, not after compiling, if a weight is missing or has the wrong shape."""
        for checkpoint in self.checkpoints.values():
            sources = self._tensors(checkpoint)
            stored = {source.read(checkpoint).dtype for source in sources}
            checkpoint.check_all_used([source.name for source in sources])
            if self.config.torch_dtype != torch.float32 and stored != {self.config.torch_dtype}:
                logger.warning(
                    "Rounding the weights to %s, so tokens may differ from transformers'. "
                    "`torch_dtype` sets this, and `get_neuron_config` keeps the checkpoint's type.",
                    dtype_name(self.config.torch_dtype),
                )

    def save(self, folder: Path) -> None:
        names = [source.name for source in self._tensors(self.checkpoint)]
        self.checkpoint.save(folder, names, self.config.torch_dtype)
        self.config.save_pretrained(folder)
