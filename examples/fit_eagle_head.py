"""Fits a small EAGLE-3 head (Li et al. 2025) to a chat model of the Llama family, on text that it writes.

    python examples/fit_eagle_head.py HuggingFaceTB/SmolLM2-135M-Instruct head
    nxd-generation bench HuggingFaceTB/SmolLM2-135M-Instruct --draft_model head

It shows what a head is, in minutes on one core. Published heads are trained on far more text, and on real chats.
"""

import argparse
import json
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama as llama

from nxd_generation import NeuronModelForCausalLM

FORMS = """Explain {} to a beginner.|Write a short story about {}.|What should I know about {}?|Write a poem about {}.
List five facts about {}.|Write an email to a colleague about {}.|Why do people care about {}?|Describe {} in detail.
Give me step-by-step advice on {}.|What are the pros and cons of {}?|Tell me the history of {}.|Summarize {} briefly.
Write a Python function that has to do with {}.|Make up a math problem about {}, and solve it.
I need help with {}. Where do I start?|What are common mistakes with {}?""".replace("\n", "|").split("|")
TOPICS = """gardening volcanoes chess sleep taxes bicycles whales jazz databases bread elections rainbows friendship
magnets camping vaccines painting trains probability coffee castles recycling swimming passwords planets dogs
interviews fractions rivers cameras meditation bridges farming dinosaurs marketing soup libraries electricity football
languages deserts robots savings bees theatre climate strings geometry hospitals maps novels airplanes running forests
teaching networks birthdays chemistry pirates houses weather files guitars justice islands nutrition clocks startups
genetics winter puzzles cities testing horses memory travel oceans films exams cars""".split()  # noqa: SIM905
NEW_TOKENS = 128
DRAFT_VOCABULARY = 8192
STEPS = 2  # of a draft, unrolled in training, so that the head learns to go on from its own states
BATCH = 4


class Head(nn.Module):
    """The names are those of the original layout, with `fc_norm` and `norm_output`."""

    def __init__(self, config):
        super().__init__()
        size, self.head_dim = config.hidden_size, config.head_dim
        self.fc_norm = nn.ModuleList(nn.RMSNorm(size, config.rms_norm_eps) for _ in range(3))
        self.fc = nn.Linear(3 * size, size, bias=False)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm = nn.RMSNorm(size, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, nn.Linear(2 * size, getattr(layer.self_attn, name).out_features, bias=False))
        self.norm = nn.RMSNorm(size, config.rms_norm_eps)
        self.rotary = llama.LlamaRotaryEmbedding(config)

    def forward(self, states, embeds):
        """states (batch, n, 3, size) and embeds (batch, n + STEPS, size) to each step's output (batch, n, size)."""
        layer, attention, n = self.midlayer, self.midlayer.self_attn, states.shape[1]
        hidden = self.fc(torch.cat([norm(states[:, :, i]) for i, norm in enumerate(self.fc_norm)], -1)).float()
        keys, values, visible = [], [], []
        for step in range(STEPS):
            x = torch.cat([layer.input_layernorm(embeds[:, step + 1 : step + 1 + n]), layer.hidden_norm(hidden)], -1)
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            query, key, value = (each(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in projections)
            query, key = llama.apply_rotary_pos_emb(query, key, *self.rotary(query, torch.arange(n)[None] + step))
            keys.append(key)
            values.append(value)
            # A draft sees the text up to where it began, and its own earlier steps.
            visible.append(torch.eye(n, dtype=torch.bool) if step else torch.ones(n, n, dtype=torch.bool).tril())
            seen = torch.cat(keys, 2), torch.cat(values, 2), torch.cat(visible, 1)
            mixed = F.scaled_dot_product_attention(query, *seen, enable_gqa=True)
            hidden = hidden + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            hidden = self.norm(hidden + layer.mlp(layer.post_attention_layernorm(hidden)))
            yield hidden


def write_chats(model_id, count):
    """Each is its tokens, and where its answer starts. int8 is close enough for this, and faster."""
    shapes = {"batch_size": 32, "sequence_length": 256, "quantization": "int8", "compute_dtype": "int8"}
    config = NeuronModelForCausalLM.get_neuron_config(model_id, **shapes)
    model = NeuronModelForCausalLM.from_pretrained(model_id, config, backend="cpu")
    questions = random.sample([form.format(topic) for form in FORMS for topic in TOPICS], count)
    chats = []
    for start in range(0, count, config.batch_size):
        messages = [[{"role": "user", "content": each}] for each in questions[start : start + config.batch_size]]
        inputs = model.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        rows = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=True, temperature=0.7, pad_token_id=-1)
        for prompt, mask, row in zip(inputs["input_ids"], inputs["attention_mask"].bool(), rows, strict=True):
            answer = row[len(prompt) :]
            chats.append((torch.cat([prompt[mask], answer[answer >= 0]]), int(mask.sum())))
        print(f"{len(chats)} of {count} chats", flush=True)
    return chats


@torch.no_grad()
def read_states(target, tokens):
    """(n, 4, size): the inputs of the three layers that a head reads, and what the target's own head reads."""
    states = target.model(tokens[None], output_hidden_states=True, use_cache=False).hidden_states
    depth = target.config.num_hidden_layers
    return torch.stack([states[layer][0] for layer in (2, depth // 2, depth - 3, depth)], 1)


def fit(target, chats, states, rows, epochs):
    """Teach it the target's distribution over the tokens whose `rows` of the target's output layer it keeps."""
    head = Head(target.config)
    head.norm.weight.data.fill_(0.5)  # so that it starts out unsure
    optimiser = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    starts = range(0, len(chats), BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-3, epochs * len(starts), pct_start=0.05, cycle_momentum=False
    )
    for epoch in range(epochs):
        order, losses = random.sample(range(len(chats)), len(chats)), []
        for batch in (order[start : start + BATCH] for start in starts):
            tokens = nn.utils.rnn.pad_sequence([chats[i][0] for i in batch], batch_first=True)
            seen = nn.utils.rnn.pad_sequence([states[i] for i in batch], batch_first=True)
            positions = torch.arange(tokens.shape[1])
            in_answer = torch.stack([(positions >= chats[i][1]) & (positions < len(chats[i][0])) for i in batch])
            wanted = F.linear(seen[:, :, 3], rows).float().softmax(-1)
            n, loss = tokens.shape[1] - STEPS, 0
            with torch.autocast("cpu", torch.bfloat16):
                outputs = head(seen[:, :n, :3].float(), target.model.embed_tokens(tokens).float())
                for step, hidden in enumerate(outputs, 1):
                    scored = in_answer[:, step : step + n]
                    loss += F.cross_entropy(F.linear(hidden[scored], rows), wanted[:, step : step + n][scored]) / STEPS
            loss.backward()
            nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1} of {epochs}: loss {sum(losses) / len(losses):.3f}", flush=True)
    return head


def save(folder, head, config, kept, rows):
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: weight.bfloat16() for name, weight in head.state_dict().items()}
    weights["lm_head.weight"] = rows
    weights["d2t"] = kept - torch.arange(len(kept))
    weights["t2d"] = torch.isin(torch.arange(config.vocab_size), kept)
    save_file(weights, folder / "model.safetensors")
    own = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "tie_word_embeddings": False}
    own |= {"draft_vocab_size": len(kept), "fc_norm": True, "norm_output": True}
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | own, indent=2))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--chats", type=int, default=len(FORMS) * len(TOPICS))
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    if AutoConfig.from_pretrained(args.model).model_type != "llama":
        parser.error("the head is built from the model's own config, whose `model_type` must be llama")
    random.seed(0)
    torch.manual_seed(0)

    chats = write_chats(args.model, args.chats)
    target = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).requires_grad_(False)
    states = [read_states(target, tokens) for tokens, _ in chats]
    counts = torch.cat([tokens for tokens, _ in chats]).bincount(minlength=target.config.vocab_size)
    kept = counts.argsort(descending=True, stable=True)[:DRAFT_VOCABULARY].sort().values
    rows = target.lm_head.weight[kept]
    save(args.folder, fit(target, chats, states, rows, args.epochs), target.config, kept, rows)


if __name__ == "__main__":
    main()
