"""Tiny models that see, prompts with random images, and transformers as the reference for them."""

import functools
import inspect
from typing import NamedTuple

import torch

from nxd_generation import NeuronModelForImageTextToText, testing
from tests import tiny
from tests.tiny import PAD, VOCAB, neuron_config, pad

FAMILIES = testing.WITH_TOWER
IMAGE, START, END = VOCAB - 1, VOCAB - 2, VOCAB - 3
TILE = (3, 18, 18)  # which makes 9 tokens
QWEN_GRIDS = [(6, 10), (4, 2), (10, 6)]  # in patches: none fills its bucket, and two have windows that an edge cuts


def each_family(names=FAMILIES):
    return tiny.each_family(names)


def compile_model(model, backend="eager", draft=None, **fields):
    config = neuron_config(**{"sequence_length": 96} | fields)
    return NeuronModelForImageTextToText.from_model(model, config, backend=backend, draft_model=draft)


class Picture(NamedTuple):
    """A part of a prompt. Equal seeds give equal pixels."""

    seed: int


class Prompt(NamedTuple):
    tokens: list
    pixels: list
    grids: list


def make_prompt(family, *parts):
    """Each part is a Picture, a list of tokens, or a number of random ones."""
    prompt = Prompt([], [], [])
    for part in parts:
        if isinstance(part, Picture):
            _add_picture(prompt, family, part.seed)
        elif isinstance(part, list):
            prompt.tokens.extend(part)
        else:
            prompt.tokens.extend(torch.randint(1, END, (part,), generator=_seeded(part)).tolist())
    return prompt


def _seeded(seed):
    return torch.Generator().manual_seed(seed)


def _add_picture(prompt, family, seed):
    rows, columns = QWEN_GRIDS[seed % 3] if family.startswith("qwen") else (6, 6)
    shape = (rows * columns, 24) if family.startswith("qwen") else (1, *TILE)
    prompt.pixels.append(torch.randn(shape, generator=_seeded(seed)))
    prompt.grids.append((1, rows, columns))
    prompt.tokens.extend([START, *[IMAGE] * (rows * columns // 4), END])


@functools.cache
def mixed_prompts(family):
    """No image, one, and three."""
    parts = [(5,), (3, Picture(0), 2), (Picture(1), Picture(2), 6, Picture(4), 1)]
    return [make_prompt(family, *each) for each in parts]


def inputs_of(family, prompts, side="left"):
    """What the family's processor would give."""
    inputs = pad([prompt.tokens for prompt in prompts], side)
    pixels = [each for prompt in prompts for each in prompt.pixels]
    if not pixels:
        return inputs
    inputs["pixel_values"] = torch.cat(pixels)
    if family == "gemma3":
        inputs["token_type_ids"] = (inputs["input_ids"] == IMAGE).long()
    elif family.startswith("qwen"):
        inputs["image_grid_thw"] = torch.tensor([grid for prompt in prompts for grid in prompt.grids])
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).long()
    else:
        rows = [torch.cat([pixels[0][:0], *prompt.pixels]) for prompt in prompts]
        inputs["pixel_values"] = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return inputs


def transformers_inputs(model, prompt):
    inputs = inputs_of(model.config.model_type, [prompt])
    if "mm_token_type_ids" not in inspect.signature(model.forward).parameters:
        inputs.pop("mm_token_type_ids", None)
    model.model.rope_deltas = None  # Qwen keeps the last prompt's
    return inputs


OPTIONS = {"suppress_tokens": [IMAGE, START]}  # transformers would take them for another image


def reference(model, prompts, **options):
    """transformers' new tokens, one prompt at a time."""
    outputs = (model.generate(**transformers_inputs(model, x), pad_token_id=PAD, **OPTIONS | options) for x in prompts)
    return [output[0, len(prompt.tokens) :].tolist() for output, prompt in zip(outputs, prompts, strict=True)]


def run(ours, family, prompts, side="left", **options):
    """Our output, with `answers`: each row's new tokens."""
    inputs = inputs_of(family, prompts, side)
    output = ours.generate(**inputs, pad_token_id=PAD, return_dict_in_generate=True, **OPTIONS | options)
    output.answers = output.sequences[:, inputs["input_ids"].shape[1] :].tolist()
    return output


def assert_same_logits(model, ours, prompts=None, atol=5e-4, **options):
    """Against one pass of transformers over each whole sequence."""
    family = model.config.model_type
    prompts = prompts or mixed_prompts(family)
    output = run(ours, family, prompts, **{"max_new_tokens": 6, "output_logits": True} | options)
    for row, prompt in enumerate(prompts):
        whole = prompt._replace(tokens=prompt.tokens + output.answers[row])
        expected = model(**transformers_inputs(model, whole), use_cache=False).logits[0, len(prompt.tokens) - 1 : -1]
        torch.testing.assert_close(torch.stack(output.logits)[:, row], expected, atol=atol, rtol=1e-4)
    return output
