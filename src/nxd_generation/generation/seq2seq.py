"""Encoder-decoder models, compiled to static graphs."""

from collections.abc import Mapping
from typing import Any, NoReturn

from transformers import AutoModelForSeq2SeqLM

from ..modeling.families import takes_audio
from ..requests.options import Options
from ..runners.capabilities import Capabilities
from .adapters import AdapterMethods
from .encoder_inputs import decoder_inputs, read_features, read_text
from .inputs import Inputs, Tensors
from .mixin import NxDGenerationMixin
from .pretrained import NeuronPreTrainedModel


def refuse_encoder_outputs(keywords: Mapping[str, Any]) -> None:
    if keywords.get("encoder_outputs") is not None:
        raise ValueError("`encoder_outputs` is not supported: pass the encoder's input. No slot encodes it twice.")


class EncoderDecoderGeneration(NxDGenerationMixin):
    """generate() where the input goes to an encoder, and the output holds only the decoder's tokens."""

    config: Any
    _pipeline_class = AutoModelForSeq2SeqLM
    _further_inputs = ("decoder_input_ids", "decoder_attention_mask", "encoder_outputs")

    def score(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("`score` is for decoder-only models. For logits, call generate() with `output_logits=True`.")

    def embed(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("`embed` is for decoder-only models.")

    def _read_generate_inputs(self, tensors: Tensors, options: Options, capabilities: Capabilities) -> Inputs:
        if tensors.embeds is not None:
            raise ValueError("`inputs_embeds` is only for decoder-only models. Pass `input_ids`.")
        refuse_encoder_outputs(tensors.further)
        if takes_audio(self.config):
            encoded = read_features(tensors.input_ids, self.config)
        else:
            encoded = read_text(tensors.input_ids, tensors.attention_mask, options, capabilities)
        given = tensors.further
        return decoder_inputs(
            encoded,
            given.get("decoder_input_ids"),
            given.get("decoder_attention_mask"),
            tensors.allowed_tokens,
            options,
        )


class NeuronModelForSeq2SeqLM(EncoderDecoderGeneration, AdapterMethods, NeuronPreTrainedModel):
    """T5 and BART. Make one with `from_pretrained`, `from_model` or `export`; the constructor is internal."""

    _kind = "text"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("This model has no `forward`. For logits, call generate() with `output_logits=True`.")
