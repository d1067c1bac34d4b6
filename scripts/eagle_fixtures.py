"""Writes tests/drafters/eagle_heads: a tiny target, heads for it, and the logits that speculators gives for them.

speculators needs its own environment, since it pins transformers. These were made with:

    pip install speculators==0.9.0 transformers==5.19.0
    HF_HUB_OFFLINE=1 python scripts/eagle_fixtures.py
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.convert.eagle.eagle3_converter import Eagle3Converter
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig, LlamaForCausalLM

FOLDER = Path(__file__).parent.parent / "tests/drafters/eagle_heads"
VOCAB, DEPTH, PROMPT_LENGTH, DRAFTS = 48, 8, 21, 3
SIZES = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The layer's kind and settings, and the head's.
HEADS = {
    "plain": ("llama", {}, {}),
    "norm_before_residual": ("llama", {"rope_parameters": ROPE}, {"norm_before_residual": True}),
    "norm_before_fc": (
        "llama",
        {"attention_bias": True},
        {"norm_before_fc": True, "draft_vocab_size": VOCAB, "eagle_aux_hidden_state_layer_ids": [1, 3, 6, DEPTH]},
    ),
    "qwen3_fc_norm": ("qwen3", {}, {"fc_norm": True, "norm_output": True, "embed_requires_grad": True}),
}


def randomise(model):
    """With values that bfloat16 holds, which halves the files."""
    for weight in model.parameters():
        drawn = torch.randn(weight.shape)
        weight.copy_((1 + 0.3 * drawn if weight.ndim == 1 else drawn * weight.shape[1] ** -0.5).bfloat16())
    return model.eval()


def make_head(target, kind, layer, fields):
    layer = AutoConfig.for_model(kind, num_hidden_layers=1, attn_implementation="eager", **SIZES, **layer)
    method = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DRAFTS)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
    )
    fields = {"draft_vocab_size": 30} | fields
    config = Eagle3SpeculatorConfig(transformer_layer_config=layer, speculators_config=method, **fields)
    head = randomise(Eagle3DraftModel(config))
    if not config.embed_requires_grad:
        head.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    kept = torch.randperm(VOCAB)[: config.draft_vocab_size].sort().values
    head.load_vocab_mappings(torch.isin(torch.arange(VOCAB), kept), kept - torch.arange(len(kept)))
    return head


def write_original(folder):
    """The plain head as the first ones were published. Gives what speculators' converter reads from that."""
    folder.mkdir()
    weights = load_file(FOLDER / "plain/model.safetensors")
    del weights["embed_tokens.weight"]
    weights = {name.replace("layers.0.", "midlayer."): weight for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1, **SIZES}
    config |= {"draft_vocab_size": 30, "rope_theta": 200.0, "rms_norm_eps": 1e-5, "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    with tempfile.TemporaryDirectory() as converted:
        Eagle3Converter().convert(folder, converted, str(FOLDER / "target"), validate=False)
        config = Eagle3SpeculatorConfig.from_pretrained(converted)
        config.transformer_layer_config._attn_implementation = "eager"
        return Eagle3DraftModel.from_pretrained(converted, config=config).float().eval()


def first_round(target, head, prompt):
    """The head's logits (DRAFTS, VOCAB) for its greedy drafts after the target's first token; -inf if it has none."""
    last_outputs, steps = [], []
    with target.model.layers[-1].register_forward_hook(lambda *call: last_outputs.append(call[-1])):
        output = target(prompt[None], output_hidden_states=True)
    states = [*output.hidden_states[:-1], *last_outputs]
    layers = head.target_layer_ids or [2, DEPTH // 2, DEPTH - 3]
    # Its forward is that of training: it drafts from every position, and is fed the tokens that follow there.
    states = torch.cat(
        [torch.cat([states[layer] for layer in layers], -1), torch.zeros(1, DRAFTS, head.fc.in_features)], 1
    )
    tokens = torch.cat([prompt[1:], output.logits[0, -1:].argmax(-1), torch.zeros(DRAFTS, dtype=torch.long)])
    ids = torch.arange(head.draft_vocab_size) + (0 if head.d2t is None else head.d2t)
    logits = torch.full((DRAFTS, VOCAB), -torch.inf)
    head.lm_head.register_forward_hook(lambda *call: steps.append(call[-1]))
    for step in range(DRAFTS):
        head(states, tokens[None], torch.zeros_like(tokens)[None], ttt_steps=step + 1)
        logits[step, ids] = steps[-1][0, len(prompt) - 1]
        tokens[len(prompt) + step] = logits[step].argmax()
    return logits


@torch.no_grad()
def main():
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    target = randomise(LlamaForCausalLM(AutoConfig.for_model("llama", num_hidden_layers=DEPTH, **SIZES)))
    target.config.eos_token_id = target.generation_config.eos_token_id = None
    expected = {"prompt": torch.randint(VOCAB, (PROMPT_LENGTH,))}
    for name, settings in HEADS.items():
        head = make_head(target, *settings)
        expected[name] = first_round(target, head, expected["prompt"])
        head.bfloat16().save_pretrained(FOLDER / name)
        (FOLDER / name / "config.py").unlink(missing_ok=True)  # a copy of speculators' own code
    saved = LlamaForCausalLM(target.config)
    saved.load_state_dict(target.state_dict())
    saved.bfloat16().save_pretrained(FOLDER / "target")
    expected["original"] = first_round(target, write_original(FOLDER / "original"), expected["prompt"])
    save_file(expected, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    main()
