"""EAGLE-3 heads for tiny models, and a plain loop that drafts with them."""

import contextlib
import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from tests.drafts import K
from tests.tiny import VOCAB, build_model

HEADS, HEAD_DIM, THETA, EPSILON = 4, 16, 100.0, 1e-5
DRAFT_VOCAB = 271
LAST_NORMS = ("norm", "ln_f", "final_layer_norm", "embedding_norm")


class Head(NamedTuple):
    """What the files of the original layout hold."""

    config: dict
    weights: dict

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file({name: weight.contiguous() for name, weight in self.weights.items()}, folder / "model.safetensors")
        return folder

    def changed(self, weights=None, **config):
        """A weight of None is left out."""
        weights = {name: each for name, each in (self.weights | (weights or {})).items() if each is not None}
        return Head(self.config | config, weights)


def random_head(target, size=None, kv_heads=2, draft_vocab=DRAFT_VOCAB, layers=(0, 1, 2), **fields):
    target_size = target.config.get_text_config().hidden_size
    size = size or target_size
    config = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
    config |= {"hidden_size": size, "target_hidden_size": target_size, "intermediate_size": 64, "head_dim": HEAD_DIM}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": kv_heads, "max_position_embeddings": 8}
    config |= {"vocab_size": VOCAB, "draft_vocab_size": draft_vocab, "rope_theta": THETA, "rms_norm_eps": EPSILON}
    config |= {"eagle_aux_hidden_state_layer_ids": list(layers)} | fields

    shapes = {"fc": (size, len(layers) * target_size), "norm": (size,), "lm_head": (draft_vocab, size)}
    layer = {f"{name}norm": (size,) for name in ("input_layer", "hidden_", "post_attention_layer")}
    layer |= {"self_attn.q_proj": (HEADS * HEAD_DIM, 2 * size), "self_attn.o_proj": (size, HEADS * HEAD_DIM)}
    layer |= {f"self_attn.{name}_proj": (kv_heads * HEAD_DIM, 2 * size) for name in "kv"}
    layer |= {"mlp.gate_proj": (64, size), "mlp.up_proj": (64, size), "mlp.down_proj": (size, 64)}
    shapes |= {f"midlayer.{name}": shape for name, shape in layer.items()}
    if size != target_size:
        shapes["embed_tokens"] = (VOCAB, size)

    generator = torch.Generator().manual_seed(2)
    drawn = {f"{name}.weight": torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    weights = {name: 1 + 0.1 * x if x.ndim == 1 else x * x.shape[1] ** -0.5 for name, x in drawn.items()}
    kept = torch.randperm(VOCAB, generator=generator)[:draft_vocab].sort().values
    weights |= {"d2t": kept - torch.arange(draft_vocab), "t2d": torch.isin(torch.arange(VOCAB), kept)}
    return Head(config, weights)


@functools.cache
def predictable_pair():
    """A target that goes mostly by its last token, and a head whose attention mostly passes that token on."""
    target = build_model("llama", num_hidden_layers=3)
    for name, parameter in target.named_parameters():
        parameter *= 0.004 if "o_proj" in name or "down_proj" in name else 1
    head = random_head(target, kv_heads=HEADS, attention_bias=True)
    size, weights, prefix = target.config.hidden_size, head.weights, "midlayer.self_attn"
    for name, factor in {"q_proj": 0.3, "k_proj": 0.3, "v_proj": 0.05}.items():
        weights[f"{prefix}.{name}.weight"] *= factor
        # Equal biases, rotated, score highest at a distance of 0.
        weights[f"{prefix}.{name}.bias"] = torch.full([HEADS * HEAD_DIM], 0.0 if name == "v_proj" else 5.0)
    weights[f"{prefix}.v_proj.weight"][:size, :size] += torch.eye(size)
    weights[f"{prefix}.o_proj.weight"] = 10 * torch.eye(size, HEADS * HEAD_DIM)
    weights[f"{prefix}.o_proj.bias"] = torch.zeros(size)
    weights["midlayer.input_layernorm.weight"] = torch.ones(size)
    weights["norm.weight"] = target.model.norm.weight.detach()
    weights["lm_head.weight"] = target.lm_head.weight.detach()[weights["t2d"]]
    return target, head.changed(norm_before_residual=True)


@functools.cache
def _predictable_folder():
    folder = tempfile.TemporaryDirectory()
    predictable_pair()[1].save(Path(folder.name))
    return folder


def predictable_folder():
    return Path(_predictable_folder().name)


def text_inputs(tokens):
    return {"input_ids": torch.tensor([tokens])}


def target_states(target, head, inputs):
    """(tokens, layers * size). Each layer's input, and then that of the last norm."""
    decoder, states = getattr(target.base_model, "language_model", target.base_model), []
    layers = next(each for each in decoder.children() if isinstance(each, torch.nn.ModuleList))
    norm = next(each for name, each in decoder.named_children() if name in LAST_NORMS)
    with contextlib.ExitStack() as hooks:
        for module in (*layers, norm):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, args: states.append(args[0].clone())))
        target(**inputs, use_cache=False)
    return torch.cat([states[layer][0] for layer in head.config["eagle_aux_hidden_state_layer_ids"]], -1)


def draft_logits(target, head, tokens, drafts, inputs=text_inputs):
    """The logits (drafts, vocabulary) that each draft after `tokens` comes from, with no cache. -inf if it has none."""
    weights = head.weights
    table = weights.get("embed_tokens.weight", target.get_input_embeddings().weight)
    states = target_states(target, head, inputs(tokens[:-1])) @ weights["fc.weight"].T
    for count in range(len(drafts)):
        output = _last_output(head, table[tokens[1:] + drafts[:count]], states)
        states = torch.cat([states, output])
    logits = torch.full((len(drafts), VOCAB), -torch.inf)
    logits[:, weights["t2d"]] = _norm(states[-len(drafts) :], weights["norm.weight"]) @ weights["lm_head.weight"].T
    return logits


def _norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, EPSILON)


def _last_output(head, embeds, states):
    weights = {name.removeprefix("midlayer."): each for name, each in head.weights.items()}

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def rotate(x):
        angles = torch.arange(len(states))[:, None] * THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1)

    normed = _norm(states, weights["hidden_norm.weight"])
    x = torch.cat([_norm(embeds, weights["input_layernorm.weight"]), normed], -1)
    q, k, v = (linear(f"self_attn.{name}_proj", x).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1) for name in "qkv")
    seen = slice(-head.config.get("sliding_window", 0), None)
    mixed = F.scaled_dot_product_attention(rotate(q)[:, -1:], rotate(k)[:, seen], v[:, seen], enable_gqa=True)
    residual = normed if head.config.get("norm_before_residual") else states
    hidden = residual[-1:] + linear("self_attn.o_proj", mixed.reshape(1, -1))
    x = _norm(hidden, weights["post_attention_layernorm.weight"])
    return hidden + linear("mlp.down_proj", F.silu(linear("mlp.gate_proj", x)) * linear("mlp.up_proj", x))


def assert_drafts_match(target, head, seen, inputs=text_inputs):
    """`seen` is from `record_drafts`. A draft has logits only if the host judged it."""
    assert seen
    for tokens, draft in seen:
        expected = draft_logits(target, head, tokens, draft.tokens, inputs)
        if not draft.logits:
            assert draft.tokens == expected.argmax(-1).tolist()
            continue
        logits, kept = torch.stack(draft.logits)[: len(expected)], head.weights["t2d"]
        torch.testing.assert_close(logits[:, kept], expected[:, kept], atol=3e-4, rtol=1e-4)
        assert not logits.softmax(-1)[:, ~kept].any()


def expected_counts(target, head, prompt, answer):
    """(rounds, drafted, accepted) for a greedy answer that spends its budget."""
    done, rounds, drafted, accepted = 1, 0, 0, 0
    while count := max(0, min(K - 1, len(answer) - done - 1)):
        wanted = answer[done : done + count]
        guesses = draft_logits(target, head, prompt + answer[:done], wanted).argmax(-1).tolist()
        kept = next((index for index in range(count) if guesses[index] != wanted[index]), count)
        done, rounds, drafted, accepted = done + kept + 1, rounds + 1, drafted + count, accepted + kept
    return rounds, drafted, accepted
