"""Compares a compiled model with transformers on the CPU, which scores the same tokens."""

import contextlib
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..generation.mixin import NxDGenerationMixin
from ..graphs.encode import EncodeGraph
from ..graphs.images import VisionGraph
from ..graphs.packed import FirstPackedGraph, PackedGraph
from ..messages import progress
from ..modeling.families import takes_audio
from ..planning.host import local_target
from ..sampling.params import SamplingParams
from .adapters import merge_into, random_adapter
from .images import ImageInputs, image_prompts, next_logits
from .internals import internals_of
from .padding import pad_prompts
from .reference import START, Reference, source_for

TEXT = (
    "A lighthouse keeper trimmed the wick at dusk, wound the clockwork, and wrote the weather in a ledger. "
    "Ships that passed in the night knew the coast by the rhythm of its lamps: two flashes here, one long beam there. "
    "In 1822 a new lens of stepped glass rings threw the light twenty miles out to sea. "
)
FLOAT32_TOLERANCE = 1e-4  # of the largest logit
ROUNDING_ALLOWANCE = 3  # times the error that transformers itself makes when it rounds to the same types
COPY_TOLERANCE = 0.05  # of the largest logit: two graphs round differently, and a wrong cache changes everything
STATE_TOLERANCE = 1e-3  # of the largest hidden state, weight or entry of an embedding, in float32
STATE_TOKENS = 64
IMAGE_TOLERANCE = 0.1  # of the largest logit, in 16 bits
ADAPTER_TOLERANCE = 0.3  # of the most that the adapter changes a logit, in 16 bits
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


@dataclass(frozen=True)
class Comparison:
    """One greedy answer against the reference."""

    prompt_length: int
    is_drafted: bool
    logit_error: float
    differing_tokens: int
    largest_gap: float  # between the reference's best logit and its logit for our token


@dataclass(frozen=True)
class VerifyReport:
    machine: str
    versions: dict[str, str]
    new_tokens: int
    tolerance: float
    comparisons: list[Comparison]
    device_checks: dict[str, bool]  # whether the graph agrees with the host, by what was tried
    state_checks: dict[str, bool]  # whether further outputs, and a row with an adapter, agree with transformers'
    num_graphs: int
    graphs_not_run: list[str]

    @property
    def passed(self) -> bool:
        # A token may differ only where the logits' error can explain it: both candidates may be off, in opposite ways.
        logits_match = all(each.logit_error <= self.tolerance for each in self.comparisons)
        tokens_match = all(each.largest_gap <= 2 * self.tolerance for each in self.comparisons)
        return logits_match and tokens_match and all((self.device_checks | self.state_checks).values())


@dataclass(frozen=True)
class _Answer:
    prompt: list[int]
    is_drafted: bool
    tokens: list[int]
    logits: Tensor  # (steps, vocabulary)
    device_tokens: list[int]  # from a call that fetched no logits


def verify_model(model: Any, weights_folder: Path, new_tokens: int, max_length: int) -> VerifyReport:
    """Run every graph that sequences of up to `max_length` reach. transformers loads from `weights_folder`."""
    config = model.neuron_config
    steps = min(new_tokens, config.sequence_length - 1)
    longest_prompt = min(max_length, config.sequence_length) - steps
    prompts = _make_prompts(model, longest_prompt, steps)

    batches = [prompts[start : start + config.batch_size] for start in range(0, len(prompts), config.batch_size)]
    answers = _answer_greedily(model, batches + _sharing_batches(model, prompts[-1]), steps, drafter=None)
    for drafter in _drafters(model):
        answers += _answer_greedily(model, batches, steps, drafter)
    checks = {name: _sampler_matches_host(model, prompts[0], steps, options) for name, options in SAMPLERS.items()}
    if config.batch_size > 1:
        checks["copied slot"] = _copy_matches_source(model, prompts[-1])
    if any(isinstance(graph, FirstPackedGraph) for graph in internals_of(model).graphs):
        checks["continued prompt"] = _continuing_matches_whole(model, prompts[-1][:STATE_TOKENS])
    checks["greedy"] = all(answer.device_tokens == answer.tokens for answer in answers)

    reference = Reference(model, weights_folder)
    expected, rounded = _reference_logits(model, reference, answers)
    tolerance = FLOAT32_TOLERANCE * float(expected.abs().max())
    if rounded is not None:
        tolerance = ROUNDING_ALLOWANCE * float((rounded - expected).abs().max())
    state_checks = _states_match(model, reference, prompts[len(prompts) // 2][:STATE_TOKENS])
    if rounded is not None and (config.compute_dtype or config.kv_cache_dtype):
        # One sensitive position can set a tolerance that a wrong graph would pass.
        ours, theirs = (_typical_error(each, expected) for each in (torch.stack([a.logits for a in answers]), rounded))
        state_checks["typical error"] = ours <= ROUNDING_ALLOWANCE * theirs
    if with_images := image_prompts(model, prompts[-1], min(longest_prompt, internals_of(model).max_prompt_length)):
        state_checks["images"] = all(
            _image_matches(model, reference, each) for each in progress(with_images, "Comparing images")
        )
    if config.max_loras:
        state_checks["adapter"] = _adapter_matches(model, reference, prompts[len(prompts) // 2], steps)
    internals = internals_of(model)
    return VerifyReport(
        machine=local_target() or platform.machine(),
        versions=_versions(),
        new_tokens=steps,
        tolerance=tolerance,
        comparisons=[_compare(answer, logits) for answer, logits in zip(answers, expected, strict=True)],
        device_checks=checks,
        state_checks=state_checks,
        num_graphs=len(internals.graphs),
        graphs_not_run=[graph.name for graph in internals.graphs if graph not in internals.graphs_run],
    )


def _make_prompts(model: Any, longest: int, new_tokens: int) -> list[list[int]]:
    """One that fills each prefill width, and one whose answer crosses each cache bucket's edge."""
    internals = internals_of(model)
    longest = min(longest, internals.max_prompt_length)
    wanted = {1}
    encoders = [graph for graph in internals.graphs if isinstance(graph, EncodeGraph)]
    for graph in (graph for graph in internals.graphs if not isinstance(graph, EncodeGraph | VisionGraph)):
        wanted |= {graph.width, graph.context - new_tokens // 2}
        if isinstance(graph, FirstPackedGraph):
            wanted.add(graph.width + 1)  # the shortest that needs another graph
    wanted |= set(range(1, len(encoders) + 1))  # a prompt's length chooses its source's
    lengths = sorted({max(1, min(length, longest)) for length in wanted})

    if model.tokenizer is None:
        pool = torch.randint(model.config.vocab_size, (97,), generator=torch.Generator().manual_seed(0)).tolist()
    else:
        pool = model.tokenizer.encode(TEXT, add_special_tokens=False)
    # Each starts elsewhere in the pool, so that one slot's cache cannot pass for another's.
    prompts = [[pool[(7 * row + i) % len(pool)] for i in range(length)] for row, length in enumerate(lengths)]
    return [[START, *prompt[1:]] for prompt in prompts] if encoders else prompts


def _sharing_batches(model: Any, text: list[int]) -> list[list[list[int]]]:
    """For each graph that prompts can share, two parts of `text` that fill it together."""
    widths = {min(graph.width, len(text)) for graph in internals_of(model).graphs if isinstance(graph, PackedGraph)}
    return [[part for part in (text[: width // 3], text[width // 3 : width]) if part] for width in sorted(widths)]


def _drafters(model: Any) -> list[dict[str, Any]]:
    """generate()'s options for each way of drafting that the model has graphs for."""
    config = model.neuron_config
    drafters: list[dict[str, Any]] = []
    if config.assistant_early_exit:
        drafters.append({"assistant_early_exit": config.assistant_early_exit})
    if internals_of(model).blueprint.draft is not None:
        drafters.append({})
    elif config.speculation_length:
        drafters.append({"assistant_model": model})  # a verify graph needs a draft, and the model itself will do
    return drafters


def _answer_greedily(
    model: Any, batches: list[list[list[int]]], steps: int, drafter: dict[str, Any] | None
) -> list[_Answer]:
    options: dict[str, Any] = {"max_new_tokens": steps, "use_model_defaults": False}
    if drafter is None:
        options["num_assistant_tokens"] = 0
    else:
        options |= {"assistant_confidence_threshold": 0, "num_assistant_tokens_schedule": "constant", **drafter}

    answers = []
    for batch in progress(batches, "Generating"):
        output = _generate(model, batch, output_logits=True, return_dict_in_generate=True, **options)
        tokens = output.sequences[:, -steps:].tolist()
        logits = torch.stack(output.logits, 1)
        device_tokens = _generate(model, batch, **options)[:, -steps:].tolist()
        for row, prompt in enumerate(batch):
            answers.append(_Answer(prompt, drafter is not None, tokens[row], logits[row], device_tokens[row]))
    return answers


def _sampler_matches_host(model: Any, prompt: list[int], steps: int, sampler: dict[str, Any]) -> bool:
    """Whether the graph draws what transformers' processors draw on the host, from the same logits and uniforms."""
    options = {
        **sampler,
        "do_sample": True,
        "seed": 0,
        "max_new_tokens": steps,
        "output_logprobs": True,
        "use_model_defaults": False,
        "num_assistant_tokens": 0,
    }
    device = _generate(model, [prompt], output_scores=False, **options)
    host = _generate(model, [prompt], output_scores=True, **options)
    for step, scores in enumerate(host.scores):
        position = len(prompt) + step
        token = int(device.sequences[0, position])
        probs = scores[0].double().softmax(-1)
        below = probs[:token].sum()
        uniform = SamplingParams(seed=0).uniform(position)
        if not below - SAMPLER_TOLERANCE <= uniform <= below + probs[token] + SAMPLER_TOLERANCE:
            return False
        if abs(device.sampled_logprobs[0, step] - probs[token].log()) > 10 * SAMPLER_TOLERANCE:
            return False
        if token != host.sequences[0, position]:
            break  # the uniform fell on an edge, and the two texts part here
    return True


def _copy_matches_source(model: Any, prompt: list[int]) -> bool:
    """Whether the second of two samples, whose cache is a copy, starts from the logits of the first."""
    output = _generate(
        model,
        [prompt],
        do_sample=True,
        num_return_sequences=2,
        max_new_tokens=1,
        use_model_defaults=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    first, second = output.logits[0]
    return bool((first - second).abs().max() <= COPY_TOLERANCE * first.abs().max())


def _continuing_matches_whole(model: Any, prompt: list[int]) -> bool:
    """Whether a short prompt gives the same logits when its first half is already in the cache."""
    options = {"max_new_tokens": 1, "use_model_defaults": False, "output_logits": True, "return_dict_in_generate": True}
    whole = _generate(model, [prompt], **options).logits[0]
    model.engine.forget_slots()
    _generate(model, [prompt[: (len(prompt) + 1) // 2]], **options)
    continued = _generate(model, [prompt], prefix_reuse=True, **options).logits[0]
    return bool((whole - continued).abs().max() <= COPY_TOLERANCE * whole.abs().max())


def _reference_logits(model: Any, reference: Reference, answers: list[_Answer]) -> tuple[Tensor, Tensor | None]:
    """transformers' logits (answers, steps, vocabulary) in float32, and rounding as the model does, if it does."""

    def score() -> Tensor:
        rows = progress(answers, "Scoring")
        return torch.stack([reference.logits(answer.prompt, answer.tokens) for answer in rows])

    with reference.rounding():
        rounded = None if internals_of(model).is_exact else score()
    reference.model.float()
    return score(), rounded


def _typical_error(logits: Tensor, expected: Tensor) -> float:
    """The median step's. A shift of all its logits changes no probability, and does not count."""
    return float((logits - expected).std(-1).median())


def _states_match(model: Any, reference: Reference, prompt: list[int]) -> dict[str, bool]:
    """Whether each further output of the graphs is transformers', for a prompt."""
    config = model.neuron_config
    asked = {"output_hidden_states": config.output_hidden_states, "output_attentions": config.output_attentions}
    if not (any(asked.values()) or config.embeddings):
        return {}
    theirs = reference.run(prompt, prompt, **asked | {"output_hidden_states": True})
    options = {"max_new_tokens": 1, "use_model_defaults": False, "num_assistant_tokens": 0}
    ours = _generate(model, [prompt], return_dict_in_generate=True, **asked, **options)
    pairs = {}
    for name in (name for name in ours if name.endswith(("hidden_states", "attentions"))):
        layers = ours[name] if name.startswith("encoder") else ours[name][0]
        pairs[name.replace("_", " ")] = (torch.stack(layers), torch.stack(theirs[name]))
    if config.embeddings:
        pairs["embedding"] = (model.embed([prompt])[0], model.pooling.pool(theirs.hidden_states[-1][0]))
    tolerance = STATE_TOLERANCE if internals_of(model).is_exact else COPY_TOLERANCE
    return {name: bool((a - b).abs().max() <= tolerance * b.abs().max()) for name, (a, b) in pairs.items()}


def _image_matches(model: Any, reference: Reference, inputs: ImageInputs) -> bool:
    """Whether the first decode step after a prompt with an image gives transformers' logits."""
    options: dict[str, Any] = {"max_new_tokens": 2, "use_model_defaults": False, "num_assistant_tokens": 0}
    options["suppress_tokens"] = [reference.model.config.image_token_id]
    output = model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options)
    expected = next_logits(reference.model, inputs | {"input_ids": output.sequences[:, :-1]})
    share = STATE_TOLERANCE if internals_of(model).is_exact else IMAGE_TOLERANCE
    return bool((output.logits[-1][0] - expected).abs().max() <= share * expected.abs().max())


def _adapter_matches(model: Any, reference: Reference, prompt: list[int], steps: int) -> bool:
    """Whether a random adapter in the tables does what it does merged into `reference`, which it changes for good."""
    adapter = random_adapter(model, reference.model)
    options = {"max_new_tokens": steps, "use_model_defaults": False, "num_assistant_tokens": 0}
    model.engine.adapters["verified"] = adapter
    output = _generate(
        model, [prompt], adapter_names="verified", output_logits=True, return_dict_in_generate=True, **options
    )
    model.delete_adapter("verified")
    tokens = output.sequences[0, -steps:].tolist()
    before = reference.logits(prompt, tokens)
    merge_into(reference.model, adapter)
    expected = reference.logits(prompt, tokens)
    share = STATE_TOLERANCE if internals_of(model).is_exact else ADAPTER_TOLERANCE
    return bool((torch.cat(output.logits) - expected).abs().max() <= share * (expected - before).abs().max())


def _generate(model: Any, prompts: list[list[int]], **options: Any) -> Any:
    """Behind an encoder, the prompts are the decoder's. Whisper's own loop is left out."""
    input_ids, mask = pad_prompts(prompts)
    if not model.config.is_encoder_decoder:
        return model.generate(input_ids, mask, **options)
    sources = [source_for(model, prompt) for prompt in prompts]
    inputs = [torch.stack(sources)] if takes_audio(model.config) else pad_prompts([each.tolist() for each in sources])
    options |= {"decoder_input_ids": input_ids, "decoder_attention_mask": mask, "decoder_start_token_id": START}
    return NxDGenerationMixin.generate(model, *inputs, **options)


def _compare(answer: _Answer, expected: Tensor) -> Comparison:
    """`expected` is (steps, vocabulary)."""
    chosen = expected.gather(-1, torch.tensor(answer.tokens)[:, None])[:, 0]
    gaps = expected.amax(-1) - chosen
    return Comparison(
        prompt_length=len(answer.prompt),
        is_drafted=answer.is_drafted,
        logit_error=float((answer.logits - expected).abs().max()),
        differing_tokens=int((gaps > 0).sum()),
        largest_gap=float(gaps.max()),
    )


def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
