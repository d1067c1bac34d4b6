"""A model that answers about images, compiled to static graphs."""

import warnings
from dataclasses import replace
from typing import Any

from transformers import AutoModelForImageTextToText

from ..requests.images import IMAGE_INPUTS, read_images
from ..requests.options import Options
from ..runners.capabilities import Capabilities
from .inputs import Inputs, Tensors, read_inputs
from .model import NeuronModelForCausalLM

_VIDEO_INPUTS = ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts")


class NeuronModelForImageTextToText(NeuronModelForCausalLM):
    """SmolVLM, Gemma 3 and Qwen's vision models. generate() takes all that their processors give.

    Make one with `from_pretrained`, `from_model` or `export`; the constructor is internal.
    """

    input_modalities: Any = ("image", "text")
    _kind = "vision"
    _pipeline_class = AutoModelForImageTextToText
    _further_inputs = (*IMAGE_INPUTS, *_VIDEO_INPUTS)

    @property
    def processor(self) -> Any:
        """transformers' processor of the checkpoint. Set it for a model from `from_model`, to chat and to save it."""
        return self._processor.get(self.tokenizer)

    @processor.setter
    def processor(self, processor: Any) -> None:
        self._processor.set(processor)
        self.tokenizer = self.tokenizer or processor.tokenizer

    def _read_generate_inputs(self, tensors: Tensors, options: Options, capabilities: Capabilities) -> Inputs:
        given = tensors.further
        for name in (name for name in _VIDEO_INPUTS if given.get(name) is not None):
            raise ValueError(f"`{name}` is video, which is not supported. Pass some of its frames as images.")
        has_pixels = given.get("pixel_values") is not None
        if has_pixels and tensors.embeds is not None:
            raise ValueError("`pixel_values` cannot be used with `inputs_embeds`. Pass `input_ids`.")
        inputs = read_inputs(tensors, options, capabilities)
        rows = [prompt.tokens for prompt in inputs.prompts]
        image_format = capabilities.image_format
        is_only_text = not has_pixels and tensors.embeds is None
        if is_only_text and image_format and any(image_format.token in row for row in rows):
            warnings.warn("`input_ids` hold image tokens, but there are no `pixel_values` to fill them.", stacklevel=3)
        images = read_images(rows, given, capabilities)
        return inputs._replace(
            prompts=[replace(prompt, images=own) for prompt, own in zip(inputs.prompts, images, strict=True)]
        )
