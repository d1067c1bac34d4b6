"""Tiny random models, and transformers as the reference for them."""

import contextlib
import functools

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from nxd_generation import NeuronModelForCausalLM, NxDNeuronConfig, testing
from nxd_generation.backends import eager
from nxd_generation.backends.base import Backend
from nxd_generation.compat import NEED_TRANSFORMERS_5
from nxd_generation.graphs.buckets import few_buckets
from nxd_generation.ops import ChipOps
from nxd_generation.planning.plan import as_planned

VOCAB = 301
PAD = 0

FAMILIES, build_model, randomise = testing.DECODERS, testing.tiny_model, testing._randomise


def each_family(names=FAMILIES):
    return [
        pytest.param(name, marks=[pytest.mark.transformers5] * name.startswith(NEED_TRANSFORMERS_5)) for name in names
    ]


@functools.cache
def tiny_model(family="llama", seed=0):
    """Shared between tests: do not change it."""
    return build_model(family, seed)


def neuron_config(**fields):
    defaults = {"batch_size": 4, "sequence_length": 64, "torch_dtype": "float32", "on_device_sampling": True}
    return NxDNeuronConfig(**defaults | fields)


def compile_model(model, backend="eager", draft=None, **fields):
    return NeuronModelForCausalLM.from_model(model, neuron_config(**fields), backend=backend, draft_model=draft)


@contextlib.contextmanager
def as_for_a_chip():
    """Within it, `eager` builds the layers, operations and graphs that the `neuron` back end would trace."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(eager, "GlooOps", ChipOps)
        patch.setattr(eager, "fine_buckets", few_buckets)
        patch.setattr(eager.EagerBackend, "__init__", lambda self, it: Backend.__init__(self, as_planned(it, "inf2")))
        yield


def compile_as_for_a_chip(model, draft=None, **fields):
    with as_for_a_chip():
        return compile_model(model, "eager", draft, **fields)


@functools.cache
def compiled(family="llama", backend="eager", **fields):
    """Shared between tests, which also shows that no call leaves anything behind."""
    return compile_model(tiny_model(family), backend, **fields)


def make_prompts(*lengths, seed=0, vocab=VOCAB):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, vocab, (length,), generator=generator).tolist() for length in lengths]


def pad(prompts, side="left", pad_id=PAD):
    width = max(map(len, prompts))

    def fill(row, value):
        pads = [value] * (width - len(row))
        return pads + row if side == "left" else row + pads

    return {
        "input_ids": torch.tensor([fill(prompt, pad_id) for prompt in prompts]),
        "attention_mask": torch.tensor([fill([1] * len(prompt), 0) for prompt in prompts]),
    }


def reference(model, prompts, **options):
    """transformers' new tokens, one unpadded prompt at a time."""
    options = {"pad_token_id": PAD} | options
    return [model.generate(**pad([prompt]), **options)[0, len(prompt) :].tolist() for prompt in prompts]


def run(model, prompts, side="left", **options):
    """Our output, with `answers`: each row's new tokens without the padding after its end."""
    inputs = pad(prompts, side)
    output = model.generate(**inputs, **{"pad_token_id": -1, "return_dict_in_generate": True} | options)
    width = inputs["input_ids"].shape[1]
    assert output.sequences[:, :width].unique(dim=0).equal(inputs["input_ids"].unique(dim=0))
    output.answers = [[token for token in row if token != -1] for row in output.sequences[:, width:].tolist()]
    return output


def answers(model, prompts, side="left", **options):
    return run(model, prompts, side, **options).answers


@functools.cache
def tiny_tokenizer():
    """Byte-level, with two-letter tokens above the bytes, and a chat template."""
    pairs = [(a, b) for a in "abcdefg" for b in "abcdefg"][: VOCAB - 257]
    tokens = ["<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in pairs)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


class Recorder:
    """A streamer that keeps what it is given."""

    def __init__(self):
        self.puts, self.ends = [], 0

    def put(self, value):
        self.puts.append(value.clone())

    def end(self):
        self.ends += 1

    @property
    def tokens(self):
        """(batch, steps), without the prompt."""
        return torch.stack(self.puts[1:], 1)


def _llama_3(hidden_size, intermediate_size, layers, heads):
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "num_hidden_layers": layers}
    shared = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    return AutoConfig.for_model("llama", num_attention_heads=heads, dtype="bfloat16", **sizes, **shared)


LLAMA_8B, LLAMA_70B = _llama_3(4096, 14336, 32, 32), _llama_3(8192, 28672, 80, 64)
