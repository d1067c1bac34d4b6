"""Times random hybrids of published sizes on the `cpu` back end, against transformers in float32, on one thread.

Usage: python scripts/hybrid_speed.py. It counts the thread's own CPU time, so other work on the machine matters less.
"""

import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nxd_generation import NeuronModelForCausalLM, NxDNeuronConfig

PROMPT, STEPS, REPEATS = 256, 32, 3
MODELS: dict[str, dict[str, Any]] = {
    "lfm2": {
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_attention_heads": 16,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "granitemoehybrid": {
        "num_hidden_layers": 32,
        "layer_types": ["attention" if layer in (10, 13, 17, 27) else "mamba" for layer in range(32)],
        "hidden_size": 768,
        "shared_intermediate_size": 2048,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "num_local_experts": 0,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "vocab_size": 100352,
    },
}


def measure(model: Any, prompt: torch.Tensor) -> tuple[str, torch.Tensor]:
    """The best rates, as words, and the greedy tokens."""
    best = []
    for new_tokens in (1, 1 + STEPS):
        seconds = []
        for _ in range(REPEATS):
            began = time.thread_time()
            tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens)
            seconds.append(time.thread_time() - began)
        best.append(min(seconds))
    return f"prefill {PROMPT / best[0]:.0f}, decode {STEPS / (best[1] - best[0]):.1f}", tokens


def main() -> None:
    torch.set_num_threads(1)
    for family, sizes in MODELS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **sizes, tie_word_embeddings=True, eos_token_id=None)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(1, 1000, (1, PROMPT))
        shapes = NxDNeuronConfig(sequence_length=512, on_device_sampling=True)
        ours, our_tokens = measure(NeuronModelForCausalLM.from_model(model, shapes, "cpu"), prompt)
        theirs, their_tokens = measure(model.float(), prompt)
        print(f"{family}, {model.num_parameters() / 1e6:.0f}M, in tokens/s: cpu {ours}; transformers {theirs}")
        print(f"  the same tokens: {our_tokens.equal(their_tokens)}", flush=True)


if __name__ == "__main__":
    main()
