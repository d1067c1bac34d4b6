"""All that a back end needs to build a model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from ..config import NxDNeuronConfig, dtype_name
from ..messages import logger
from ..modeling import encoder_decoder
from ..modeling.causal import CausalDecoder
from ..modeling.checkpoint import INT4, INT8, Checkpoint
from ..modeling.decoder import Decoder
from ..modeling.eagle import EagleHead, check_head, is_eagle_head
from ..modeling.families import is_predictor
from ..modeling.network import Network
from ..modeling.predictor import Predictor, check_predictor
from ..modeling.quantization import Quantized
from ..modeling.sharding import Source
from ..modeling.state import widest_chunk
from ..modeling.support import check_architecture, check_draft, check_model, encoder_length
from ..modeling.vision.images import ImageFormat
from ..modeling.vision.towers import check_tower, tower_type
from ..ops import Ops

DRAFT_FOLDER = "draft"
VISION_FOLDER = "vision"


@dataclass(frozen=True)
class Blueprint:
    """A checkpoint, perhaps a draft, and the config to compile them with."""

    checkpoint: Checkpoint
    config: NxDNeuronConfig
    draft: Checkpoint | None = None  # for fused speculation
    copies_tied_head: bool = False  # Neuron gives a weight one layout, and a lookup and a product want different ones
    vision: Checkpoint | None = None  # a tower, whose config is the whole model's

    def __post_init__(self) -> None:
        check_model(self.checkpoint.config, self.config)
        check_tower(self.vision.config if self.vision else None, self.config)
        if self.draft is not None:
            check_architecture(self.draft.config)
            check_draft(self.checkpoint.config, self.draft.config, self.config)
            if not self.config.speculation_length:
                raise ValueError("`draft_model` needs a `speculation_length` in the config, such as 5.")
            if self.config.assistant_early_exit:
                raise ValueError("`draft_model` and `assistant_early_exit` are two drafters. Compile with one of them.")
            if self.has_predictor:
                check_predictor(self.draft.config, self.checkpoint.config)
            if self.has_eagle_head:
                check_head(self.draft.config, self.checkpoint.config)
        elif self.config.draft_quantization:
            raise ValueError("`draft_quantization` needs a `draft_model`. A separate draft has its own `quantization`.")

    @property
    def _draft_config(self) -> NxDNeuronConfig:
        quantization = self.config.quantization or self.config.draft_quantization
        return replace(self.config, quantization=quantization, max_encoder_length=self.encoder_length or None)

    @property
    def _target_config(self) -> NxDNeuronConfig:
        """A ring has room for the widest chunk, and an image that may not be cut can be wider."""
        if self.image_format is None or self.image_format.unbroken_tokens <= widest_chunk(self.config):
            return self.config
        return replace(self.config, prefill_buckets=None, prefill_chunk_size=self.image_format.unbroken_tokens)

    @cached_property
    def image_format(self) -> ImageFormat | None:
        return ImageFormat.of(self.vision.config) if self.vision else None

    @property
    def encoder_length(self) -> int:
        """The positions of the encoder's output that a slot holds; 0 without an encoder."""
        return encoder_length(self.checkpoint.config, self.config)

    @property
    def activation_names(self) -> tuple[str, ...]:
        """The fields of Activations that the graphs give."""
        names = ["hidden_states"] if self.config.output_hidden_states else []
        if self.config.output_attentions:
            names += ["attentions", "cross_attentions"] if self.encoder_length else ["attentions"]
        return tuple(names)

    @property
    def is_fused(self) -> bool:
        """Whether one graph drafts and verifies."""
        return self.draft is not None or self.config.assistant_early_exit is not None

    @property
    def has_predictor(self) -> bool:
        """Whether the draft is a multi-token predictor, which has no cache of its own."""
        return self.draft is not None and is_predictor(self.draft.config)

    @property
    def has_eagle_head(self) -> bool:
        """Whether the draft is an EAGLE-3 head, whose cache the target's own passes fill."""
        return self.draft is not None and is_eagle_head(self.draft.config)

    @property
    def has_draft_model(self) -> bool:
        """Whether the draft is a whole model, whose cache is filled apart from the target's."""
        return self.draft is not None and not (self.has_predictor or self.has_eagle_head)

    def decoders(self, ops: Ops, rank: int, dtype: torch.dtype) -> dict[str, Decoder]:
        """One rank's decoders, without weights, under the names in `checkpoints`."""
        decoder = partial(_make_decoder, ops=ops, rank=rank, dtype=dtype, copies_tied_head=self.copies_tied_head)
        target = decoder(self.checkpoint, self._target_config)
        if self.draft is None:
            return {"target": target}
        if not self.has_draft_model:
            assert isinstance(target, CausalDecoder)
            kind = Predictor if self.has_predictor else EagleHead
            return {"target": target, "draft": kind(self.draft, self._draft_config, target)}
        return {"target": target, "draft": decoder(self.draft, self._draft_config, vocab_size=target.vocab_size)}

    def networks(self, ops: Ops, rank: int, dtype: torch.dtype) -> dict[str, Network]:
        """The decoders, and the tower if there is one."""
        networks: dict[str, Network] = dict(self.decoders(ops, rank, dtype))
        if self.vision is not None:
            networks["vision"] = tower_type(self.vision.config)(self.vision, self.config, ops, rank, dtype)
        return networks

    @property
    def checkpoints(self) -> dict[str, Checkpoint]:
        """The checkpoints as the graphs read them, by the name of the network that each fills."""
        stored = {"target": (self.checkpoint, self.config)}
        if self.draft:
            stored["draft"] = self.draft, self._draft_config
        decoders = {
            name: Quantized(checkpoint, config.torch_dtype) if config.quantization else checkpoint
            for name, (checkpoint, config) in stored.items()
        }
        return decoders | {"vision": self.vision} if self.vision else decoders

    @property
    def has_sampler(self) -> bool:
        """Whether the graphs choose tokens. A fused draft always does."""
        return self.config.on_device_sampling or self.is_fused

    def _contents(self) -> Iterator[tuple[Checkpoint, Network, list[Source]]]:
        """Every tensor that each decoder takes from its checkpoint, whole."""
        for name, decoder in self.networks(Ops(), 0, self.config.torch_dtype).items():
            whole = {stored.name: stored for _, _, source in decoder.sources() for stored in source.stored()}
            yield self.checkpoints[name], decoder, list(whole.values())

    def quantised_names(self) -> list[str]:
        """Those of the target's matrices in int8 or int4."""
        _, _, sources = next(self._contents())
        return [source.name for source in sources if source.name.endswith((INT4, INT8))]

    def check_weights(self) -> None:
        """Raise now, not after compiling, if a weight is missing or has the wrong shape."""
        for checkpoint, decoder, sources in self._contents():
            quantization = decoder.shapes.quantization
            if isinstance(checkpoint, Quantized):
                sources = checkpoint.needs(sources)
                checkpoint = checkpoint.whole
            stored = {source: source.outline(checkpoint).dtype for source in sources}
            checkpoint.check_all_used([source.name for source in sources] + decoder.idle_weights)
            dtype = self.config.torch_dtype
            converted = [source for source in sources if stored[source] != dtype and not source.is_float32]
            is_rounded = dtype != torch.float32 and bool(converted)
            if checkpoint.expanded:
                logger.warning(
                    "Converting %s to %s as they load. Activations and the cache are not quantised.",
                    checkpoint.expanded,
                    quantization or dtype_name(dtype),
                )
            elif is_rounded and checkpoint is self.checkpoint and not quantization:
                logger.warning(
                    "Rounding the weights to %s, so tokens may differ from transformers'. "
                    "`torch_dtype` sets this, and `get_neuron_config` keeps the checkpoint's type.",
                    dtype_name(dtype),
                )

    def save(self, folder: Path) -> None:
        for (checkpoint, _, sources), (_, place) in zip(self._contents(), self._places(folder), strict=True):
            in_float32 = {source.name for source in sources if source.is_float32}
            checkpoint.save(place, [source.name for source in sources], self.config.torch_dtype, in_float32)
        self.config.save_pretrained(folder)

    def rewritten(self, folder: Path) -> None:
        for checkpoint, place in self._places(folder):
            checkpoint.rewritten(place)

    def _places(self, folder: Path) -> list[tuple[Checkpoint, Path]]:
        places = {"target": folder, "draft": folder / DRAFT_FOLDER, "vision": folder / VISION_FOLDER}
        return [(checkpoint, places[name]) for name, checkpoint in self.checkpoints.items()]


def _make_decoder(checkpoint: Checkpoint, config: NxDNeuronConfig, **arguments: Any) -> Decoder:
    kind = encoder_decoder.BY_MODEL_TYPE.get(checkpoint.config.model_type, CausalDecoder)
    return kind(checkpoint, config, **arguments)
