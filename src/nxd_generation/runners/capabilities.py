"""What a runner can do. Front ends check requests against this, and the scheduler plans by it."""

from dataclasses import dataclass
from typing import Any

from ..config import NxDNeuronConfig
from ..modeling.families import recurrent_layers, sliding_windows, takes_audio
from ..modeling.recurrent.state import save_margin
from ..modeling.support import encoder_length
from ..modeling.vision.images import ImageFormat
from ..modeling.vision.towers import DEFAULT_MAX_IMAGES, max_patches


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    num_slots: int
    capacity: int  # tokens in a slot
    max_prompt_length: int
    vocab_size: int | None  # None until a subclass without a config has returned logits
    max_topk: int  # how many tokens the device ranks
    speculation_length: int = 0  # 0 without a verify graph
    embedding_size: int | None = None  # None if a prompt cannot come as embeddings
    returns_logits: bool = True
    continuous_batching: bool = False  # a free slot can take a row while others are decoding
    can_extend: bool = False  # prefill can add to what a slot holds
    can_share_prefill: bool = False  # several prompts can go in one call
    mixed_widths: tuple[int, ...] = ()  # of calls that take any rows at any position, running ones included
    can_copy_slots: bool = False
    can_run_ahead: bool = False  # a decode step can be launched before the last one is read
    can_embed: bool = False
    returns_hidden_states: bool = False
    returns_attentions: bool = False
    windows: tuple[int, ...] = ()  # with `returns_attentions`, each layer's sliding window, or 0
    save_margin: int = 0  # with recurrent layers, how far before a prompt's end a slot saves their state
    max_encoder_length: int = 0  # 0 without an encoder
    takes_audio: bool = False
    image_format: ImageFormat | None = None  # None without a vision tower
    max_images: int = 0  # pictures in a prompt
    max_image_patches: int = 0  # 0 where images come as tiles of one size
    max_loras: int = 0  # how many different adapters can run at once

    @property
    def is_recurrent(self) -> bool:
        """Whether a slot can take back no more than a round of `speculation_length` tokens."""
        return self.save_margin > 0

    @classmethod
    def of_graphs(cls, config: NxDNeuronConfig, model_config: Any, vision_config: Any = None) -> "Capabilities":
        """Those of our own graphs. They follow from the configs, so they are known before anything loads.

        `vision_config` is the whole model's, if it has a tower. The runner adds how calls can be shared, which
        depends on the back end.
        """
        image_format = ImageFormat.of(vision_config) if vision_config and config.max_num_images != 0 else None
        return cls(
            num_slots=config.batch_size,
            capacity=config.sequence_length,
            max_prompt_length=config.max_context_length or config.sequence_length,
            vocab_size=model_config.vocab_size,
            max_topk=config.max_topk,
            speculation_length=config.speculation_length,
            embedding_size=model_config.hidden_size if config.inputs_embeds else None,
            continuous_batching=True,
            can_extend=True,
            can_copy_slots=config.batch_size > 1,
            can_run_ahead=config.async_mode,
            can_embed=config.embeddings,
            returns_hidden_states=config.output_hidden_states,
            returns_attentions=config.output_attentions,
            windows=sliding_windows(model_config) if config.output_attentions else (),
            save_margin=save_margin(config) if recurrent_layers(model_config) else 0,
            max_encoder_length=encoder_length(model_config, config),
            takes_audio=takes_audio(model_config),
            image_format=image_format,
            max_images=(config.max_num_images or DEFAULT_MAX_IMAGES) if image_format else 0,
            max_image_patches=max_patches(image_format, config) if image_format and not image_format.tile else 0,
            max_loras=config.max_loras,
        )

    @property
    def longest_prompt(self) -> int:
        """The most tokens that still leave room for an answer, or else that the encoder reads."""
        return self.max_encoder_length or self.longest_decoder_prompt

    @property
    def longest_decoder_prompt(self) -> int:
        return min(self.capacity - 1, self.max_prompt_length)
