"""The options of transformers that do not work here, each with what to do instead."""

import numbers
from typing import Any

from ..messages import suggest
from .options import SPECS, TEXT_OPTIONS

_EXACT_CACHES = ("dynamic", "dynamic_full", "static", "sliding_window", "hybrid", "hybrid_chunked")

_NO_BEAMS = "only plain beam search is available; for varied answers, sample with `num_return_sequences`"
_OWN_CACHE = "the cache is static and belongs to the model; size it with NxDNeuronConfig"
_COMPILED = "the graphs are compiled when the model loads; choose how with `backend`"
_DRAFT_MODEL = "draft with `assistant_model`, `prompt_lookup_num_tokens` or `assistant_early_exit`"
# Name: the values that ask for nothing (besides None), and what to do instead.
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "num_beam_groups": ((1,), _NO_BEAMS),
    "diversity_penalty": ((0.0,), _NO_BEAMS),
    "constraints": ((), "use `prefix_allowed_tokens_fn`"),
    "force_words_ids": ((), "use `prefix_allowed_tokens_fn`"),
    "penalty_alpha": ((0,), "contrastive search is not available; use sampling"),
    "dola_layers": ((), "DoLa is not available; use sampling"),
    "low_memory": ((False,), _NO_BEAMS),
    "token_healing": ((False,), "trim the prompt's last token and use `prefix_allowed_tokens_fn`"),
    "use_cache": ((True,), _OWN_CACHE),
    "cache_implementation": (_EXACT_CACHES, _OWN_CACHE),
    "cache_config": ((), _OWN_CACHE),
    "max_cache_len": ((), _OWN_CACHE),
    "past_key_values": ((), "pass it as a keyword of generate()"),
    "cache": ((), "pass it as a keyword of generate()"),
    "return_legacy_cache": ((False,), _OWN_CACHE),
    "continuous_batching_config": ((), _OWN_CACHE),
    "prefill_chunk_size": ((), "set it in NxDNeuronConfig"),
    "compile_config": ((), _COMPILED),
    "disable_compile": ((False,), _COMPILED),
    "position_ids": ((), "positions follow from `attention_mask`"),
    "token_type_ids": ((), "call the tokenizer with `return_token_type_ids=False`"),
    "pixel_values": ((), "images need NeuronModelForImageTextToText, and a checkpoint with a vision tower"),
    "seq_ids": ((), "generate() assigns the slots; call `forward` to choose them"),
    "decoder_input_ids": ((), "only an encoder-decoder model has them"),
    "synced_gpus": ((False,), "tensor-parallel ranks already run in step"),
    "custom_generate": ((), "there is one loop; pass logits processors and stopping criteria to it"),
    "is_assistant": ((False,), "pass this model to ours as `assistant_model`"),
    "assistant_ensemble_weight": ((), "for lossy acceptance, use `fsd_threshold`"),
    "use_mtp": ((False,), _DRAFT_MODEL),
    "speculation_type": ((), f"DFlash and DSpark are not available; {_DRAFT_MODEL}"),
}


# In a checkpoint's generation config these say how transformers was to run it, and change no token.
IGNORED_IN_CHECKPOINTS = (
    "use_cache",
    "cache_implementation",
    "cache_config",
    "max_cache_len",
    "return_legacy_cache",
    "continuous_batching_config",
    "prefill_chunk_size",
    "compile_config",
    "disable_compile",
    "low_memory",
    "output_attentions",
    "output_hidden_states",
    # Whisper's own loop reads these.
    "forced_decoder_ids",
    "lang_to_id",
    "no_timestamps_token_id",
    "prev_sot_token_id",
    "task_to_id",
    # These are notes for other programs, which transformers does not apply.
    "stop",
    "stop_token_ids",
    "bad_words",
    *TEXT_OPTIONS,
)


def refuse(name: str, value: Any, is_inherited: bool) -> None:
    """Raise for an option that is not in the table, unless its value asks for nothing."""
    if name not in REFUSED:
        raise ValueError(f"`{name:.80}` is not an option of generate().{suggest(name[:80], SPECS)}")
    neutral, instead = REFUSED[name]
    if value is None or (isinstance(value, numbers.Number | str) and value in neutral):
        return
    message = f"`{name}` is not supported: {instead}."
    if is_inherited:
        message += f" It comes from the model's generation config; pass `{name}=None`, or the flag --unset {name}."
    raise ValueError(message)
