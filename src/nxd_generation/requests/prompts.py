"""A prompt without padding, and the checks that it must pass whichever way it came."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ..modeling.vision.images import Image
from ..runners.capabilities import Capabilities
from ..runners.encoder_input import EncoderInput
from ..sampling.params import Processor
from ..text.prompts import PromptTooLong
from .images import read_images
from .options import Options


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    embeds: Tensor | None = None  # (length, size), in place of the tokens' own
    has_token_ids: bool = True  # otherwise `tokens` only stand in for `embeds`
    allowed_tokens: Callable[[Tensor], list[int]] | None = None  # those that may follow a row (length,)
    is_scored: bool = False  # its own tokens' log-probabilities are wanted
    num_top: int = 0  # and those of this many of the likeliest in each one's place
    encoder_input: EncoderInput | None = None  # then `tokens` are the decoder's
    past: Sequence[tuple[Tensor, Tensor]] = ()  # see Request
    processors: Mapping[str, Processor] = field(default_factory=dict)  # its own, by their place in the host's order
    image_inputs: Mapping[str, Any] = field(default_factory=dict)  # what a processor gave beside these tokens
    images: Sequence[Image] = ()  # made of those


def start_token(options: Options) -> int:
    """What a decoder behind an encoder starts from."""
    for token in (options.decoder_start_token_id, options.bos_token_id):
        if token is not None:
            return token
    raise ValueError("The model's generation config has no `decoder_start_token_id`. Pass one.")


def for_model(prompt: Prompt, options: Options, capabilities: Capabilities) -> Prompt:
    """The checked prompt. If the model has an encoder, a front end's plain tokens are for that."""
    if prompt.image_inputs:
        (images,) = read_images([prompt.tokens], prompt.image_inputs, capabilities)
        prompt = replace(prompt, images=images)
    if prompt.images and prompt.is_scored:
        raise ValueError("`echo` and `prompt_logprobs` cannot be used with images. Leave them out.")
    if not capabilities.max_encoder_length:
        check_prompt(prompt.tokens, capabilities)
        return prompt
    if prompt.is_scored:
        raise ValueError("`echo` and `prompt_logprobs` cannot give log-probabilities: an encoder's input has none.")
    if prompt.encoder_input is None:
        check_prompt(prompt.tokens, capabilities)
        prompt = replace(prompt, tokens=[start_token(options)], encoder_input=EncoderInput.of_tokens(prompt.tokens))
    elif prompt.encoder_input.is_text:
        check_prompt(prompt.encoder_input.tokens, capabilities)
    _check_decoder_prompt(prompt.tokens, capabilities, "decoder_input_ids")
    return prompt


def check_prompt(tokens: list[int], capabilities: Capabilities, name: str = "input_ids") -> None:
    """Raise unless the model can answer these tokens."""
    if capabilities.takes_audio:
        raise ValueError(f"`{name}` is text, and this model takes audio. Use `transcribe` or /v1/audio/transcriptions.")
    if not tokens:
        raise ValueError(f"`{name}` is empty. Give the prompt a token.")
    limit = capabilities.max_encoder_length
    if not limit:
        return _check_decoder_prompt(tokens, capabilities, name)
    if len(tokens) > limit:
        raise PromptTooLong(
            f"The input sequence length ({len(tokens)}) exceeds `max_encoder_length` ({limit}). Shorten the prompt, "
            "for example with the tokenizer's `truncation=True`, or compile with a larger one."
        )
    check_token_ids(name, tokens, capabilities.vocab_size)


def _check_decoder_prompt(tokens: list[int], capabilities: Capabilities, name: str) -> None:
    cure = f"Shorten the prompt to at most {capabilities.longest_decoder_prompt} tokens"
    if len(tokens) >= capabilities.capacity:
        raise PromptTooLong(
            f"The input sequence length ({len(tokens)}) leaves no room for a new token in the model's static sequence "
            f"length ({capabilities.capacity}). {cure}, or compile with a larger `sequence_length`."
        )
    if len(tokens) > capabilities.max_prompt_length:
        raise PromptTooLong(
            f"The input sequence length ({len(tokens)}) exceeds `max_context_length` "
            f"({capabilities.max_prompt_length}). {cure}, or compile with a larger one."
        )
    check_token_ids(name, tokens, capabilities.vocab_size)


def check_token_ids(name: str, ids: Collection[int], vocab_size: int | None) -> None:
    if not ids:
        return
    outside = min(ids) if min(ids) < 0 else max(ids)
    if outside < 0 or (vocab_size is not None and outside >= vocab_size):
        size = f" of {vocab_size} tokens" if vocab_size else ""
        raise ValueError(
            f"`{name}` holds the id {outside}, which is outside the vocabulary{size}. "
            "Check that the tokenizer is this model's."
        )
