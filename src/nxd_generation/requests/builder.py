"""Turns prompts and their options into the engine's requests."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..engine.confidence import ConfidenceWindow
from ..engine.request import NegativePrompt, Request
from ..modeling.lora import Adapter
from ..runners.activations import ActivationLog
from ..runners.capabilities import Capabilities
from ..sampling.params import SamplingParams
from ..text.detokenizer import Detokenizer
from .adapters import choose_adapters
from .deepconf import stopping_threshold, warn_about_window
from .guidance import negative_prompts
from .masks import Masks
from .options import CONSTRAINTS, Options
from .processors import host_processors
from .prompts import Prompt, check_token_ids, for_model
from .sampling import sampling_params
from .stopping import DefaultLength, StopRule, either, transformers_stop_rule, wanted_length
from .supported import check_supported
from .turns import shown_by

_WITH_TOKEN_IDS = (
    "stop_token_ids",
    "eos_token_id",
    "logit_bias",
    "allowed_token_ids",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
)


class _Shared(NamedTuple):
    """What is made once for all requests with the same options."""

    options: Options
    masks: Masks | None
    stop_strings: StopRule | None
    confidence_threshold: float | None


@dataclass
class RequestBuilder:
    """It needs no loaded model, so a front end can check everything before the long work."""

    capabilities: Capabilities
    tokenizer: Any = None
    broadcast: Callable[[Any], Any] | None = None  # the runner's, where processes must draw the same seeds
    warns: bool = True
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # the loaded ones, by name

    @cached_property
    def detokenizer(self) -> Detokenizer:
        return Detokenizer(self.tokenizer)

    def build(self, prompts: Sequence[Prompt], options: Options, default: DefaultLength | None = None) -> list[Request]:
        """`num_return_sequences` requests for each prompt."""
        prompts = [for_model(prompt, options, self.capabilities) for prompt in prompts]
        shared = self._prepare(options)
        options = shared.options
        max_lengths = self._max_lengths(prompts, options, default or DefaultLength())
        negatives = negative_prompts(prompts, options, self.capabilities)
        seeds = self._seeds(options, len(prompts))
        adapters = choose_adapters(options.adapter_names, len(prompts), self.adapters)

        requests = []
        for prompt, max_length, negative, seed, adapter in zip(
            prompts, max_lengths, negatives, seeds, adapters, strict=True
        ):
            if prompt.images and adapter is not None and adapter.changes_tower:
                raise ValueError(
                    "This adapter changes the vision tower too, which cannot swap adapters, so it takes no images "
                    "here. Merge it in, by passing it to `from_pretrained` or the command in place of the model."
                )
            processors = host_processors(options, prompt, max_length, self.capabilities.vocab_size)
            samples = []
            for index in range(options.num_return_sequences):
                if index and options.watermarking_config is not None:  # the one processor that may keep state
                    processors = host_processors(options, prompt, max_length, self.capabilities.vocab_size)
                params = sampling_params(options, prompt, self.capabilities, processors, seed, index)
                samples.append(self._request(prompt, shared, params, max_length, negative))
                samples[-1].adapter = adapter
            if len(samples) > 1:
                group = object()
                for request in samples:
                    request.sample_group = group
            requests += samples
        check_supported(requests, options, self.capabilities)
        return requests

    def build_for_scoring(self, tokens: list[int], adapter: Adapter | None = None) -> Request:
        """A request that scores `tokens` and generates nothing, so it needs no room after them."""
        if len(tokens) > self.capabilities.capacity:
            raise ValueError(
                f"The input sequence length ({len(tokens)}) exceeds the model's static sequence length "
                f"({self.capabilities.capacity}). Shorten the text, or compile with a larger `sequence_length`."
            )
        check_token_ids("input_ids", tokens, self.capabilities.vocab_size)
        params = SamplingParams(prompt_length=len(tokens))
        return Request(tokens, params, len(tokens), scores_prompt=True, adapter=adapter)

    def _prepare(self, options: Options) -> _Shared:
        vocab_size = self.capabilities.vocab_size
        for name in _WITH_TOKEN_IDS:
            check_token_ids(name, getattr(options, name), vocab_size)
        if options.forced_bos_token_id is not None:
            check_token_ids("forced_bos_token_id", [options.forced_bos_token_id], vocab_size)
        for name in filter(options.is_on, ("stop_strings", "stop", "bad_words", *CONSTRAINTS)):
            if self.tokenizer is None:
                raise ValueError(f"`{name}` needs a tokenizer: pass `tokenizer=` to generate().")

        masks = None
        if options.is_masked:
            if vocab_size is None:
                raise ValueError(f"`{options.grammar_option}` needs the model's `config.vocab_size`.")
            masks = Masks(options, self.tokenizer, self.detokenizer, vocab_size)
        if options.bad_words:
            spellings = [spelling for word in options.bad_words for spelling in (word, f" {word.lstrip()}")]
            banned = filter(None, map(self.detokenizer.tokens_of, spellings))
            options = replace(options, bad_words_ids=[*(options.bad_words_ids or ()), *banned])
        stop_strings = transformers_stop_rule(self.tokenizer, options.stop_strings) if options.stop_strings else None
        return _Shared(options, masks, stop_strings, stopping_threshold(options))

    def _max_lengths(self, prompts: Sequence[Prompt], options: Options, default: DefaultLength) -> list[int]:
        capacity = self.capabilities.capacity
        max_lengths = []
        for prompt in prompts:
            length = len(prompt.tokens)
            wanted = wanted_length(length, options)
            max_lengths.append(wanted or min(default.of(length, options), capacity))
        if self.warns and max(max_lengths) > capacity:
            warnings.warn(
                f"The prompt and its budget come to {max(max_lengths)} tokens, but the model's `sequence_length` is "
                f"{capacity}. Generation stops there, with the reason `length`.",
                stacklevel=5,
            )
        max_lengths = [min(length, capacity) for length in max_lengths]
        if self.warns and options.enable_conf:
            budgets = [length - len(prompt.tokens) for length, prompt in zip(max_lengths, prompts, strict=True)]
            warn_about_window(options.window_size, max(budgets))
        return max_lengths

    def _seeds(self, options: Options, count: int) -> Sequence[int]:
        if isinstance(options.seed, tuple):
            if len(options.seed) != count:
                raise ValueError(
                    f"`seed` has {len(options.seed)} values; give one, or one for each of the {count} prompts."
                )
            return options.seed
        if options.seed is not None or not options.is_sampled:
            return [options.seed or 0] * count
        # From torch's generator, so that torch.manual_seed and transformers.set_seed make a call repeat.
        seeds = torch.randint(2**62, (count,)).tolist()
        return self.broadcast(seeds) if self.broadcast else seeds

    def _request(
        self, prompt: Prompt, shared: _Shared, params: SamplingParams, max_length: int, negative: list[int] | None
    ) -> Request:
        options = shared.options
        request = Request(
            tokens=list(prompt.tokens),
            params=params,
            max_length=max_length,
            max_time=options.max_time,
            stop=either(shared.stop_strings, self._stop_rule(options, prompt, params)),
            keep_scores=options.returns_dict and options.output_scores,
            keep_logits=options.returns_dict and options.output_logits,
            scores_prompt=prompt.is_scored,
            num_prompt_top=prompt.num_top,
            must_repeat=options.must_repeat,
            prefix_reuse=options.prefix_reuse,
            cache_salt=options.cache_salt,
            images=prompt.images,
        )
        if shared.confidence_threshold is not None:
            request.confidence_window = ConfidenceWindow(options.window_size, shared.confidence_threshold)
        if shared.masks is not None:
            request.masker = shared.masks.after(prompt.tokens)
        if prompt.embeds is not None:
            request.embeds = prompt.embeds
            request.cache_salt = object()  # its tokens do not say what its cache holds
        if prompt.encoder_input is not None:
            request.encoder_input = prompt.encoder_input
            request.cache_salt = (options.cache_salt, prompt.encoder_input.digest)
        if prompt.past:
            request.past = prompt.past
            request.cache_salt = object()
        if options.returns_dict and (names := _activation_names(options, prompt)):
            request.activations = ActivationLog(names)
        if negative is not None:
            request.negative = NegativePrompt(list(negative), options.guidance_scale)
            room = self.capabilities.capacity - len(negative)
            request.max_length = min(max_length, params.prompt_length + room)
        return request

    def _stop_rule(self, options: Options, prompt: Prompt, params: SamplingParams) -> StopRule | None:
        if not options.stop:
            return None
        starts_text = self.starts_text(prompt.tokens, options)
        shown = shown_by(options, self.tokenizer, self.detokenizer)
        return shown.stop_rule(options.stop, params.prompt_length, params.min_new_tokens, starts_text)

    def starts_text(self, prompt: Sequence[int], options: Options) -> bool:
        """Whether the answer is a text of its own, and not the rest of the prompt's."""
        if self.capabilities.max_encoder_length:
            prompt = prompt[1:]  # the start token is no text, whatever the tokenizer calls it
        return options.chat_turn or not any(map(self.detokenizer.is_text, prompt))


def _activation_names(options: Options, prompt: Prompt) -> tuple[str, ...]:
    names = ["hidden_states"] if options.output_hidden_states else []
    if options.output_attentions:
        names += ["attentions", "cross_attentions"] if prompt.encoder_input else ["attentions"]
    return tuple(names)
