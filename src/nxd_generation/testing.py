"""For your own CI: tiny models of any supported family, and a check against transformers. They take seconds."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel

from .compat import check_release
from .config import NxDNeuronConfig
from .generation.model import NeuronModelForCausalLM
from .messages import check_choice
from .modeling.families import auto_class
from .modeling.tiny import DECODERS, ENCODER_DECODERS, VOCAB, WITH_TOWER

__all__ = ["assert_parity", "tiny_model"]


def tiny_model(family: str = "llama", seed: int = 0, **overrides: Any) -> PreTrainedModel:
    """A random transformers model with 301 tokens and no EOS.

    `family` is a `model_type`, and `overrides` go to its config.
    """
    settings = DECODERS | ENCODER_DECODERS | WITH_TOWER
    check_choice("family", family, settings)
    check_release(family)
    ids = {"vocab_size": VOCAB, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    own = copy.deepcopy(settings[family])
    if family in WITH_TOWER:
        own["text_config"] = ids | own["text_config"] | overrides.pop("text_config", {})
        own["vision_config"] |= overrides.pop("vision_config", {})
        ids = {"image_token_index" if family == "gemma3" else "image_token_id": VOCAB - 1}
    return _randomise(AutoConfig.for_model(family, **ids | own | overrides), seed)


def _randomise(config: PretrainedConfig, seed: int) -> PreTrainedModel:
    """Weights are large enough that attention is sharp, so one wrong position changes the tokens."""
    model = auto_class(config).from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = 1 + 0.2 * noise if is_scale else 0.25 * noise
        if "gemma" in config.model_type and "embed_tokens" in name:
            parameter.data *= 0.3  # they are scaled up, and would outweigh the layers
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-4, 1, len(noise))  # some heads remember the whole prompt
        if config.is_encoder_decoder and name.endswith(("bias", "v_proj.weight", "shared.weight")):
            parameter.data *= 0.2  # or every step would give the same token
        if config.is_encoder_decoder and name.endswith("embed_positions.weight"):
            parameter.data *= 6
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_(0.8 + 0.4 * torch.rand(1, generator=generator))
        if name == "final_logits_bias":
            buffer.copy_(0.1 * torch.randn(buffer.shape, generator=generator))
    return model.requires_grad_(False)


def assert_parity(
    model: PreTrainedModel,
    compiled: NeuronModelForCausalLM | NxDNeuronConfig | None = None,
    *,
    backend: str = "eager",
    prompts: Sequence[Sequence[int]] | None = None,
    max_new_tokens: int = 16,
    **options: Any,
) -> None:
    """Raise AssertionError unless greedy tokens equal those of `model` in float32, with either padding side.

    `compiled` is our model of it, or a config to compile it with for `backend`. `options` go to both generate()s.
    """
    for name in options.keys() & {"do_sample", "num_return_sequences", "pad_token_id", "return_dict_in_generate"}:
        raise ValueError(f"`{name}` is not an option of assert_parity, which compares one greedy answer a prompt.")
    if model.config.is_encoder_decoder:
        raise ValueError("assert_parity is for decoder-only models. Compare this one with `nxd-generation verify`.")
    if prompts is None:
        generator = torch.Generator().manual_seed(0)
        size = model.config.get_text_config().vocab_size
        prompts = [torch.randint(1, size, (length,), generator=generator).tolist() for length in (1, 7, 21)]
    if not isinstance(compiled, NeuronModelForCausalLM):
        length = max(map(len, prompts)) + max_new_tokens
        config = compiled or NxDNeuronConfig(
            batch_size=max(2, len(prompts), options.get("num_beams", 1)),
            sequence_length=length,
            speculation_length=min(5, length - 1)
            if options.keys() & {"prompt_lookup_num_tokens", "assistant_model"}
            else 0,
            on_device_sampling=True,
        )
        compiled = NeuronModelForCausalLM.from_model(model, dataclasses.replace(config, torch_dtype="float32"), backend)
    reference = model if model.dtype == torch.float32 else copy.deepcopy(model).float()
    options |= {"max_new_tokens": max_new_tokens, "do_sample": False}
    size = compiled.neuron_config.batch_size
    for start in range(0, len(prompts), size):
        batch = [torch.tensor(prompt) for prompt in prompts[start : start + size]]
        alone = (
            reference.generate(x[None], attention_mask=torch.ones_like(x)[None], pad_token_id=0, **options)
            for x in batch
        )
        expected = [output[0, len(x) :].tolist() for output, x in zip(alone, batch, strict=True)]
        for side in ("left", "right"):
            ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-1, padding_side=side)
            rows = compiled.generate(ids, ids >= 0, pad_token_id=-1, **options)[:, ids.shape[1] :].tolist()
            for index, (row, wanted) in enumerate(zip(rows, expected, strict=True), start):
                got = [token for token in row if token >= 0]
                if got != wanted:
                    raise AssertionError(
                        f"Prompt {index}, padded on the {side}, gave {got}; transformers gives {wanted}."
                    )
