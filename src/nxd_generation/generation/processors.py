"""transformers' processors for the options that only the host can apply, built for one unpadded row."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from ..sampling.params import Processor
from .options import SAMPLING_ONLY, Options
from .prompts import check_token_ids

_OFF = Options()


def host_processors(
    options: Options, prompt: list[int], max_length: int, vocab_size: int | None
) -> dict[str, Processor]:
    """By option name. Each call makes new ones, because some keep state."""
    t, eos, length = transformers, list(options.eos_token_id), len(prompt)
    # After a one-token prompt, a forced BOS takes the first place.
    begin = length + (length == 1 and options.forced_bos_token_id is not None)
    builders: dict[str, Callable[[Any], Processor]] = {
        "sequence_bias": t.SequenceBiasLogitsProcessor,
        "encoder_repetition_penalty": lambda x: t.EncoderRepetitionPenaltyLogitsProcessor(
            float(x), torch.tensor([prompt])
        ),
        "no_repeat_ngram_size": t.NoRepeatNGramLogitsProcessor,
        "encoder_no_repeat_ngram_size": lambda x: t.EncoderNoRepeatNGramLogitsProcessor(x, torch.tensor([prompt])),
        "bad_words_ids": lambda x: t.NoBadWordsLogitsProcessor(x, eos or None),
        "forced_bos_token_id": t.ForcedBOSTokenLogitsProcessor,
        "forced_eos_token_id": lambda x: t.ForcedEOSTokenLogitsProcessor(max_length, x),
        "remove_invalid_values": lambda x: t.InfNanRemoveLogitsProcessor(),
        "exponential_decay_length_penalty": lambda x: t.ExponentialDecayLengthPenalty(x, eos, length),
        "suppress_tokens": t.SuppressTokensLogitsProcessor,
        "begin_suppress_tokens": lambda x: t.SuppressTokensAtBeginLogitsProcessor(x, begin),
        "top_h": lambda x: t.TopHLogitsWarper(x),
        "typical_p": t.TypicalLogitsWarper,
        "epsilon_cutoff": t.EpsilonLogitsWarper,
        "eta_cutoff": t.EtaLogitsWarper,
        "watermarking_config": lambda x: _watermark(x, vocab_size),
        "renormalize_logits": lambda x: t.LogitNormalization(),
    }
    processors = {}
    for name, build in builders.items():
        value = getattr(options, name)
        if _is_off(value, getattr(_OFF, name)) or (name in SAMPLING_ONLY and not options.is_sampled):
            continue
        try:
            if name.startswith("forced_") or name.endswith("suppress_tokens"):
                check_token_ids(
                    name, torch.tensor(list(value) if isinstance(value, set) else value).reshape(-1), vocab_size
                )
            processors[name] = build(value)
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            raise ValueError(f"`{name}={value!r}` cannot be used with transformers {t.__version__}: {error}") from None
    return processors


def _is_off(value: Any, off: Any) -> bool:
    return not value if isinstance(value, list | tuple | dict) else value is off or (off is not None and value == off)


def _watermark(config: Any, vocab_size: int | None) -> Processor:
    if isinstance(config, dict):
        config = transformers.WatermarkingConfig.from_dict(config)
    return config.construct_processor(vocab_size, "cpu")


def prefix_constraint(allowed: Callable[[int, Tensor], list[int]], batch_id: int, padding: Tensor) -> Processor:
    """`prefix_allowed_tokens_fn` for one row. The function sees the row behind its left padding (pads,)."""
    return transformers.PrefixConstrainedLogitsProcessor(lambda _, ids: allowed(batch_id, torch.cat([padding, ids])), 1)
