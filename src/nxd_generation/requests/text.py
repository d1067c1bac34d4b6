"""Requests for the front ends that deal in text: the command and the server."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..engine.request import Request
from ..text.chat.content import pictures_in
from ..text.chat.messages import Message
from ..text.chat.turn import TurnParser
from ..text.detokenizer import Detokenizer, TextStream
from ..text.prompts import check_length, encode_part, encode_text, truncated
from .answers import AnswerReader
from .builder import RequestBuilder
from .options import CHAT_OPTIONS, CONSTRAINTS, SAMPLING_ONLY, SPECS, TEXT_DEFAULTS, Options, Scope
from .pictures import PicturePrompts
from .prompts import Prompt, check_prompt
from .resolve import OptionResolver
from .stopping import DefaultLength, wanted_length
from .turns import format_of, shown_by, template_of, turn_after

Messages = list[Message]

# They change nothing in an answer without tools or reasoning, and clients send them to every model.
_IDLE_WITHOUT_CHAT = ("parallel_tool_calls", "include_reasoning", "tool_choice")


class TextRequests:
    """`settings` are options for all requests, such as a command's flags. They are checked at once.

    They outrank the front end's own `defaults`, and those the checkpoint's. `get_processor` gives a vision model's.
    """

    def __init__(
        self,
        resolver: OptionResolver,
        builder: RequestBuilder,
        settings: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
        get_processor: Callable[[], Any] = lambda: None,
    ) -> None:
        self.builder = builder
        self.tokenizer = builder.tokenizer
        self._settings = imply_sampling(settings)
        self._defaults = {**TEXT_DEFAULTS, **(defaults or {})}
        self._shared_options: dict[bool, Options] = {}  # of the requests that give none, by whether they are chats
        self._resolver = replace(resolver, warns=False, deals_in_text=True)
        self.base_options = replace(resolver, deals_in_text=True).resolve(self._settings, defaults=self._defaults)
        self.pictures = PicturePrompts(builder.capabilities, get_processor)
        self.pictures.check_settings(self.base_options)

    @property
    def generation_config(self) -> Any:
        return self._resolver.generation_config

    def with_defaults(self, defaults: Mapping[str, Any]) -> "TextRequests":
        other = copy.copy(self)
        other._defaults = self._defaults | dict(defaults)
        other._shared_options = {}
        return other

    def options(self, is_chat: bool, given: Mapping[str, Any] | None = None) -> Options:
        """The settings, under what one request has `given`."""
        if given:
            return self._resolve(is_chat, imply_sampling(given))
        if is_chat not in self._shared_options:
            self._shared_options[is_chat] = self._resolve(is_chat, {})
        return self._shared_options[is_chat]

    def _resolve(self, is_chat: bool, given: dict[str, Any]) -> Options:
        defaults = self._defaults | {"chat_turn": is_chat} | self._settings
        if given.get("chat_template_kwargs") or given.get("reasoning_effort"):
            given["chat_template_kwargs"] = self._template_variables(given)
        if is_chat and "mm_processor_kwargs" in given:
            shared = self.base_options.mm_processor_kwargs or {}
            given["mm_processor_kwargs"] = shared | (given["mm_processor_kwargs"] or {})
        if any(given.get(name) is not None for name in CONSTRAINTS):
            replaced = (*CONSTRAINTS, "response_format")
            defaults = {name: value for name, value in defaults.items() if name not in replaced}
        if not is_chat:
            defaults = {name: value for name, value in defaults.items() if name not in CHAT_OPTIONS}
        options = self._resolver.resolve(given, defaults=defaults)
        if not (is_chat and options.chat_turn):
            _refuse_chat_options(options)
        self.pictures.check_settings(options)

        calls = format_of(options, self.tokenizer).calls
        if calls is None or options.ignore_eos:
            return options
        ends = self.builder.detokenizer.added_ids(calls.ends_of_turn)
        return replace(options, eos_token_id=tuple(dict.fromkeys((*options.eos_token_id, *ends))))

    def settings_for(self, is_chat: bool) -> Options:
        """For a front end whose prompts are all chats, or none. A setting that would do nothing there is refused."""
        if not is_chat:
            _refuse_chat_options(self.base_options, Scope.SESSION)
        return self.options(is_chat)

    def _template_variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A request's own, over those of the settings. Its effort outranks their switch for thinking."""
        shared = dict(self.base_options.chat_template_kwargs or {})
        if given.get("reasoning_effort"):
            shared.pop("enable_thinking", None)
            shared.pop("reasoning_effort", None)
        name = "chat_template_kwargs"
        return shared | SPECS[name].kind.read(name, given.get(name) or {})

    def encode(self, prompt: str | list[int] | Messages, options: Options) -> Prompt:
        """Raises PromptTooLong, at a cost that does not grow with the excess, if there is no room to answer."""
        encoded = self.tokenize(prompt, options, self.builder.capabilities.longest_prompt)
        name = "messages" if _is_chat(prompt) else "prompt"
        check_prompt(encoded.tokens, self.builder.capabilities, name)
        if not encoded.image_inputs:
            self.pictures.check_has_none(encoded.tokens, name)
        return encoded

    def tokenize(self, prompt: Any, options: Options, max_tokens: int) -> Prompt:
        """`prompt` is a text, token ids or messages."""
        count = options.truncate_prompt_tokens
        if count is not None:
            count = self._room_for_prompt(options) if count < 0 else min(count, max_tokens + 1)
        if pictures_in(prompt):
            return self.pictures.encode(prompt, partial(self._render, options=options), options, max_tokens, count)
        return Prompt(self._tokens_of(prompt, options, max_tokens, count))

    def _tokens_of(self, prompt: Any, options: Options, max_tokens: int, count: int | None) -> list[int]:
        is_chat = _is_chat(prompt)
        if not is_chat and not isinstance(prompt, str):
            return truncated(prompt, count, options.truncation_side) if count else prompt

        text = self._render(prompt, options) if is_chat else prompt
        add_special_tokens = not is_chat if options.add_special_tokens is None else options.add_special_tokens
        if count is None:
            return encode_text(self.tokenizer, text, max_tokens, add_special_tokens)
        tokens = encode_part(self.tokenizer, text, count, options.truncation_side, add_special_tokens)
        check_length(tokens, max_tokens)
        return tokens

    def _room_for_prompt(self, options: Options) -> int:
        capabilities = self.builder.capabilities
        beside_answer = capabilities.capacity - (options.max_new_tokens or 0)
        if capabilities.max_encoder_length or beside_answer < 1:
            return capabilities.longest_prompt
        return min(beside_answer, capabilities.longest_prompt)

    def _render(self, messages: Sequence[Message], options: Options) -> str:
        template = template_of(options, self.tokenizer)
        return template.render(
            messages,
            options.tools,
            must_show_tools=options.uses_tools,
            add_generation_prompt=options.add_generation_prompt and not options.continue_final_message,
            continue_final_message=options.continue_final_message,
            **template.variables(options.chat_template_kwargs or {}, options.reasoning_effort),
        )

    def check_length(self, prompt: list[int], options: Options) -> None:
        """Raise now what `build` would raise about the prompt's length."""
        if not self._has_checkpoints_max_length(options):
            wanted_length(len(prompt), options)

    def build(self, prompts: Sequence[Prompt], options: Options, default_new_tokens: int) -> list[Request]:
        default = DefaultLength(default_new_tokens)
        if self._has_checkpoints_max_length(options):
            default = DefaultLength(default_new_tokens, options.max_length)
            options = replace(options, max_length=None)
        return self.builder.build(prompts, options, default)

    def _has_checkpoints_max_length(self, options: Options) -> bool:
        """That is only a default budget here, and no reason to refuse a longer prompt."""
        return options.max_length is not None and options.max_length == self.generation_config.max_length

    def reader(self, request: Request, options: Options, key: str = "") -> AnswerReader:
        """Takes the request's answer apart. The ids of its calls follow from `key`."""
        detokenizer = self.builder.detokenizer
        turn = turn_after(request.tokens[: request.params.prompt_length], options, self.tokenizer, detokenizer)
        stream = self._text_stream(request, options, shown_by(options, self.tokenizer, detokenizer))
        return AnswerReader(stream, TurnParser(turn) if turn else None, options, key)

    def plain_reader(self, request: Request, options: Options) -> AnswerReader:
        """Gives all that the model wrote as content."""
        detokenizer = self.builder.detokenizer
        shown = detokenizer if options.skip_special_tokens else detokenizer.showing(detokenizer.special)
        return AnswerReader(self._text_stream(request, options, shown), None, options)

    def _text_stream(self, request: Request, options: Options, shown: Detokenizer) -> TextStream:
        starts_text = self.builder.starts_text(request.tokens[: request.params.prompt_length], options)
        min_tokens = request.params.min_new_tokens
        return TextStream(shown, options.stop, starts_text, min_tokens, options.include_stop_str_in_output)


def _is_chat(prompt: Any) -> bool:
    return bool(prompt) and isinstance(prompt[0], dict)


def _refuse_chat_options(options: Options, *also: Scope) -> None:
    for name in filter(options.is_on, CHAT_OPTIONS):
        if name not in _IDLE_WITHOUT_CHAT and SPECS[name].scope in (Scope.REQUEST, *also):
            raise ValueError(f"`{name}` is for a turn of a chat, and this prompt does not go through a chat template.")


def imply_sampling(given: Mapping[str, Any]) -> dict[str, Any]:
    """Whoever sets a temperature or a filter, or asks for several answers without beams, means to sample."""
    named = {name: value for name, value in given.items() if value is not None}
    wants_several = named.get("num_return_sequences", 1) != 1 and named.get("num_beams", 1) == 1
    if wants_several or named.keys() & set(SAMPLING_ONLY):
        return {"do_sample": True, **given}
    return dict(given)
