"""For each way of drafting, a target and a drafter that agree often, but not always."""

import copy
import functools
import json
from typing import Any, NamedTuple

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.generation.candidate_generator import CandidateGenerator

from nxd_generation import Draft, Drafter
from nxd_generation.drafters.speculator import Speculator
from tests import eagle
from tests.drafts import NO_GATE, SHAPES, draft_model
from tests.tiny import FAMILIES, VOCAB, build_model, compile_model, pad, randomise, tiny_model, tiny_tokenizer


class Case(NamedTuple):
    target: Any
    options: dict
    fused: Any = None
    fields: dict = {}  # noqa: RUF012
    acceptance: float = 0.5  # at least, when greedy

    def compile(self, backend="eager", **fields):
        return compile_model(self.target, backend, self.fused, **SHAPES | self.fields | fields)


@functools.cache
def shallow_model(family="llama"):
    """Its last layer changes little."""
    model = build_model(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 3})
    for name, parameter in model.named_parameters():
        if ".2." in name and any(part in name for part in ("o_proj", "down_proj", "c_proj")):
            parameter *= 0.1
    return model


def build_predictor(family="gemma4_text", text=None, **fields):
    """A random assistant that fits the tiny Gemma 4."""
    own = {"hidden_size": 24, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    own |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": False, "vocab_size": VOCAB}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0} if family == "gemma4_text" else {}
    config = AutoConfig.for_model(
        family.replace("text", "assistant"),
        text_config=AutoConfig.for_model(family, **FAMILIES[family] | own | (text or {})),
        **{"backbone_hidden_size": 48} | fields,
    )
    model = randomise(config, seed=1)
    if model.masked_embedding is not None:
        model.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0)))
    return model


@functools.cache
def predictable_pair():
    """A target whose attention counts for little, and an assistant with its embeddings, MLPs and norms."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0}
    target = build_model("gemma4_text", **layers, hidden_size_per_layer_input=0)
    for name, parameter in target.named_parameters():
        parameter *= 0.1 if "post_attention" in name else 6 if "post_feedforward" in name else 1
    predictor = build_predictor(text={"hidden_size": 48})
    predictor.load_state_dict(target.state_dict(), strict=False)
    predictor.pre_projection.weight.copy_(torch.cat([torch.eye(48), 0.01 * torch.eye(48)], 1))
    return target, predictor


@functools.cache
def renumbered():
    """The partial draft and the tokenizer, with every token under another id."""
    order = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0))
    model, described = copy.deepcopy(draft_model("partial")), json.loads(tiny_tokenizer().backend_tokenizer.to_str())
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight[order] = table.weight.clone()
    described["model"]["vocab"] = {token: int(order[i]) for token, i in described["model"]["vocab"].items()}
    described["added_tokens"] = []
    return model, PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(described)))


def guess(tokens, count):
    """The partial draft's greedy tokens, and their logits."""
    guessed, logits = [], []
    for _ in range(count):
        logits.append(draft_model("partial")(**pad([tokens + guessed])).logits[0, -1])
        guessed.append(int(logits[-1].argmax()))
    return guessed, logits


class OwnDrafter(Drafter):
    def propose(self, rows):
        return [Draft(guess(row.tokens, min(row.max_drafts, 2))[0]) for row in rows]


class OwnGenerator(CandidateGenerator):
    """It picks by argmax and returns soft logits, which must not be taken for its distribution."""

    def __init__(self):
        self.updates = []

    def get_candidates(self, input_ids):
        tokens, logits = guess(input_ids[0].tolist(), 2)
        return torch.cat([input_ids, torch.tensor([tokens])], 1), torch.stack(logits)[None]

    def update_candidate_strategy(self, input_ids, scores, num_matches):
        self.updates.append((input_ids, scores, num_matches))


def case(name):
    if name == "multi-token":
        return Case(predictable_pair()[0], NO_GATE, predictable_pair()[1], acceptance=0.4)
    if name == "eagle":
        return Case(eagle.predictable_pair()[0], NO_GATE, eagle.predictable_folder(), acceptance=0.3)
    translated = {"assistant_model": renumbered()[0], "assistant_tokenizer": renumbered()[1]}
    return {
        "separate": Case(tiny_model(), NO_GATE | {"assistant_model": draft_model("partial")}, acceptance=0.3),
        "fused": Case(tiny_model(), NO_GATE, draft_model("partial"), acceptance=0.3),
        "lookup": Case(tiny_model(), {"prompt_lookup_num_tokens": 3, "repetition_penalty": 0.05}, acceptance=0.15),
        "early exit": Case(shallow_model(), NO_GATE | {"assistant_early_exit": 2}, None, {"assistant_early_exit": 2}),
        "other tokenizer": Case(tiny_model(), NO_GATE | translated | {"tokenizer": tiny_tokenizer()}, acceptance=0.1),
        "own": Case(tiny_model(), {"drafter": OwnDrafter()}, acceptance=0.3),
        "generator": Case(tiny_model(), {"drafter": OwnGenerator()}, acceptance=0.3),
    }[name]


@functools.cache
def compiled_case(name):
    return case(name).compile(batch_size=16)


MULTI_TOKEN = pytest.param("multi-token", marks=pytest.mark.transformers5)
CASES = ["separate", "fused", "lookup", "early exit", "other tokenizer", "own", "generator", "eagle", MULTI_TOKEN]


def record_drafts(monkeypatch):
    """Gives a list that gains (a row's tokens, its draft) for every draft that is verified."""
    seen, observe = [], Speculator.observe

    def recording(self, rows, *args):
        seen.extend((list(row.tokens), row.draft) for row in rows if row.draft.tokens)
        observe(self, rows, *args)

    monkeypatch.setattr(Speculator, "observe", recording)
    return seen
