"""Adapters that PEFT writes, and PEFT as the reference for them."""

import copy
import functools
import tempfile
import warnings
from pathlib import Path

import peft
import torch

from tests.tiny import make_prompts, reference, tiny_model

PROMPTS = make_prompts(9, 1, 20, 9)
BASE = "__base__"
# Of different ranks and targets.
KINDS = {
    "a": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
    "b": {"r": 8, "lora_alpha": 4, "target_modules": "all-linear", "use_rslora": True},
    "c": {
        "r": 3,
        "lora_alpha": 6,
        "target_modules": ["o_proj", "up_proj", "down_proj"],
        "rank_pattern": {"down_proj": 7},
        "alpha_pattern": {r"layers\.1\..*up_proj": 20},
    },
    "d": {"r": 5, "lora_alpha": 10, "target_modules": ["k_proj", "gate_proj"], "layers_to_transform": [0]},
    "every layer": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
}
ROOM = {"max_loras": 3, "max_lora_rank": 8}

_folders = tempfile.TemporaryDirectory()


def adapt(base, seed=0, noise=0.05, **options):
    """A PeftModel over a copy of `base`. All that it trains has moved, so leaving anything out changes the tokens."""
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        config = peft.LoraConfig(**{"init_lora_weights": False} | options)
        model = peft.get_peft_model(copy.deepcopy(base), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += noise * torch.randn(parameter.shape)
    return model.eval()


def save(model, folder, base=None, save_embedding_layers=False):
    """`base` is what its config is to name. PEFT's default for the embeddings would look that up on the Hub."""
    model.peft_config["default"].base_model_name_or_path = base and str(base)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


@functools.cache
def adapted(kind, family="llama"):
    """Shared between tests: do not change it."""
    if kind == BASE:
        return tiny_model(family)
    options = KINDS[kind]
    if family in ("mixtral", "qwen3_moe", "gpt_oss"):
        options = options | {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    if family in ("qwen3_next", "granitemoehybrid"):  # their recurrent layers too, but not their mixtures
        options = options | {"target_modules": r".*\.(self_attn|linear_attn|mamba|shared_mlp)\.\w*(proj|linear)\w*"}
    return adapt(tiny_model(family), seed=list(KINDS).index(kind), **options)


@functools.cache
def folder_of(kind, family="llama"):
    return save(adapted(kind, family), Path(_folders.name, family, kind))


def load_all(model, kinds="abc", family="llama"):
    for kind in kinds:
        model.load_adapter(folder_of(kind, family), adapter_name=kind)
    return model


def expected(names, prompts=PROMPTS, family="llama", **options):
    """PEFT's new tokens for each row alone."""
    rows = zip(names, prompts, strict=True)
    return [reference(adapted(name, family), [prompt], **{"max_new_tokens": 8} | options)[0] for name, prompt in rows]
