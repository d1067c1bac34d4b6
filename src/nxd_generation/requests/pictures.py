"""From messages with pictures to a prompt. All that can be refused is, before the pictures are decoded."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..pictures.layouts import Layout, layout_of
from ..pictures.limits import TooManyPictures
from ..runners.capabilities import Capabilities
from ..text.chat.content import PicturePart, as_strings, pictures_in, without_sources
from ..text.chat.messages import Message
from ..text.prompts import PromptTooLong, check_length, encode_text, truncated
from .options import Options
from .prompts import Prompt

if TYPE_CHECKING:
    from ..pictures.album import Album

MAX_UNCUT_TOKENS = 2**17  # of the text around pictures, which is tokenised whole before it is cut

# They have an entry for each token, and say no more than the tokens do.
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")

Render = Callable[[Sequence[Message]], str]


class PicturePrompts:
    """`get_processor` gives the model's. Only pictures need it, and with it Pillow."""

    def __init__(self, capabilities: Capabilities, get_processor: Callable[[], Any]) -> None:
        self._capabilities = capabilities
        self._get_processor = get_processor

    def check_settings(self, options: Options) -> None:
        if options.mm_processor_kwargs:
            self._layout("`mm_processor_kwargs` is for pictures").plan([], options.mm_processor_kwargs, 0)

    def check_has_none(self, tokens: list[int], name: str) -> None:
        """For a prompt without pictures, in which nothing would fill their token."""
        image_format = self._capabilities.image_format
        if image_format is not None and image_format.token in tokens:
            raise ValueError(
                f"`{name}` holds the token that stands for a picture (id {image_format.token}), and there is no "
                "picture. Send one as a part of a message, or take the token out of the text."
            )

    def read(self, part: PicturePart, options: Options) -> Any:
        """One picture as a PIL image, which a message can hold in place of its file."""
        self._layout(f"`{part['field']}` is a picture")
        return _open([part], options).decode()[0]

    def encode(
        self, messages: Sequence[Message], render: Render, options: Options, max_tokens: int, keep: int | None
    ) -> Prompt:
        """The prompt is cut to `keep` tokens, if that is given."""
        parts = pictures_in(messages)
        layout = self._layout(f"`{parts[0]['field']}` is a picture")
        self._check_count(parts)
        processor = self._get_processor()
        text = _render(messages, len(parts), render, layout)
        adds_special = bool(options.add_special_tokens)
        unfilled = encode_text(processor.tokenizer, text, MAX_UNCUT_TOKENS if keep else max_tokens, adds_special)
        spare = _spare_tokens(unfilled, processor.tokenizer.convert_tokens_to_ids(layout.placeholder), options)

        album = _open(parts, options)
        plan = layout.plan(album.sizes, options.mm_processor_kwargs or {}, self._capabilities.max_image_patches)
        of_text = len(unfilled) - len(parts)
        least = of_text + plan.num_tokens
        if keep:
            _check_cut(least - keep, spare)
        # /tokenize counts a longer text than fits, which costs little. More pictures than fit would take gigabytes.
        if plan.num_tokens > self._capabilities.longest_prompt or (least > max_tokens and not keep):
            settings = layout.cheaper((self._capabilities.longest_prompt - of_text) // len(parts))
            cheaper = f", or set `mm_processor_kwargs` to {json.dumps(settings)}" if settings else ""
            raise PromptTooLong(
                f"The prompt has {least} tokens or more, of which its pictures take {plan.num_tokens}, and this model "
                f"takes at most {self._capabilities.longest_prompt}. Send fewer pictures or less text{cheaper}."
            )

        inputs = processor(
            text=[text],
            images=[album.decode()],
            images_kwargs=plan.keywords | {"return_tensors": "pt"},
            text_kwargs={"add_special_tokens": adds_special, "verbose": False},
        )
        tokens = list(inputs["input_ids"][0])
        if keep:
            _check_cut(len(tokens) - keep, spare)
            tokens = truncated(tokens, keep, options.truncation_side)
        check_length(tokens, max_tokens)
        return Prompt(tokens, image_inputs={name: value for name, value in inputs.items() if name not in _PER_TOKEN})

    def _layout(self, why: str) -> Layout:
        if not self._capabilities.max_images:
            raise ValueError(
                f"{why}, and this model takes only text. Use a model with a vision tower, and do not compile it with a "
                "`max_num_images` of 0."
            )
        try:
            return layout_of(self._get_processor())
        except ImportError as error:  # a server's client is told, too
            raise ValueError(f"{why}. {error}") from error

    def _check_count(self, parts: Sequence[PicturePart]) -> None:
        if len(parts) > self._capabilities.max_images:
            raise TooManyPictures(
                f"`messages` have {len(parts)} pictures, and the model's `max_num_images` is "
                f"{self._capabilities.max_images}. Send fewer, or compile with a larger one."
            )


def _open(parts: Sequence[PicturePart], options: Options) -> "Album":
    from ..pictures.album import Album  # which imports Pillow

    return Album(parts, options.allowed_media_domains)


def _render(messages: Sequence[Message], count: int, render: Render, layout: Layout) -> str:
    """The text, with one placeholder for each picture and no other."""
    without_pictures = render(as_strings(messages, " "))
    for token in sorted(layout.reserved):
        if token in without_pictures:
            raise ValueError(
                f"`messages` spell `{token}` in their text, which this model would take for a picture. Take it out: "
                "each picture's part marks its own place."
            )
    with contextlib.suppress(ValueError):
        text = render(without_sources(messages))
        if text.count(layout.placeholder) == count:
            return text
    # A template for text, such as one that adds tools, knows no parts.
    text = render(as_strings(messages, layout.written))
    if text.count(layout.placeholder) != count:
        raise ValueError("`messages` have a picture that the chat template leaves out. Move it to a user's message.")
    return text


def _spare_tokens(unfilled: list[int], placeholder: int, options: Options) -> int:
    """How many can be cut before a picture is reached, or the mark that a template puts beside it."""
    from_cut = unfilled if options.truncation_side == "left" else unfilled[::-1]
    return max(from_cut.index(placeholder) - 1, 0) if placeholder in from_cut else 0


def _check_cut(excess: int, spare: int) -> None:
    if excess > spare:
        raise ValueError("`truncate_prompt_tokens` would cut a picture. Raise it, or send fewer pictures or less text.")
