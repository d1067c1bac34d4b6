"""`nxd-generation verify`: a compiled model against transformers on the CPU, scoring the same tokens."""

import json
import platform
from argparse import Namespace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..messages import check_integer, progress
from ..planning.host import local_target
from .loading import load_model, neuron_config, open_source

TEXT = (
    "A lighthouse keeper trimmed the wick at dusk, wound the clockwork, and wrote the weather in a ledger. "
    "Ships that passed in the night knew the coast by the rhythm of its lamps: two flashes here, one long beam there. "
    "In 1822 a new lens of stepped glass rings threw the light twenty miles out to sea. "
)
FLOAT32_TOLERANCE = 1e-4  # of the largest logit
ROUNDING_ALLOWANCE = 3  # times the error that transformers itself makes in the same 16-bit type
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
    model = load_model(args, source, neuron_config(args, source))
    backend, config = model._runner.backend, model.neuron_config
    new_tokens = min(args.new_tokens, config.sequence_length - 1)
    prompts = _prompts(model, min(args.max_length, config.sequence_length) - new_tokens, new_tokens)
    sequences, logits, device_tokens = _generate(model, prompts, new_tokens)

    expected, tolerance = _reference(source.weights_folder(), model, sequences, new_tokens)
    errors = (logits - expected).abs().amax((1, 2))
    # A token may differ only where the logits' error can explain it: both candidates may be off, in opposite ways.
    chosen = torch.tensor([sequence[-new_tokens:] for sequence in sequences])
    gaps = expected.amax(-1) - expected.gather(-1, chosen[..., None])[..., 0]
    samplers_agree = (device_tokens == chosen).all(1)
    passed = bool((errors <= tolerance).all() and (gaps <= 2 * tolerance).all() and samplers_agree.all())

    print(f"model: {args.model} ({model.config.model_type})")
    print(f"back end: {model.backend}, {len(backend.shapes)} graphs, on {local_target() or platform.machine()}")
    print(f"neuron_config: {json.dumps(config.to_dict())}")
    print(f"versions: Python {platform.python_version()}, {', '.join(_versions())}")
    print("prompt length  logit error  tokens that differ  largest gap  device = host sampling")
    for prompt, error, gap, agrees in zip(prompts, errors, gaps, samplers_agree, strict=True):
        differing = f"{int((gap > 0).sum())} of {new_tokens}"
        print(f"{len(prompt):13}  {error:11.2e}  {differing:>18}  {gap.max():11.2e}  {'yes' if agrees else 'NO':>22}")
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


def _generate(model: Any, prompts: list[list[int]], new_tokens: int) -> tuple[list[list[int]], Tensor, Tensor]:
    """The sequences, their logits (prompts, steps, vocabulary), and the tokens of a run that fetched no logits."""
    options = {"max_new_tokens": new_tokens, "use_model_defaults": False}
    size, tokens, logits, device_tokens = model.neuron_config.batch_size, [], [], []
    for start in progress(range(0, len(prompts), size), "Generating"):
        batch = [torch.tensor(prompt) for prompt in prompts[start : start + size]]
        input_ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-1)
        output = model.generate(input_ids, input_ids >= 0, output_logits=True, return_dict_in_generate=True, **options)
        tokens += output.sequences[:, -new_tokens:].tolist()
        logits.append(torch.stack(output.logits, 1))
        device_tokens.append(model.generate(input_ids, input_ids >= 0, **options)[:, -new_tokens:])
    return [a + b for a, b in zip(prompts, tokens, strict=True)], torch.cat(logits), torch.cat(device_tokens)


def _reference(folder: Path, model: Any, sequences: list[list[int]], steps: int) -> tuple[Tensor, float]:
    """transformers' float32 logits with the same weights, and the error allowed in the back end's arithmetic."""
    transformers.logging.disable_progress_bar()
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=model.neuron_config.torch_dtype)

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
