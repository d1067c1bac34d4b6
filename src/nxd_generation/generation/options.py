"""Merges the arguments of generate() with the model's defaults, and honours or refuses each of them."""

import math
import numbers
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from transformers import GenerationConfig

from ..compat import explicit_options
from ..engine.confidence import DEFAULT_WINDOW
from ..messages import check_choice, check_integer, check_number, suggest
from ..sampling.params import DIVERGENCES, MEASURES


@dataclass(frozen=True)
class Options:
    """Every option that has an effect, with the value that leaves it off."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    max_time: float | None = None
    stop_strings: Any = None
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    bos_token_id: int | None = None

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: Any = None
    num_return_sequences: int = 1

    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: Any = False
    guidance_scale: float = 1.0
    negative_prompt_ids: Any = None
    negative_prompt_attention_mask: Any = None

    top_h: float | None = None
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    sequence_bias: Any = None
    encoder_repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: Any = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Any = None
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: Any = None
    suppress_tokens: Any = None
    begin_suppress_tokens: Any = None
    watermarking_config: Any = None
    renormalize_logits: bool = False

    num_assistant_tokens: int | None = None
    num_assistant_tokens_schedule: str = "constant"
    assistant_confidence_threshold: float = 0.0
    prompt_lookup_num_tokens: int | None = None
    max_matching_ngram_size: int = 2
    assistant_early_exit: int | None = None
    assistant_lookbehind: int = 10
    target_lookbehind: int = 10
    assistant_prune_lm_head: bool = False
    block_verification: bool = True
    fsd_threshold: float = 0.0
    fsd_div_type: str = "kl"

    enable_conf: bool = False
    window_size: int = DEFAULT_WINDOW
    threshold: float | None = None
    confidence_measure: str = "top_k"
    deepconf_variant: str | None = None
    deepconf_eta: float | None = None
    deepconf_warmup_confidences: Any = None

    return_dict_in_generate: bool = False
    output_confidences: bool = False
    output_scores: bool = False
    output_logits: bool = False
    output_logprobs: bool = False

    @property
    def is_sampled(self) -> bool:
        return self.do_sample and self.temperature > 0

    @property
    def must_repeat(self) -> bool:
        """Seeded tokens depend on where rounds end, so drafts may not adapt."""
        return self.is_sampled and self.seed is not None

    @property
    def returns_dict(self) -> bool:
        return self.return_dict_in_generate or self.output_logprobs or self.output_confidences

    @property
    def tracks_confidence(self) -> bool:
        return self.enable_conf or self.output_confidences

    @property
    def padding(self) -> int:
        """The token that fills a row after its end."""
        return self.pad_token_id if self.pad_token_id is not None else (*self.eos_token_id, 0)[0]


_HONOURED = {field.name for field in fields(Options)}
# transformers' defaults, where they are not "off".
DEFAULT_CONFIDENCE = 0.4
_DEFAULTS = {"top_k": 50, "assistant_confidence_threshold": DEFAULT_CONFIDENCE}
SCHEDULES = ("constant", "heuristic", "heuristic_transient", "auto")
_DRAFT_LENGTH = ("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold")
_DRAFT_PREFERENCES = (*_DRAFT_LENGTH, "assistant_lookbehind", "target_lookbehind")
SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")

_NO_BEAMS = "only plain beam search is available; for varied answers, sample with `num_return_sequences`"
_OWN_CACHE = "the cache is static and belongs to the model; size it with NxDNeuronConfig"
_COMPILED = "the graphs are compiled when the model loads; choose how with `backend`"
_NO_INTERNALS = "the graphs return no activations; run the transformers model for them"
_DRAFT_MODEL = "draft with `assistant_model`, `prompt_lookup_num_tokens` or `assistant_early_exit`"
# Name: the values that ask for nothing (besides None), and what to do instead.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "num_beam_groups": ((1,), _NO_BEAMS),
    "diversity_penalty": ((0.0,), _NO_BEAMS),
    "constraints": ((), "use `prefix_allowed_tokens_fn`"),
    "force_words_ids": ((), "use `prefix_allowed_tokens_fn`"),
    "penalty_alpha": ((0,), "contrastive search needs hidden states; use sampling"),
    "dola_layers": ((), "DoLa needs hidden states; use sampling"),
    "low_memory": ((False,), _NO_BEAMS),
    "token_healing": ((False,), "trim the prompt's last token and use `prefix_allowed_tokens_fn`"),
    "use_cache": ((True,), _OWN_CACHE),
    "cache_implementation": (("static", "hybrid"), _OWN_CACHE),
    "cache_config": ((), _OWN_CACHE),
    "max_cache_len": ((), _OWN_CACHE),
    "past_key_values": ((), _OWN_CACHE),
    "cache": ((), _OWN_CACHE),
    "return_legacy_cache": ((False,), _OWN_CACHE),
    "continuous_batching_config": ((), _OWN_CACHE),
    "prefill_chunk_size": ((), "set it in NxDNeuronConfig"),
    "compile_config": ((), _COMPILED),
    "disable_compile": ((False,), _COMPILED),
    "output_attentions": ((False,), _NO_INTERNALS),
    "output_hidden_states": ((False,), _NO_INTERNALS),
    "position_ids": ((), "positions follow from `attention_mask`"),
    "token_type_ids": ((), "call the tokenizer with `return_token_type_ids=False`"),
    "seq_ids": ((), "generate() assigns the slots; call `forward` to choose them"),
    "decoder_start_token_id": ((), "only decoder-only models run here"),
    "synced_gpus": ((False,), "tensor-parallel ranks already run in step"),
    "custom_generate": ((), "there is one loop; pass logits processors and stopping criteria to it"),
    "is_assistant": ((False,), "pass this model to ours as `assistant_model`"),
    "assistant_ensemble_weight": ((), "for lossy acceptance, use `fsd_threshold`"),
    "use_mtp": ((False,), _DRAFT_MODEL),
    "speculation_type": ((), f"DFlash and DSpark are not available; {_DRAFT_MODEL}"),
}


def resolve_options(
    defaults: GenerationConfig,
    config: GenerationConfig | None,
    kwargs: Mapping[str, Any],
    has_draft: bool = False,
    draft_defaults: GenerationConfig | None = None,
    translates: bool = False,
    warns: bool = True,
) -> Options:
    """Keywords win over `config`, and that over the draft's and the model's defaults. None turns an option off."""
    kwargs = dict(kwargs)
    if config is not None and not isinstance(config, GenerationConfig):
        raise TypeError(f"`generation_config` must be a GenerationConfig; got {type(config).__name__}.")
    inherited = _unalias(explicit_options(defaults)) if kwargs.pop("use_model_defaults", None) is not False else {}
    given = _unalias(explicit_options(config) if config else {}) | _unalias(kwargs)
    # A checkpoint's file may hold notes for other programs, and a start token that only seq2seq models use.
    for name in inherited.keys() - _HONOURED - _REFUSED.keys():
        del inherited[name]
        if hint := suggest(name, _HONOURED):
            warnings.warn(f"`{name}` in the model's generation config is not an option.{hint}", stacklevel=3)
    inherited.pop("decoder_start_token_id", None)
    inherited.pop("use_cache", None)  # often left off by training
    if draft_defaults is not None:
        inherited |= {
            name: value for name, value in explicit_options(draft_defaults).items() if name in _DRAFT_PREFERENCES
        }
    if "max_length" in given:
        inherited.pop("max_new_tokens", None)

    values: dict[str, Any] = {}
    for name, value in (_DEFAULTS | inherited | given).items():
        if name not in _HONOURED:
            _refuse(name, value, is_inherited=name not in given)
        elif value is not None:
            values[name] = value.tolist() if hasattr(value, "tolist") else value
    eos = values.get("eos_token_id", ())
    values["eos_token_id"] = tuple(eos) if isinstance(eos, list | tuple | set) else (eos,)
    options = Options(**values)
    _validate(options)
    for name in ("length_penalty", "early_stopping"):
        if name in given and options.num_beams == 1 and getattr(options, name) != getattr(Options, name):
            raise ValueError(f"`{name}` needs `num_beams` above 1.")
    _check_draft_options(options, given, has_draft, translates)
    if warns:
        _warn_about_idle_options(options, given)
    return options


def _unalias(values: dict[str, Any]) -> dict[str, Any]:
    if "eos_token_ids" in values:
        if values.get("eos_token_id") not in (None, values["eos_token_ids"]):
            raise ValueError("Pass `eos_token_id` or its alias `eos_token_ids`, not both.")
        values["eos_token_id"] = values.pop("eos_token_ids")
    return values


def _refuse(name: str, value: Any, is_inherited: bool) -> None:
    if name not in _REFUSED:
        raise ValueError(f"`{name}` is not an option of generate().{suggest(name, _HONOURED)}")
    neutral, instead = _REFUSED[name]
    if value is not None and not (isinstance(value, numbers.Number | str) and value in neutral):
        origin = f" It comes from the model's generation config; pass `{name}=None`." if is_inherited else ""
        raise ValueError(f"`{name}` is not supported: {instead}.{origin}")


_INTEGERS = {
    "max_new_tokens": 0,
    "max_length": 1,
    "min_new_tokens": 0,
    "min_length": 0,
    "top_k": -1,
    "num_return_sequences": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "num_assistant_tokens": 0,
    "prompt_lookup_num_tokens": 1,
    "max_matching_ngram_size": 1,
    "assistant_early_exit": 1,
    "assistant_lookbehind": 1,
    "target_lookbehind": 1,
    "window_size": 1,
    "num_beams": 1,
    "bos_token_id": 0,
    "pad_token_id": -math.inf,
}
_NUMBERS = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "top_h": (0, 1),
    "typical_p": (0, 1),
    "epsilon_cutoff": (0, 1),
    "eta_cutoff": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "encoder_repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "max_time": (0, math.inf),
    "assistant_confidence_threshold": (0, 1),
    "fsd_threshold": (0, math.inf),
    "threshold": (-math.inf, math.inf),
    "length_penalty": (-math.inf, math.inf),
    "guidance_scale": (-math.inf, math.inf),
}


def _validate(options: Options) -> None:
    for field in fields(Options):
        name, value = field.name, getattr(options, field.name)
        if value is not None and name in _INTEGERS:
            check_integer(name, value, _INTEGERS[name])
        elif value is not None and name in _NUMBERS:
            check_number(name, value, *_NUMBERS[name])
        elif field.type is bool:
            check_choice(name, value, (True, False))
    check_choice("num_assistant_tokens_schedule", options.num_assistant_tokens_schedule, SCHEDULES)
    check_choice("fsd_div_type", options.fsd_div_type, DIVERGENCES)
    check_choice("confidence_measure", options.confidence_measure, MEASURES)
    for token in options.eos_token_id:
        check_integer("eos_token_id", token, 0)
    check_choice("early_stopping", options.early_stopping, (False, True, "never"))
    if 1 < options.num_beams < options.num_return_sequences:
        raise ValueError("`num_return_sequences` cannot be above `num_beams`.")
    if options.negative_prompt_ids is not None and options.guidance_scale == 1:
        raise ValueError("`negative_prompt_ids` needs a `guidance_scale` other than 1.")
    if options.negative_prompt_attention_mask is not None and options.negative_prompt_ids is None:
        raise ValueError("`negative_prompt_attention_mask` needs `negative_prompt_ids`.")
    if options.num_return_sequences > 1 and not options.is_sampled and options.num_beams == 1:
        raise ValueError("`num_return_sequences` above 1 needs `do_sample=True`: greedy rows would all be the same.")
    if options.max_new_tokens is not None and (options.min_new_tokens or 0) > options.max_new_tokens:
        raise ValueError(
            f"`min_new_tokens` ({options.min_new_tokens}) is above `max_new_tokens` ({options.max_new_tokens})."
        )


def _check_draft_options(options: Options, given: Mapping[str, Any], has_model: bool, translates: bool) -> None:
    """Refuse those that the call's drafter, if it has one, cannot act on."""
    looks_up = options.prompt_lookup_num_tokens is not None
    exits = options.assistant_early_exit is not None
    chosen = {"`prompt_lookup_num_tokens`": looks_up, "`assistant_early_exit`": exits, "a draft model": has_model}
    if sum(chosen.values()) > 1:
        first, second, *_ = (name for name, is_chosen in chosen.items() if is_chosen)
        cure = " To use the first, leave out `assistant_model` or `drafter`, or compile without `draft_model`."
        raise ValueError(f"{first} and {second} are two drafters. Choose one.{cure * has_model}")
    has_model |= exits
    needs = {} if looks_up else {"max_matching_ngram_size": "`prompt_lookup_num_tokens`"}
    if not translates:
        names = ["assistant_lookbehind", "target_lookbehind", "assistant_prune_lm_head"]
        needs |= dict.fromkeys(names, "an `assistant_model` with its `assistant_tokenizer`")
    if not has_model:
        names = ["fsd_threshold", "fsd_div_type", "num_assistant_tokens", "assistant_confidence_threshold"]
        names += [] if looks_up else ["num_assistant_tokens_schedule", "block_verification"]
        needs |= dict.fromkeys(names, "a draft model: pass `assistant_model`, or compile with `draft_model`")
    for name, cure in needs.items():
        neutral = (getattr(Options, name), _DEFAULTS.get(name), None if name == "block_verification" else 0)
        # A checkpoint's own draft length is only a preference.
        if getattr(options, name) not in neutral and (name in given or name not in _DRAFT_PREFERENCES):
            raise ValueError(f"`{name}` needs {cure}.")


def _warn_about_idle_options(options: Options, given: Mapping[str, Any]) -> None:
    neutral = Options()
    if options.fsd_div_type != neutral.fsd_div_type and not options.fsd_threshold and "fsd_threshold" not in given:
        warnings.warn("`fsd_div_type` has no effect without `fsd_threshold`.", stacklevel=4)
    if not options.do_sample and options.temperature > 0:
        idle = [name for name in SAMPLING_ONLY if name in given and getattr(options, name) != getattr(neutral, name)]
        if idle:
            warnings.warn(f"Without `do_sample=True`, these have no effect: {', '.join(idle)}.", stacklevel=4)
    if (options.output_scores or options.output_logits) and not options.returns_dict:
        warnings.warn("Scores and logits are returned only with `return_dict_in_generate=True`.", stacklevel=4)
