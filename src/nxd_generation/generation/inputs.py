"""From generate()'s tensors to prompts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..requests.options import Options
from ..requests.padding import PaddedBatch
from ..requests.prompts import Prompt
from ..runners.capabilities import Capabilities

AllowedTokens = Callable[[int, Tensor], list[int]]  # transformers' `prefix_allowed_tokens_fn`

_NEED_TOKEN_IDS = (
    "encoder_repetition_penalty",
    "encoder_no_repeat_ngram_size",
    "watermarking_config",
    "forced_bos_token_id",
    "guidance_scale",
)


class Tensors(NamedTuple):
    """What generate() was given, unchecked."""

    input_ids: Any  # (batch, width)
    attention_mask: Any
    embeds: Any  # (batch, width, size)
    allowed_tokens: AllowedTokens | None
    further: dict[str, Any]  # those of a model with an encoder or a vision tower


class Inputs(NamedTuple):
    prompts: list[Prompt]
    # Both are (batch, width). With embeddings alone their width is 0, and the output holds only the new tokens.
    input_ids: Tensor  # as the user padded them
    left_padded: Tensor
    mask: Tensor  # (batch, width) bool, true for the prompts' own columns
    encoder_mask: Tensor | None = None  # the same for an encoder's input; the others are then the decoder's


def read_inputs(tensors: Tensors, options: Options, capabilities: Capabilities) -> Inputs:
    input_ids, attention_mask, embeds, allowed_tokens, _ = tensors
    has_token_ids = embeds is None or input_ids is not None
    if embeds is not None:
        _check_embeds(embeds, input_ids, options, capabilities)
        input_ids = input_ids if has_token_ids else torch.zeros(embeds.shape[:2], dtype=torch.long)
        attention_mask = torch.ones(embeds.shape[:2]) if attention_mask is None else attention_mask
    batch = read_batch(input_ids, attention_mask, options, capabilities)
    return make_inputs(batch, allowed_tokens, embeds, has_token_ids)


def make_inputs(
    batch: PaddedBatch, allowed_tokens: AllowedTokens | None, embeds: Tensor | None = None, has_token_ids: bool = True
) -> Inputs:
    left_padded = batch.left_padded()
    prompts = []
    for index, tokens in enumerate(batch.rows()):
        row_embeds = None if embeds is None else embeds[index].detach().float().cpu()[batch.mask[index]]
        pads = left_padded[index, : -len(tokens)]
        row_allowed = None if allowed_tokens is None else partial(_behind_padding, allowed_tokens, index, pads)
        prompts.append(Prompt(tokens, row_embeds, has_token_ids, row_allowed))
    if not has_token_ids:
        return Inputs(prompts, batch.input_ids[:, :0], left_padded[:, :0], batch.mask)
    return Inputs(prompts, batch.input_ids, left_padded, batch.mask)


def read_batch(input_ids: Any, attention_mask: Any, options: Options, capabilities: Capabilities) -> PaddedBatch:
    if input_ids is None:
        if options.bos_token_id is None:
            raise ValueError("There is no prompt: pass `input_ids`, or a `bos_token_id` to start from.")
        input_ids = [[options.bos_token_id]]
    # As in transformers, a pad that is also an EOS is taken for text.
    pad_token_id = None if options.pad_token_id in options.eos_token_id else options.pad_token_id
    batch = PaddedBatch.read(input_ids, attention_mask, pad_token_id)

    if len(batch.input_ids) > capabilities.num_slots:
        raise ValueError(
            f"The specified batch_size ({len(batch.input_ids)}) exceeds the model's static batch size "
            f"({capabilities.num_slots}). Send fewer rows, or compile with a larger `batch_size`."
        )
    if not batch.input_ids.numel():
        raise ValueError(f"The prompt is empty: `input_ids` has shape {tuple(batch.input_ids.shape)}. Give it a token.")
    lengths = batch.mask.sum(1)
    if not lengths.all():
        raise ValueError(f"The prompt in row {int(lengths.argmin())} is empty: it is all padding. Give it a token.")
    return batch


def _check_embeds(embeds: Any, input_ids: Any, options: Options, capabilities: Capabilities) -> None:
    size = capabilities.embedding_size
    if size is None:
        raise ValueError(
            "`inputs_embeds` needs a graph for them: compile with `inputs_embeds=True` in the config. "
            "A `forward` of your own gets them if `get_required_kwargs` names them."
        )
    if not (isinstance(embeds, Tensor) and embeds.ndim == 3 and embeds.shape[2] == size):
        got = tuple(embeds.shape) if isinstance(embeds, Tensor) else type(embeds).__name__
        raise ValueError(f"`inputs_embeds` must have shape (batch, length, {size}); got {got}.")
    if not embeds.isfinite().all():
        raise ValueError("`inputs_embeds` holds a NaN or an infinity.")
    if options.num_beams > 1:
        raise ValueError("`inputs_embeds` cannot be used with `num_beams`. Pass `input_ids`.")
    if options.prefix_reuse:
        raise ValueError("`inputs_embeds` cannot be used with `prefix_reuse`, which compares tokens.")
    if input_ids is None:
        for name in _NEED_TOKEN_IDS:
            if options.is_on(name):
                raise ValueError(f"`{name}` reads the prompt's tokens, so `inputs_embeds` need `input_ids` too.")
    elif torch.as_tensor(input_ids).shape != embeds.shape[:2]:
        raise ValueError("`inputs_embeds` and `input_ids` must have the same batch and length.")


def _behind_padding(allowed_tokens: AllowedTokens, batch_id: int, pads: Tensor, ids: Tensor) -> list[int]:
    """The user's function sees a row, ids (length,), behind its left padding, pads (n,)."""
    return allowed_tokens(batch_id, torch.cat([pads, ids]))
