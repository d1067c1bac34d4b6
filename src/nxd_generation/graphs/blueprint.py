"""All that a back end needs to build a model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from ..config import NxDNeuronConfig, dtype_name
from ..messages import logger
from ..modeling.checkpoint import Checkpoint, KeptOpen
from ..modeling.decoder import Decoder
from ..modeling.families import check_model, family_of
from ..modeling.sharding import Source
from ..ops import Ops
from .shapes import Buckets, GraphShape, few_buckets, plan_graphs

DRAFT_FOLDER = "draft"


@dataclass(frozen=True)
class Blueprint:
    checkpoint: Checkpoint
    config: NxDNeuronConfig
    draft: Checkpoint | None = None  # for fused speculation

    def __post_init__(self) -> None:
        check_model(self.checkpoint.config, self.config)
        if self.draft is not None:
            family_of(self.draft.config)
            if not self.config.speculation_length:
                raise ValueError("`draft_model` needs a `speculation_length` in the config, such as 5.")

    @property
    def checkpoints(self) -> dict[str, Checkpoint]:
        """By the name of the decoder that each fills."""
        return {"target": self.checkpoint} | ({"draft": self.draft} if self.draft else {})

    @property
    def has_sampler(self) -> bool:
        """A fused draft always picks its tokens in the graph."""
        return self.config.on_device_sampling or self.draft is not None

    def plan_graphs(self, defaults: Callable[[NxDNeuronConfig], Buckets] = few_buckets) -> list[GraphShape]:
        return plan_graphs(self.config, defaults(self.config), is_fused=self.draft is not None)

    def kept_open(self) -> "Blueprint":
        return Blueprint(KeptOpen(self.checkpoint), self.config, self.draft and KeptOpen(self.draft))

    def _tensors(self, checkpoint: Checkpoint) -> list[Source]:
        """Every tensor that a decoder takes from its checkpoint, whole."""
        decoder = Decoder(checkpoint, self.config, Ops(), 0, self.config.torch_dtype)
        return list({source.name: Source(source.name, source.shape) for _, _, source in decoder.sources()}.values())

    def check_weights(self) -> None:
        """Raise now, not after compiling, if a weight is missing or has the wrong shape."""
        for checkpoint in self.checkpoints.values():
            sources = self._tensors(checkpoint)
            stored = {source.read(checkpoint).dtype for source in sources}
            checkpoint.check_all_used([source.name for source in sources])
            is_rounded = self.config.torch_dtype != torch.float32 and stored != {self.config.torch_dtype}
            if is_rounded and checkpoint is self.checkpoint:
                logger.warning(
                    "Rounding the weights to %s, so tokens may differ from transformers'. "
                    "`torch_dtype` sets this, and `get_neuron_config` keeps the checkpoint's type.",
                    dtype_name(self.config.torch_dtype),
                )

    def save(self, folder: Path) -> None:
        for checkpoint, place in self._places(folder):
            checkpoint.save(place, [source.name for source in self._tensors(checkpoint)], self.config.torch_dtype)
        self.config.save_pretrained(folder)

    def rewritten(self, folder: Path) -> None:
        for checkpoint, place in self._places(folder):
            checkpoint.rewritten(place)

    def _places(self, folder: Path) -> list[tuple[Checkpoint, Path]]:
        return list(zip(self.checkpoints.values(), (folder, folder / DRAFT_FOLDER), strict=False))
