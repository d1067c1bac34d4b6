"""`nxd-generation verify`: a compiled model against transformers on the CPU, scoring the same tokens."""

import copy
import json
import platform
from argparse import Namespace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ..messages import check_integer, progress
from ..modeling.quantization import Quantized
from ..modeling.reference import reference_model
from ..planning.host import local_target
from ..sampling.params import SamplingParams
from .loading import load_model, neuron_config, open_source

TEXT = (
    "A lighthouse keeper trimmed the wick at dusk, wound the clockwork, and wrote the weather in a ledger. "
    "Ships that passed in the night knew the coast by the rhythm of its lamps: two flashes here, one long beam there. "
    "In 1822 a new lens of stepped glass rings threw the light twenty miles out to sea. "
)
FLOAT32_TOLERANCE = 1e-4  # of the largest logit
ROUNDING_ALLOWANCE = 3  # times the error that transformers itself makes in the same 16-bit type
COPY_TOLERANCE = 0.05  # of the largest logit: two graphs round differently, and a wrong cache changes everything
SAMPLER_TOLERANCE = 1e-3  # in probability
SAMPLERS: dict[str, dict[str, Any]] = {
    "unfiltered": {"top_k": 0},
    "top-k with penalties": {"top_k": 20, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    "top-p with min-p": {"top_k": 0, "top_p": 0.7, "min_p": 0.02, "temperature": 0.8},
}
_PACKAGES = (
    "nxd-generation",
    "torch",
    "transformers",
    "torch-xla",
    "torch-neuronx",
    "neuronx-cc",
    "neuronx_distributed",
)


def run(args: Namespace) -> int:
    check_integer("--new_tokens", args.new_tokens, 2)
    check_integer("--max_length", args.max_length, args.new_tokens + 1)
    source = open_source(args)
    if args.backend == "auto" and source.saved_backend:
        args.backend = source.saved_backend  # passing on another one would prove nothing about what was compiled
    model = load_model(args, source, neuron_config(args, source))
    config, shapes = model.neuron_config, model._runner.backend.shapes
    steps = min(args.new_tokens, config.sequence_length - 1)
    prompts = _prompts(model, min(args.max_length, config.sequence_length) - steps, steps)
    # A verify graph needs a draft, and the model itself will do.
    drafting = {"assistant_model": model} if config.speculation_length and source.draft is None else {}
    runs = [_greedy(model, prompts, steps, num_assistant_tokens=0)]
    if layer := config.assistant_early_exit:
        runs.append(_greedy(model, prompts, steps, assistant_confidence_threshold=0, assistant_early_exit=layer))
    if config.speculation_length:
        runs.append(_greedy(model, prompts, steps, assistant_confidence_threshold=0, **drafting))
    sequences = [sequence for run in runs for sequence in run.sequences]
    logits, device_tokens = torch.cat([run.logits for run in runs]), torch.cat([run.device_tokens for run in runs])
    samplers = {name: _samplers_agree(model, prompts[0], steps, options) for name, options in SAMPLERS.items()}

    if config.batch_size > 1:
        samplers["copied slot"] = _copy_agrees(model, prompts[-1])

    expected, tolerance = _reference(source.weights_folder(), model, sequences, steps)
    errors = (logits - expected).abs().amax((1, 2))
    # A token may differ only where the logits' error can explain it: both candidates may be off, in opposite ways.
    chosen = torch.tensor([sequence[-steps:] for sequence in sequences])
    gaps = expected.amax(-1) - expected.gather(-1, chosen[..., None])[..., 0]
    samplers["greedy"] = device_tokens.equal(chosen)
    passed = bool((errors <= tolerance).all() and (gaps <= 2 * tolerance).all()) and all(samplers.values())

    print(f"model: {args.model} ({model.config.model_type})")
    print(f"back end: {model.backend}, on {local_target() or platform.machine()}")
    print(f"neuron_config: {json.dumps(config.to_dict())}")
    print(f"versions: Python {platform.python_version()}, {', '.join(_versions())}")
    print("prompt length  drafts  logit error  tokens that differ  largest gap")
    for row, (sequence, error, gap) in enumerate(zip(sequences, errors, gaps, strict=True)):
        differing, drafts = f"{int((gap > 0).sum())} of {steps}", "yes" if row >= len(prompts) else "no"
        print(f"{len(sequence) - steps:13}  {drafts:>6}  {error:11.2e}  {differing:>18}  {gap.max():11.2e}")
    if config.on_device_sampling:
        print(
            "device against host: "
            + "; ".join(f"{name} {'agrees' if ok else 'DIFFERS'}" for name, ok in samplers.items())
        )
    unused = [shape.name for shape in shapes if shape not in model._runner.graphs_used]
    print(
        f"graphs run: {len(shapes) - len(unused)} of {len(shapes)}" + f"; not run: {', '.join(unused)}" * bool(unused)
    )
    print(f"{'PASSED' if passed else 'FAILED'}: the tolerance is {tolerance:.2e} for logits, and twice that for a gap")
    return 0 if passed else 1


def _prompts(model: Any, longest: int, new_tokens: int) -> list[list[int]]:
    """One that fills each prefill width, and one whose answer crosses each cache bucket's edge."""
    shapes, longest = model._runner.backend.shapes, min(longest, model._runner.max_prompt_length)
    lengths = {1, *(shape.width for shape in shapes), *(shape.context - new_tokens // 2 for shape in shapes)}
    if model.tokenizer is None:
        pool = torch.randint(model.config.vocab_size, (97,), generator=torch.Generator().manual_seed(0)).tolist()
    else:
        pool = model.tokenizer.encode(TEXT, add_special_tokens=False)
    clipped = sorted({max(1, min(length, longest)) for length in lengths})
    return [[pool[(7 * row + i) % len(pool)] for i in range(length)] for row, length in enumerate(clipped)]


class _Run(NamedTuple):
    sequences: list[list[int]]
    logits: Tensor  # (prompts, steps, vocabulary)
    device_tokens: Tensor  # (prompts, steps), from a call that fetched no logits


def _greedy(model: Any, prompts: list[list[int]], steps: int, **options: Any) -> _Run:
    options |= {"max_new_tokens": steps, "use_model_defaults": False}
    size, tokens, logits, device_tokens = model.neuron_config.batch_size, [], [], []
    for start in progress(range(0, len(prompts), size), "Generating"):
        batch = [torch.tensor(prompt) for prompt in prompts[start : start + size]]
        input_ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-1)
        output = model.generate(input_ids, input_ids >= 0, output_logits=True, return_dict_in_generate=True, **options)
        tokens += output.sequences[:, -steps:].tolist()
        logits.append(torch.stack(output.logits, 1))
        device_tokens.append(model.generate(input_ids, input_ids >= 0, **options)[:, -steps:])
    return _Run([a + b for a, b in zip(prompts, tokens, strict=True)], torch.cat(logits), torch.cat(device_tokens))


def _samplers_agree(model: Any, prompt: list[int], steps: int, options: dict[str, Any]) -> bool:
    """Whether the graph draws what transformers' processors draw on the host, from the same logits and uniforms."""
    options = options | {"do_sample": True, "seed": 0, "max_new_tokens": steps, "output_logprobs": True}
    options |= {"use_model_defaults": False, "num_assistant_tokens": 0}
    device, host = (model.generate(torch.tensor([prompt]), output_scores=on, **options) for on in (False, True))
    for step, scores in enumerate(host.scores):
        position, probs = len(prompt) + step, scores[0].double().softmax(-1)
        token, uniform = int(device.sequences[0, position]), SamplingParams(seed=0).uniform(position)
        is_drawn = probs[:token].sum() - SAMPLER_TOLERANCE <= uniform <= probs[: token + 1].sum() + SAMPLER_TOLERANCE
        if not is_drawn or abs(device.sampled_logprobs[0, step] - probs[token].log()) > 10 * SAMPLER_TOLERANCE:
            return False
        if token != host.sequences[0, position]:
            break  # the uniform fell on an edge, and the two texts part here
    return True


def _copy_agrees(model: Any, prompt: list[int]) -> bool:
    """Whether the second of two samples, whose cache is a copy, starts from the logits of the first."""
    options = {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 1, "use_model_defaults": False}
    output = model.generate(torch.tensor([prompt]), output_logits=True, return_dict_in_generate=True, **options)
    first, second = output.logits[0]
    return bool((first - second).abs().max() <= COPY_TOLERANCE * first.abs().max())


def _reference(folder: Path, model: Any, sequences: list[list[int]], steps: int) -> tuple[Tensor, float]:
    """transformers' float32 logits with the same weights, and the error allowed in the back end's arithmetic."""
    transformers.logging.disable_progress_bar()
    config, checkpoint = copy.deepcopy(model.config), model._runner.backend.blueprint.checkpoints["target"]
    if isinstance(checkpoint, Quantized):
        reference = reference_model(checkpoint).to(torch.float32 if model.backend == "cpu" else model.dtype)
    else:
        reference = transformers.AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=model.dtype, attn_implementation="eager"
        )  # sdpa drops soft-capping

    @torch.no_grad()
    def score() -> Tensor:
        inputs = [torch.tensor([sequence[:-1]]) for sequence in sequences]
        outputs = (
            reference(x, attention_mask=torch.ones_like(x), logits_to_keep=steps) for x in progress(inputs, "Scoring")
        )
        return torch.cat([output.logits[:, -steps:].float() for output in outputs])

    rounded = score() if model._runner.backend.dtype != torch.float32 else None
    reference.float()
    expected = score()
    if rounded is None:
        return expected, FLOAT32_TOLERANCE * float(expected.abs().max())
    return expected, ROUNDING_ALLOWANCE * float((rounded - expected).abs().max())


def _versions() -> list[str]:
    installed = {dist.name.lower().replace("_", "-"): dist.version for dist in metadata.distributions() if dist.name}
    return [f"{name} {installed[key]}" for name in _PACKAGES if (key := name.replace("_", "-")) in installed]
