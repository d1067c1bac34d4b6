"""The hybrid families, and transformers without its cache as the reference: on 4.57 that cache is wrong."""

import copy
import functools

import torch

from nxd_generation import Draft, Drafter
from tests.tiny import compile_as_for_a_chip, compile_model, tiny_model

HYBRIDS = ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "granitemoehybrid", "lfm2"]
ONE_OF_EACH_KIND = ["qwen3_next", "granitemoehybrid", "lfm2"]
K = 4
SHAPES = {"prefill_buckets": (16,), "batch_buckets": (4,), "sequence_length": 96}


def logits_of(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def greedy(model, prompts, count):
    answers = [[] for _ in prompts]
    for prompt, answer in zip(prompts, answers, strict=True):
        for _ in range(count):
            answer.append(int(logits_of(model, prompt + answer)[-1].argmax()))
    return answers


def assert_greedy(model, prompts, answers):
    """One pass a row is enough to check an answer."""
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer and logits_of(model, prompt + answer)[len(prompt) - 1 : -1].argmax(-1).tolist() == answer


def build(source, form, draft=None, **fields):
    """`form` is a back end, or "chip" for the graphs that Neuron gets."""
    if form == "chip":
        return compile_as_for_a_chip(source, draft, **SHAPES | fields)
    return compile_model(source, form, draft, **SHAPES | fields)


@functools.cache
def shared(family, form, **fields):
    """Shared between tests, so its slots are used ones."""
    return build(tiny_model(family), form, **fields)


@functools.cache
def near_copy(family):
    """A draft that is often right."""
    model, generator = copy.deepcopy(tiny_model(family)), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter += 0.01 * torch.randn(parameter.shape, generator=generator)
    return model


class HalfRight(Drafter):
    """One right token, then two wrong ones."""

    def __init__(self, prompts, answers):
        self.sequences = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]

    def propose(self, rows):
        return [Draft([self.sequences[row.slot][len(row.tokens)], 0, 0]) for row in rows]
