"""Drafts for the tiny Llama, and the ways of running a pair."""

import copy
import functools

import torch

from tests.subclasses import Slotted
from tests.tiny import compile_model, pad, tiny_model

K = 4
NO_GATE = {"assistant_confidence_threshold": 0}  # a random model is never confident
SHAPES = {"speculation_length": K, "prefill_buckets": (16,)}


@functools.cache
def draft_model(kind):
    if kind != "partial":
        return {"perfect": tiny_model(), "useless": tiny_model("gpt2")}[kind]
    model, generator = copy.deepcopy(tiny_model()), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter += 0.012 * torch.randn(parameter.shape, generator=generator)
    return model


def fuse(target, draft, backend="eager", **fields):
    return compile_model(target, backend, draft, **SHAPES | fields)


def make_pair(mode, target, draft, **fields):
    """Our target, and the options that give it the draft."""
    if mode.startswith("fused"):
        backend = "cpu" if mode == "fused on cpu" else "eager"
        return fuse(target, draft, backend, on_device_sampling=mode != "fused, host", **fields), {}
    fields = SHAPES | fields | {"on_device_sampling": mode != "host"}
    if mode == "subclasses":
        fields["on_device_sampling"] = False
        return Slotted(target, **fields), {"assistant_model": Slotted(draft, **fields)}
    assistant = draft if mode == "transformers" else compile_model(draft, **fields | {"speculation_length": 0})
    return compile_model(target, **fields), {"assistant_model": assistant}


MODES = ("device", "host", "transformers", "subclasses", "fused on cpu", "fused, host")


@functools.cache
def pair(mode, kind):
    return make_pair(mode, tiny_model(), draft_model(kind))


def expected_rounds(draft, prompt, answer, k=K):
    """(rounds, drafted, accepted) for a greedy answer that spends its budget, from the draft's own predictions."""
    guesses = draft(**pad([prompt + answer])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()
    done, rounds, drafted, accepted = 1, 0, 0, 0
    while count := max(0, min(k - 1, len(answer) - done - 1)):
        kept = next((i for i in range(count) if guesses[done + i] != answer[done + i]), count)
        done, rounds, drafted, accepted = done + kept + 1, rounds + 1, drafted + count, accepted + kept
    return rounds, drafted, accepted


def counts(output):
    return output.stats.rounds, output.stats.drafted_tokens, output.stats.accepted_tokens
