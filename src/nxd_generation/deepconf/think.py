"""The whole method, on one generate() call."""

from collections.abc import Callable
from typing import Any

import torch

from ..client.text_client import TextClient
from ..compat import explicit_options
from ..engine.confidence import SCORES
from ..generation.mixin import ON_STEP, NxDGenerationMixin
from ..messages import check_choice, check_integer, check_number
from ..requests.deepconf import share_to_keep
from ..requests.options import DEFAULT_WINDOW, PICTURE_OPTIONS
from ..requests.prompts import Prompt
from ..text.chat.content import pictures_in
from ..text.chat.messages import read_messages
from ..text.chat.template import ChatTemplate
from ..text.prompts import encode_text
from .answers import EXTRACTORS, Extractor
from .supervisor import Supervisor
from .voting import DeepThinkResult, Trace, count_votes

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 0}  # the paper's
_OURS = {
    "num_return_sequences": "use `budget`",
    "deepconf_variant": "use `variant`",
    "deepconf_eta": "use `eta`",
    "deepconf_warmup_confidences": "use `warmup_traces` or `threshold`",
    "num_beams": "traces are sampled",
    "enable_conf": "use `mode`",
    "output_confidences": "each trace has its `confidences`",
    "return_dict_in_generate": "the result holds every trace",
}


def deep_think(
    model: NxDGenerationMixin,
    tokenizer: Any,
    prompt: Any,
    *,
    mode: str = "online",
    budget: int = 64,
    warmup_traces: int = 16,
    variant: str | None = None,
    eta: float | None = None,
    threshold: float | None = None,
    window_size: int = DEFAULT_WINDOW,
    consensus: float | None = 0.95,
    score: str | None = "lowest_group",
    extract_answer: str | Callable[[str], Any] = "auto",
    on_trace: Callable[[Trace], None] | None = None,
    **options: Any,
) -> DeepThinkResult:
    """Sample up to `budget` answers to `prompt`, and vote by confidence. See docs/deepconf.md.

    `prompt` is a question, a list of chat messages, or token ids. `options` go to generate().
    """
    if not isinstance(model, NxDGenerationMixin):
        raise TypeError(f"`model` must be one of our models; got {type(model).__name__}. Compile it with `from_model`.")
    check_settings(mode, budget, warmup_traces, variant, eta, threshold, window_size, consensus, score, extract_answer)
    for_pictures = {name: options.pop(name) for name in PICTURE_OPTIONS if name in options}
    encoded, is_chat = _encode(model, tokenizer, prompt, for_pictures)
    options = _generate_options(options, is_chat, model.neuron_config.sequence_length)
    is_online = mode == "online"
    supervisor = Supervisor(
        decode=lambda tokens: tokenizer.decode(tokens, skip_special_tokens=True),
        extractor=Extractor(extract_answer, extract_answer) if callable(extract_answer) else EXTRACTORS[extract_answer],
        score=score,
        window=window_size,
        warmup=min(warmup_traces, budget) if is_online else budget,
        eta=share_to_keep(variant or ("high" if is_online else None), eta),
        threshold=threshold,
        consensus=consensus if is_online else None,
        is_online=is_online,
        on_trace=on_trace,
    )
    options |= {"num_return_sequences": budget, "output_confidences": True, "tokenizer": tokenizer, ON_STEP: supervisor}
    input_ids = torch.tensor([encoded.tokens], dtype=torch.long)
    stats = model.generate(input_ids, torch.ones_like(input_ids), **encoded.image_inputs, **options).stats
    votes = count_votes(supervisor.traces, is_weighted=score is not None)
    return DeepThinkResult(
        answer=next(iter(votes), None),
        votes=votes,
        traces=supervisor.traces,
        threshold=supervisor.threshold,
        tokens_spent=stats.generated_tokens + supervisor.dropped_tokens,
        occupancy=supervisor.busy_slots / supervisor.offered_slots if supervisor.offered_slots else 1.0,
        stats=stats,
    )


def check_settings(
    mode: str = "online",
    budget: int = 1,
    warmup_traces: int = 1,
    variant: str | None = None,
    eta: float | None = None,
    threshold: float | None = None,
    window_size: int = 1,
    consensus: float | None = None,
    score: str | None = None,
    extract_answer: Any = "auto",
) -> None:
    """Raise for any that is wrong. The defaults pass."""
    check_choice("mode", mode, ("online", "offline"))
    check_integer("budget", budget, 1)
    check_integer("warmup_traces", warmup_traces, 0)
    share_to_keep(variant, eta)
    if threshold is not None:
        check_number("threshold", threshold)
    elif mode == "online" and not warmup_traces:
        raise ValueError("`warmup_traces=0` leaves no way to find a threshold. Pass `threshold` too.")
    check_integer("window_size", window_size, 1)
    if consensus is not None:
        check_number("consensus", consensus, 0.5, 1)
    check_choice("score", score, (*SCORES, None))
    if mode == "online" and score not in ("lowest_group", None):
        raise ValueError(f'Traces stop early by their lowest group. For `score={score!r}`, pass `mode="offline"`.')
    if not callable(extract_answer):
        check_choice("extract_answer", extract_answer, EXTRACTORS)


def _encode(model: Any, tokenizer: Any, prompt: Any, for_pictures: dict[str, Any]) -> tuple[Prompt, bool]:
    """The prompt, and whether it went through the chat template here."""
    if isinstance(prompt, Prompt):  # the command's
        return prompt, False
    if not hasattr(tokenizer, "decode"):
        raise TypeError(f"`tokenizer` must be a transformers tokenizer; got {type(tokenizer).__name__}.")
    if hasattr(prompt, "flatten") and (prompt.ndim == 1 or len(prompt) == 1):
        prompt = prompt.flatten().tolist()
    if isinstance(prompt, str) and prompt:
        if not tokenizer.chat_template:
            return Prompt(encode_text(tokenizer, prompt)), False
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, list) and prompt:
        if all(isinstance(message, dict) for message in prompt):
            return _encode_chat(model, tokenizer, prompt, for_pictures), True
        if all(isinstance(token, int) for token in prompt):
            return Prompt(prompt), False
    raise ValueError(f"`prompt` must be one question, list of messages or row of token ids; got {prompt!r:.80}.")


def _encode_chat(model: Any, tokenizer: Any, messages: list[Any], for_pictures: dict[str, Any]) -> Prompt:
    has_parts = any(isinstance(message.get("content"), list) for message in messages)
    if has_parts and pictures_in(read := read_messages(messages, is_local=True)):
        requests = TextClient(model, for_pictures).requests
        return requests.encode(read, requests.options(is_chat=True))
    return Prompt(encode_text(tokenizer, ChatTemplate(tokenizer).render(messages), add_special_tokens=False))


def _generate_options(options: dict[str, Any], is_chat: bool, sequence_length: int) -> dict[str, Any]:
    """The user's, over our defaults."""
    for name in options.keys() & _OURS.keys():
        raise ValueError(f"`{name}` is not an option of deep_think: {_OURS[name]}.")
    if options.get("max_new_tokens") is not None:
        check_integer("max_new_tokens", options["max_new_tokens"], 1)
    config = options.get("generation_config")
    given = (explicit_options(config) if config else {}) | options
    defaults = {name: value for name, value in (SAMPLING | {"chat_turn": is_chat}).items() if name not in given}
    if given.get("max_new_tokens") is None and given.get("max_length") is None:
        defaults["max_length"] = sequence_length
    return options | defaults
