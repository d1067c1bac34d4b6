"""Our generate() on a plain transformers model: `eager` graphs, sized for one call, that share its weights."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..config import NxDNeuronConfig
from ..loading.defaults import DEFAULT_SPECULATION_LENGTH
from ..loading.tokenizer import tokenizer_of
from ..modeling.families import FAMILIES, is_predictor, text_model_config
from ..modeling.support import max_positions
from ..requests.conflicts import DraftSources
from ..requests.options import DEFAULT_NEW_TOKENS, Options
from ..requests.resolve import OptionResolver
from .model import NeuronModelForCausalLM

MAX_SAMPLE_SLOTS = 8  # further samples wait
# Arguments of generate() that are not options.
_OBJECTS = (
    "input_ids",
    "inputs",
    "inputs_embeds",
    "attention_mask",
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "tokenizer",
    "assistant_tokenizer",
    "assistant_model",
    "drafter",
)


def generate(model: PreTrainedModel, **kwargs: Any) -> Any:
    kwargs = {name: value for name, value in kwargs.items() if name != "inputs" or value is not None}
    try:
        ours = _compile(model, kwargs)
    except BaseException:
        if kwargs.get("streamer") is not None:
            kwargs["streamer"].end()
        raise
    output = ours.generate(**kwargs)
    if isinstance(output, Tensor):
        return output.to(model.device)
    output.sequences = output.sequences.to(model.device)
    return output


def _compile(model: PreTrainedModel, kwargs: dict[str, Any]) -> NeuronModelForCausalLM:
    if text_model_config(model.config).model_type not in FAMILIES:
        raise ValueError(
            f"CUSTOM_GENERATE does not support `{model.config.model_type}`. Try `from_model`, with "
            "`allow_unlisted_family` in its config."
        )
    draft = kwargs.get("assistant_model")
    drafts = DraftSources(
        has_model=draft is not None or kwargs.get("drafter") is not None,
        has_own_tokenizer=kwargs.get("assistant_tokenizer") is not None,
    )
    given = {name: value for name, value in kwargs.items() if name not in _OBJECTS}
    resolver = OptionResolver(model.generation_config, drafts=drafts, warns=False)
    options = resolver.resolve(given, kwargs.get("generation_config"))
    if options.prefix_reuse:
        raise ValueError("`prefix_reuse` needs slots that outlive the call. Make a model with `from_model`.")
    config = _config_for(model, kwargs, options, drafts)
    fused = draft if isinstance(draft, PreTrainedModel) and is_predictor(draft.config) else None
    return NeuronModelForCausalLM.from_model(model, config, "eager", tokenizer_of(model), fused)


def _config_for(
    model: PreTrainedModel, kwargs: dict[str, Any], options: Options, drafts: DraftSources
) -> NxDNeuronConfig:
    """The smallest shapes that serve this one call."""
    given = (kwargs.get(name) for name in ("inputs_embeds", "input_ids", "inputs"))
    prompt = next((value for value in given if value is not None), [[0]])
    rows, width = (*torch.as_tensor(prompt).shape, 1, 1)[:2]  # generate() refuses a wrong shape
    width = max(width, *torch.as_tensor(options.negative_prompt_ids or [0]).shape[-1:])

    samples = rows * options.num_return_sequences
    if not kwargs.get("logits_processor"):
        samples = min(samples, MAX_SAMPLE_SLOTS)
    slots = max(1, rows, samples, options.num_beams)
    if options.guidance_scale != 1:
        slots *= 2

    num_drafts = options.prompt_lookup_num_tokens or options.num_assistant_tokens or DEFAULT_SPECULATION_LENGTH - 1
    room = max(_budget(options, kwargs.get("stopping_criteria") or ()), num_drafts + 2)
    length = min(width + room, max_positions(model.config.get_text_config()))
    return NxDNeuronConfig(
        batch_size=slots,
        sequence_length=length,
        torch_dtype=model.dtype,
        on_device_sampling=True,
        speculation_length=min(num_drafts + 1, length - 1) if drafts.are_chosen(options) else 0,
        assistant_early_exit=options.assistant_early_exit,
        inputs_embeds=kwargs.get("inputs_embeds") is not None,
    )


def _budget(options: Options, criteria: Any) -> int:
    """At least as many new tokens as the call can ask for."""
    if options.max_new_tokens is not None:
        return options.max_new_tokens
    limits = [getattr(criterion, "max_length", 0) for criterion in criteria]
    return max(DEFAULT_NEW_TOKENS, options.max_length or 0, options.min_length, options.min_new_tokens or 0, *limits)
