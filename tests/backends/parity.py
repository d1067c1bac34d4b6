"""Compares each graph of a back end with the eager one, on inputs that use every setting."""

import torch

from nxd_generation.graphs.inputs import GraphInputs
from nxd_generation.sampling.params import SamplingParams
from tests.tiny import VOCAB, compile_model

SHAPES = {"batch_size": 3, "sequence_length": 32, "prefill_buckets": [8], "cache_buckets": [16], "batch_buckets": [3]}
ROWS = [
    SamplingParams(logprobs=True, repetition_penalty=1.7, min_length=99, eos_token_ids=(3, 4)),
    SamplingParams(is_sampled=True, top_k=20, top_p=0.8, min_p=0.01, temperature=0.7, logprobs=True),
    SamplingParams(is_sampled=True, presence_penalty=0.5, frequency_penalty=0.5, prompt_length=2, logprobs=True),
]


def busy_inputs(shape, call):
    inputs = GraphInputs.idle(shape)
    inputs.tokens[:] = torch.randint(VOCAB, inputs.tokens.shape)
    inputs.uniforms[:] = torch.rand(inputs.uniforms.shape)
    for row in range(shape.batch):
        slot = row if shape.batch > 1 else call % 3
        inputs.spans[row] = slot, shape.context - shape.width - row, max(shape.width - row - call % 2, 1)
        inputs.settings[row] = ROWS[(row + call) % len(ROWS)].packed
    return inputs


def assert_graphs_match_eager(model, backend, **fields):
    ours, eager = (compile_model(model, name, **SHAPES | fields)._runner.backend for name in (backend, "eager"))
    assert ours.shapes == eager.shapes
    # State carries over, so a wrong write shows in a later call.
    for call, shape in enumerate(ours.shapes[::-1] * 3):
        inputs = busy_inputs(shape, call).tensors(ours.blueprint.has_sampler)
        for output, expected in zip(ours.run(shape, inputs), eager.run(shape, inputs), strict=True):
            torch.testing.assert_close(ours.fetch(output, False), expected, atol=2e-4, rtol=1e-4)
    return ours
