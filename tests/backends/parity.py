"""Compares each graph of a back end with the eager one, on inputs that use every setting."""

from unittest import mock

import torch

from nxd_generation.backends.eager import EagerBackend
from nxd_generation.graphs.copy import CopyGraph
from nxd_generation.graphs.decode import VerifyGraph
from nxd_generation.graphs.fused import FusedGraph
from nxd_generation.graphs.packed import FirstPackedGraph, PackedGraph
from nxd_generation.graphs.prefill import EmbedsPrefillGraph, FirstPrefillGraph, ScoreGraph
from nxd_generation.graphs.table import plan_graphs
from nxd_generation.sampling.constraints import pack_constraints
from nxd_generation.sampling.device import ResultColumn
from nxd_generation.sampling.params import MIN_CONFIDENCE, SamplingParams
from tests.tiny import VOCAB, compile_model, make_prompts, run, tiny_model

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


def busy_inputs(blueprint, graph, call):
    inputs = graph.idle_inputs(blueprint)
    if isinstance(graph, CopyGraph):
        inputs.destination[0] = call % 3
        inputs.source[0] = (call + 1) % 3
        inputs.length[0] = graph.context
        return inputs
    inputs.tokens[:] = torch.randint(VOCAB, inputs.tokens.shape)
    if isinstance(graph, EmbedsPrefillGraph):
        inputs.embeds[:] = torch.randn(inputs.embeds.shape)
    if isinstance(graph, PackedGraph):
        fill_packed(inputs, graph, call)
    else:
        for row in range(graph.batch):
            slot = row if graph.batch > 1 else call % 3
            inputs.spans[row] = slot, graph.context - graph.width - row, max(graph.width - row - call % 2, 1)
    if isinstance(graph, FirstPrefillGraph):
        inputs.spans[0, 2] = graph.width  # it caches its padding, which the next call here would take for tokens
    if inputs.sampling is not None:
        fill_sampling(inputs.sampling, call)
    return inputs


def fill_packed(inputs, graph, call):
    """A row of one token, a longer one, and perhaps padding."""
    total = graph.width - call % 2
    start = 0 if isinstance(graph, FirstPackedGraph) else graph.context - graph.width
    inputs.spans[:] = (call + 1) % 3, 0, 0
    inputs.spans[0] = call % 3, start, 1
    inputs.spans[1:total, 1:] = [(start + index, 1) for index in range(total - 1)]
    inputs.last[1:] = total - 1


def fill_sampling(inputs, call):
    inputs.uniforms[:] = torch.rand(inputs.uniforms.shape)
    for row in range(len(inputs.settings)):
        inputs.settings[row] = ROWS[(row + call) % len(ROWS)].packed
    inputs.settings[:, MIN_CONFIDENCE] = 0.05 * (call % 3)
    if inputs.constraints is not None:
        mask = torch.randint(2**31, (VOCAB // 32 + 1,), dtype=torch.int32).numpy()
        pack_constraints(inputs.constraints[0], {VOCAB - 1: 9.0, 2: -4.0}, mask if call % 2 else None)


def assert_graphs_match_eager(model, backend, draft=None, **fields):
    ours = compile_model(model, backend, draft, **SHAPES | fields).engine.runner.backend
    with mock.patch.object(EagerBackend, "default_buckets", staticmethod(ours.default_buckets)):
        eager = compile_model(model, "eager", draft, **SHAPES | fields).engine.runner.backend
    assert ours.graphs == eager.graphs
    # State carries over, so a wrong write shows in a later call.
    for call, graph in enumerate(ours.graphs[::-1] * 3):
        inputs = busy_inputs(ours.blueprint, graph, call)
        expected = outputs_in_use(eager, graph, inputs)
        torch.testing.assert_close(outputs_in_use(ours, graph, inputs), expected, atol=2e-4, rtol=1e-4)


def outputs_in_use(backend, graph, inputs):
    """A call's outputs by name, without the padding and the draft steps, which a back end is free to skip."""
    handles = backend.run(graph, inputs)._asdict()
    outputs = {name: backend.fetch(handle, False) for name, handle in handles.items() if handle is not None}
    if isinstance(graph, FusedGraph):
        is_drafted = outputs["result"][:, :-1, ResultColumn.DRAFT_TOKEN] >= 0
        outputs["result"] = outputs["result"][..., : ResultColumn.DRAFT_CONFIDENCE]
        outputs["draft_probs"] = outputs["draft_probs"][is_drafted]
        outputs["draft_logits"] = outputs["draft_logits"][is_drafted]
    if isinstance(graph, VerifyGraph | FusedGraph | ScoreGraph):
        is_real = torch.arange(graph.width) < torch.from_numpy(inputs.spans[:, 2:])
        if isinstance(graph, FusedGraph):
            is_real[:, 1:] &= is_drafted
        outputs = {name: x if "draft" in name else x[is_real[:, : x.shape[1]]] for name, x in outputs.items()}
    return outputs


def assert_readouts_match_eager(backend, **fields):
    """Hidden states, attention weights and embeddings."""
    wanted = {"output_hidden_states": True, "output_attentions": True}
    shapes = {"batch_size": 1, "sequence_length": 16, "prefill_buckets": [4], "on_device_sampling": False}
    prompts = make_prompts(7)

    def read(backend, **fields):
        model = compile_model(tiny_model(), backend, embeddings=True, **wanted, **shapes, **fields)
        output = run(model, prompts, max_new_tokens=2, **wanted)
        return output.hidden_states, output.attentions, model.embed(prompts)

    torch.testing.assert_close(read(backend, **fields), read("eager"), atol=1e-3, rtol=1e-3)


def lower_graphs(blueprint):
    """Each graph that the `neuron` back end would compile, with its HLO."""
    from nxd_generation.backends.xla.lowering import Lowering

    lowering = Lowering(blueprint)
    for graph in plan_graphs(blueprint):
        yield graph, lowering.lower(graph).hlo
