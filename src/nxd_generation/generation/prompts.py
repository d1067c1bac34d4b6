"""The front door: padded tensors become plain lists of tokens here, and padding goes no further."""

from typing import Any

import torch
from torch import Tensor

from ..runners.base import Runner
from .options import Options


def read_prompts(input_ids: Any, attention_mask: Any, options: Options, runner: Runner) -> tuple[Tensor, Tensor]:
    """Check the input; gives the ids (batch, width) as int64 and the mask as bool."""
    if input_ids is None:
        if options.bos_token_id is None:
            raise ValueError("There is no prompt: pass `input_ids`, or a `bos_token_id` to start from.")
        input_ids = [[options.bos_token_id]]
    input_ids = _as_matrix("input_ids", input_ids)
    if len(input_ids) > runner.num_slots:
        raise ValueError(
            f"The specified batch_size ({len(input_ids)}) exceeds the model's static batch size ({runner.num_slots}). "
            "Send fewer rows, or compile with a larger `batch_size`."
        )
    if not input_ids.numel():
        raise ValueError(f"The prompt is empty: `input_ids` has shape {tuple(input_ids.shape)}. Give it a token.")
    if input_ids.is_floating_point() or input_ids.dtype == torch.bool:
        raise ValueError(f"`input_ids` must hold integers; got {input_ids.dtype}.")
    input_ids = input_ids.long()
    mask = _infer_mask(input_ids, options) if attention_mask is None else _read_mask(attention_mask, input_ids)

    lengths = mask.sum(1)
    if not lengths.all():
        raise ValueError(f"The prompt in row {int(lengths.argmin())} is empty: it is all padding. Give it a token.")
    longest = int(lengths.max())
    if longest >= runner.capacity:
        raise ValueError(
            f"The input sequence length ({longest}) leaves no room for a new token in the model's static sequence "
            f"length ({runner.capacity}). Shorten the prompt, or compile with a larger `sequence_length`."
        )
    if longest > runner.max_prompt_length:
        raise ValueError(
            f"The input sequence length ({longest}) exceeds `max_context_length` ({runner.max_prompt_length}). "
            "Shorten the prompt, or compile with a larger one."
        )
    check_token_ids("input_ids", input_ids[mask], runner.vocab_size)
    return input_ids, mask


def read_texts(input_ids: Any, attention_mask: Any, runner: Runner) -> tuple[Tensor, Tensor]:
    """The same for scoring, which takes any number of rows and needs no room after them."""
    input_ids = _as_matrix("input_ids", input_ids)
    if input_ids.is_floating_point():
        raise ValueError(f"`input_ids` must hold integers; got {input_ids.dtype}.")
    mask = _read_mask(torch.ones_like(input_ids) if attention_mask is None else attention_mask, input_ids)
    if (longest := max(mask.sum(1).tolist(), default=0)) > runner.capacity:
        raise ValueError(
            f"The input sequence length ({longest}) exceeds the model's static sequence length ({runner.capacity}). "
            "Shorten the text, or compile with a larger `sequence_length`."
        )
    check_token_ids("input_ids", input_ids[mask], runner.vocab_size)
    return input_ids.long(), mask


def check_token_ids(name: str, ids: Tensor, vocab_size: int | None) -> None:
    outside = ids[(ids < 0) | (ids >= vocab_size)] if vocab_size else ids[ids < 0]
    if len(outside):
        size = f" of {vocab_size} tokens" if vocab_size else ""
        raise ValueError(
            f"`{name}` holds the id {int(outside[0])}, which is outside the vocabulary{size}. "
            "Check that the tokenizer is this model's."
        )


def _as_matrix(name: str, value: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(value).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"`{name}` must be a (batch, length) tensor; got {type(value).__name__}. "
            'Call generate(**tokenizer(prompts, padding=True, return_tensors="pt")).'
        ) from None
    if tensor.ndim != 2:
        raise ValueError(f"`{name}` must have shape (batch, length); got {tuple(tensor.shape)}.")
    return tensor


def _read_mask(attention_mask: Any, input_ids: Tensor) -> Tensor:
    mask = _as_matrix("attention_mask", attention_mask)
    if mask.shape != input_ids.shape:
        raise ValueError(
            f"`attention_mask` has shape {tuple(mask.shape)}, but `input_ids` has {tuple(input_ids.shape)}."
        )
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError("`attention_mask` must hold only 0 and 1.")
    mask = mask.bool()
    holes = (_between_first_and_last(mask) != mask).any(1)
    if holes.any():
        raise ValueError(
            f"`attention_mask` has a hole in row {int(holes.int().argmax())}: padding may come before or after "
            "the prompt, not inside it. Remove those tokens."
        )
    return mask


def _infer_mask(input_ids: Tensor, options: Options) -> Tensor:
    """As in transformers, pad tokens are padding unless the pad is also an EOS. Those inside a prompt are text."""
    if options.pad_token_id is None or options.pad_token_id in options.eos_token_id:
        return torch.ones_like(input_ids, dtype=torch.bool)
    return _between_first_and_last(input_ids != options.pad_token_id)


def _between_first_and_last(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) > 0) & (mask.flip(1).cumsum(1) > 0).flip(1)


def pad_left(input_ids: Tensor, mask: Tensor) -> Tensor:
    """input_ids (batch, width) with each row's trailing pads moved to its front."""
    trailing = mask.flip(1).int().argmax(1)
    return torch.stack([row.roll(int(shift)) for row, shift in zip(input_ids, trailing, strict=True)])
