"""Compares each graph of a back end with the eager one, on inputs that use every setting."""

import torch

from nxd_generation.sampling.choose import Result
from nxd_generation.sampling.constraints import pack_constraints
from nxd_generation.sampling.params import MIN_CONFIDENCE, SamplingParams
from tests.tiny import VOCAB, compile_model

SHAPES = {"batch_size": 3, "sequence_length": 32, "prefill_buckets": [8], "cache_buckets": [16], "batch_buckets": [3]}
ROWS = [
    SamplingParams(logprobs=True, repetition_penalty=1.7, min_length=99, eos_token_ids=(3, 4), fsd_threshold=0.1),
    SamplingParams(
        is_sampled=True,
        top_k=20,
        top_p=0.8,
        min_p=0.01,
        temperature=0.7,
        logprobs=True,
        fsd_threshold=0.02,
        fsd_div_type="js",
        confidence_measure="candidates",
    ),
    SamplingParams(
        is_sampled=True,
        presence_penalty=0.5,
        frequency_penalty=0.5,
        prompt_length=2,
        logprobs=True,
        confidence_measure="top_k",
    ),
]


def busy_inputs(blueprint, shape, call):
    inputs = blueprint.idle_inputs(shape)
    if shape.kind == "copy":
        inputs.spans[0] = call % 3, (call + 1) % 3, shape.context
        return inputs
    if blueprint.takes_constraints:
        mask = torch.randint(2**31, (VOCAB // 32 + 1,), dtype=torch.int32).numpy()
        pack_constraints(inputs.constraints[0], {VOCAB - 1: 9.0, 2: -4.0}, mask if call % 2 else None)
    inputs.tokens[:] = torch.randint(VOCAB, inputs.tokens.shape)
    inputs.uniforms[:] = torch.rand(inputs.uniforms.shape)
    if shape.kind == "embeds_prefill":
        inputs.tokens[..., :-1] = torch.randn(inputs.tokens[..., :-1].shape)
    for row in range(shape.batch):
        slot = row if shape.batch > 1 else call % 3
        inputs.spans[row] = slot, shape.context - shape.width - row, max(shape.width - row - call % 2, 1)
        inputs.settings[row] = ROWS[(row + call) % len(ROWS)].packed
    inputs.settings[:, MIN_CONFIDENCE] = 0.05 * (call % 3)
    return inputs


def assert_graphs_match_eager(model, backend, draft=None, **fields):
    ours, eager = (compile_model(model, name, draft, **SHAPES | fields)._runner.backend for name in (backend, "eager"))
    assert ours.shapes == eager.shapes
    # State carries over, so a wrong write shows in a later call.
    for call, shape in enumerate(ours.shapes[::-1] * 3):
        inputs = busy_inputs(ours.blueprint, shape, call).tensors(ours.blueprint.has_sampler)
        expected = eager.run(shape, inputs)
        outputs = [ours.fetch(output, False) for output in ours.run(shape, inputs)[: len(expected)]]
        for output, wanted in zip(in_use(shape, outputs), in_use(shape, expected), strict=True):
            torch.testing.assert_close(output, wanted, atol=2e-4, rtol=1e-4)


def in_use(shape, outputs):
    """A fused graph's outputs without the draft steps that a back end was free to skip."""
    if shape.kind != "fused":
        return outputs
    logits, result, from_draft = outputs
    drafted = result[..., Result.DRAFT] >= 0
    return logits, result[..., : Result.CONFIDENCE], from_draft[drafted[:, :-1].repeat(1, 2)]
