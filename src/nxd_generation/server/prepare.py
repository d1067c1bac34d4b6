"""From a request's body to the engine's requests. This runs beside the engine's thread, never on it."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch
from jinja2 import TemplateError

from ..compat import explicit_options
from ..engine.request import Request
from ..engine.speculation import Speculation
from ..generation.assistants import Assistant
from ..generation.options import SAMPLING_ONLY, Options
from ..generation.requests import make_requests
from ..stats import Stats
from .errors import ApiError
from .grammar import Grammars, Masker
from .protocol import Body, ChatBody, CompletionBody, GenerateFields
from .settings import ServerSettings
from .text import Detokenizer

COMPLETION_TOKENS = 16  # OpenAI's default


class Preparer:
    """`options` are generate()'s: the drafter, and defaults that outrank the checkpoint's."""

    def __init__(self, model: Any, options: Mapping[str, Any], settings: ServerSettings) -> None:
        self.model, self.runner, self.tokenizer, self.settings = model, model._runner, model.tokenizer, settings
        self.defaults = dict(options)
        self.assistant = Assistant.taken_from(self.defaults, model, self.tokenizer)
        # transformers would fall back on a top-k of 50, which no client of this API expects.
        self.defaults.setdefault("top_k", explicit_options(model.generation_config).get("top_k", 0))
        self.base = self._resolve({})
        if self.base.num_beams > 1 or self.base.guidance_scale != 1:
            raise ValueError("Beam search and guidance work in generate() only. Pass --num_beams 1.")
        speculation = self.speculation(Stats())
        self._has_draft_logits = speculation is not None and speculation.drafter.has_logits
        self.detokenizer = Detokenizer(self.tokenizer)
        self._grammars = Grammars(self.tokenizer, self.runner.vocab_size, self.base.eos_token_id)

    def speculation(self, stats: Stats) -> Speculation | None:
        # A drafter for greedy rows is lossless for sampled ones too.
        return self.assistant.for_any_requests(self.runner, dataclasses.replace(self.base, do_sample=False), stats)

    def _resolve(self, given: Mapping[str, Any]) -> Options:
        return self.assistant.resolve({**self.defaults, **given}, warns=False)

    def requests(self, body: Body) -> list[Request]:
        """`n` for each prompt."""
        try:
            options, matcher, bias = self._options(body), self._matcher(body), self._bias(body)
            return [
                self._complete(request, body, bias, matcher)
                for prompt in self._prompts(body)
                for request in self._for_prompt(prompt, body, options)
            ]
        except ValueError as error:
            named = re.match(r"`(\w+)`", str(error))
            raise ApiError(400, str(error), named and named[1]) from None

    def _options(self, body: Body) -> Options:
        given = {name: getattr(body, name) for name in GenerateFields.model_fields if getattr(body, name) is not None}
        if given.keys() & set(SAMPLING_ONLY) or (body.n or 1) > 1:
            given["do_sample"] = True
        if body.ignore_eos:
            given["eos_token_id"] = None
        if given.get("fsd_threshold") and not self._has_draft_logits:
            raise ValueError("`fsd_threshold` needs a server with a draft model that shares the target's tokenizer.")
        if None not in (body.max_tokens, body.max_completion_tokens) and body.max_tokens != body.max_completion_tokens:
            raise ValueError("`max_tokens` and `max_completion_tokens` differ. Give one of them.")
        return dataclasses.replace(self._resolve(given), num_return_sequences=body.n or 1)

    def _prompts(self, body: Body) -> list[list[int]]:
        if isinstance(body, CompletionBody):
            return [
                self.tokenizer.encode(each, verbose=False) if isinstance(each, str) else each for each in body.prompts
            ]
        assert isinstance(body, ChatBody)
        if not self.tokenizer.chat_template:
            raise ValueError("`messages` need a chat template, and this model has none. Use /v1/completions.")
        try:
            text = self.tokenizer.apply_chat_template(body.plain_messages(), add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            raise ValueError(f"`messages` were refused by the model's chat template: {error}") from None
        return [self.tokenizer.encode(text, add_special_tokens=False, verbose=False)]

    def _for_prompt(self, prompt: list[int], body: Body, options: Options) -> list[Request]:
        name, runner = "messages" if isinstance(body, ChatBody) else "prompt", self.runner
        if not prompt:
            raise ValueError("`prompt` is empty.")
        longest = min(runner.capacity - 1, runner.max_prompt_length)
        if len(prompt) > longest:
            message = f"The prompt has {len(prompt)} tokens, and this model takes at most {longest}. Shorten it."
            raise ApiError(400, message, name, "context_length_exceeded")
        if not 0 <= min(prompt) <= max(prompt) < runner.vocab_size:
            raise ValueError(f"`{name}` holds a token outside the vocabulary of {runner.vocab_size}.")
        fallback = runner.capacity if isinstance(body, ChatBody) else COMPLETION_TOKENS
        asked = (
            body.max_completion_tokens,
            body.max_tokens,
            options.max_new_tokens,
            max(fallback, body.min_tokens or 0),
        )
        budget = next(count for count in asked if count is not None)
        if (body.min_tokens or 0) > budget:
            raise ValueError(f"`min_tokens` is above `max_tokens`, {budget}.")
        options = dataclasses.replace(
            options,
            max_new_tokens=min(budget, runner.capacity - len(prompt)),
            min_new_tokens=options.min_new_tokens if body.min_tokens is None else body.min_tokens,
            stop_strings=None,
        )
        return make_requests(torch.tensor([prompt]), [len(prompt)], options, runner, self.tokenizer, None)

    def stops(self, body: Body) -> list[str]:
        own = self.base.stop_strings or []
        if body.stop is not None or _is_constrained(body):
            return body.stops
        return [own] if isinstance(own, str) else list(own)

    def _bias(self, body: Body) -> dict[int, float]:
        size, bias = self.runner.vocab_size, body.logit_bias or {}
        if not all(key.isascii() and key.isdigit() and len(key) < 10 and int(key) < size for key in bias):
            raise ValueError(f"`logit_bias` must have token ids below {size} as its keys.")
        return {int(key): value for key, value in bias.items()}

    def _matcher(self, body: Body) -> Any:
        if body.response_format is None or not _is_constrained(body):
            return None
        for name in ("stop", "min_tokens", "ignore_eos"):
            if getattr(body, name):
                raise ValueError(f"`{name}` cannot be used with `response_format`: the schema decides where text ends.")
        return self._grammars.compile(body.response_format)

    def _complete(self, request: Request, body: Body, bias: dict[int, float], matcher: Any) -> Request:
        top, length = body.num_top_logprobs, len(request.tokens)
        request.params = dataclasses.replace(
            request.params,
            logit_bias=bias,
            is_masked=matcher is not None,
            min_length=0 if matcher else request.params.min_length,
            logprobs=top is not None,
            top_logprobs=top or 0,
        )
        if body.min_tokens and self.stops(body):
            raise ValueError("`min_tokens` holds back only the EOS token, and cannot be used with `stop`.")
        request.stop = self.detokenizer.stop_rule(self.stops(body), length)
        request.next_mask = matcher and Masker(matcher.deep_copy(), length)
        request.reuses_prefix = self.settings.prefix_reuse
        request.scores_prompt = bool(getattr(body, "echo", False)) and top is not None
        return request


def _is_constrained(body: Body) -> bool:
    return body.response_format is not None and body.response_format.type != "text"
