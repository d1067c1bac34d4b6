"""Run by test_distributed.py under torchrun. Each rank writes what it generated."""

import json
import os
import sys
from pathlib import Path

import torch

from nxd_generation import NeuronModelForCausalLM
from nxd_generation.compat import NEED_TRANSFORMERS_5, TRANSFORMERS_5
from tests import adapters
from tests import encoder_decoders as seq2seq
from tests.drafters.cases import case
from tests.drafts import NO_GATE, counts, draft_model
from tests.tiny import FAMILIES, build_model, compile_model, make_prompts, run, tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = make_prompts(1, 9, 20)
SHAPES = {"batch_size": 3, "sequence_length": 32, "prefill_buckets": [8], "batch_buckets": [3]}
SAMPLED = {"do_sample": True, "seed": 2}
CALLS = [
    {},
    {"repetition_penalty": 0.5, "min_new_tokens": 4, "eos_token_id": [1, 300], "output_logprobs": True},
    SAMPLED | {"top_k": 0},
    SAMPLED | {"top_p": 0.8, "frequency_penalty": 1.0},
    SAMPLED | {"top_k": 0, "top_p": 0.999, "temperature": 4.0},
    SAMPLED | {"typical_p": 0.9},
]


def speculate(degree):
    shapes, draft, results = SHAPES | {"tp_degree": degree, "speculation_length": 3}, draft_model("partial"), []
    fused, separate = compile_model(tiny_model(), "cpu", draft, **shapes), compile_model(tiny_model(), **shapes)
    for model, assistant in ((fused, None), (separate, draft)):
        for options in (CALLS[0], CALLS[3], {"fsd_threshold": 0.1}):
            output = run(model, PROMPTS, max_new_tokens=6, assistant_model=assistant, **options, **NO_GATE)
            results.append([output.answers, list(counts(output))])
    for name in ("early exit", "eagle", *["multi-token"] * TRANSFORMERS_5):
        model = case(name).compile(**shapes)
        output = run(model, PROMPTS, max_new_tokens=6, **case(name).options)
        results.append([output.answers, list(counts(output))])
    # Timings differ between the ranks, which still have to draft in step.
    return [*results, run(fused, PROMPTS, max_new_tokens=10, num_assistant_tokens_schedule="auto").answers]


def adapt(degree, family, backend):
    model = compile_model(tiny_model(family), backend, tp_degree=degree, max_loras=1, **SHAPES)
    adapters.load_all(model, ["every layer"], family)
    return run(model, PROMPTS, max_new_tokens=6, adapter_names=["every layer", adapters.BASE, "every layer"]).answers


def read_source(kind, degree):
    """Three heads do not divide evenly."""
    model = seq2seq.compile_tiny(
        kind, "cpu", tp_degree=degree, output_attentions=True, encoder_buckets=None if kind == "whisper" else [50]
    )
    inputs = seq2seq.batch_of(seq2seq.sources(kind, (4, 9)))
    output = model.generate(**inputs, max_new_tokens=4, output_attentions=True, return_dict_in_generate=True)
    return [output.sequences.tolist(), output.cross_attentions[-1][-1].flatten().tolist()]


def generate(kind, degree, folder):
    if kind == "families":
        names = [name for name in FAMILIES if TRANSFORMERS_5 or not name.startswith(NEED_TRANSFORMERS_5)]
        models = [compile_model(tiny_model(name), tp_degree=degree, **SHAPES) for name in names]
        models.append(compile_model(tiny_model("gpt_oss"), "cpu", tp_degree=degree, quantization="int8", **SHAPES))
        whole_groups = build_model(head_dim=32, intermediate_size=384, num_attention_heads=12, num_key_value_heads=6)
        models.append(compile_model(whole_groups, tp_degree=degree, quantization="int4", **SHAPES))
        results = [run(model, PROMPTS, max_new_tokens=10, output_logprobs=True).logprobs.tolist() for model in models]
        return results + [read_source(kind, degree) for kind in seq2seq.KINDS]
    if kind == "checkpoint":
        config = NeuronModelForCausalLM.get_neuron_config(SMOL, tensor_parallel_size=degree, **SHAPES)
        models = [NeuronModelForCausalLM.from_pretrained(SMOL, config, "cpu")]
    elif kind == "brief":  # more ranks than cores make every collective slow
        shapes = SHAPES | {"tp_degree": degree, "speculation_length": 3}
        models = [compile_model(tiny_model(), "cpu", draft_model("partial"), **shapes)]
        models.append(compile_model(tiny_model("gpt2"), **shapes))
    else:
        compile_model(tiny_model("qwen2"), tp_degree=degree, **SHAPES).save_pretrained(folder / f"saved{degree}")
        models = [NeuronModelForCausalLM.from_pretrained(folder / f"saved{degree}", backend="eager")]
        models += [compile_model(tiny_model(family), "cpu", tp_degree=degree, **SHAPES) for family in ("llama", "gpt2")]
    calls = CALLS if kind == "tiny" else [CALLS[0], CALLS[3]]
    results = [run(model, PROMPTS, max_new_tokens=8, **options).answers for model in models for options in calls]
    if kind == "tiny":
        results += speculate(degree)
        results += [adapt(degree, "llama", "cpu"), adapt(degree, "gpt2", "eager")]
    for measure in ("top_k", "candidates"):
        options = CALLS[3] | {"num_return_sequences": 3, "output_confidences": True, "confidence_measure": measure}
        output = run(models[-1], PROMPTS[2:], max_new_tokens=3, **options)
        results.append([output.answers, output.confidences.flatten().tolist()])
    # Without a seed, the ranks follow the first one's generator.
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    return [*results, run(models[0], PROMPTS, max_new_tokens=4, do_sample=True).answers]


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    results = generate(sys.argv[1], int(os.environ["WORLD_SIZE"]), folder)
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
