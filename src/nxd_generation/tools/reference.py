"""transformers' side of `verify`."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..graphs.blueprint import Blueprint
from ..graphs.encode import FRAMES_PER_POSITION, EncodeGraph
from ..loading.configs import read_config
from ..loading.weights import FolderCheckpoint
from ..modeling.checkpoint import Checkpoint
from ..modeling.families import auto_class, family_of, takes_audio
from ..modeling.quantization import Quantized
from ..modeling.reference import reference_model
from ..modeling.vision.configs import has_tower
from ..modeling.weight_names import text_model_keys
from ..ops import Ops
from ..ops.int4 import GROUP
from .internals import internals_of

START = 0  # any token will do to start a decoder behind an encoder
_CACHED = ("k_norm", "k", "v")  # modules that give keys or values, besides those that a family names


def source_for(model: Any, prompt: list[int]) -> Tensor:
    """The encoder's input beside a decoder's prompt: tokens (length,) that nearly fill a graph, or features."""
    config = model.config
    generator = torch.Generator().manual_seed(len(prompt))
    widths = [graph.width for graph in internals_of(model).graphs if type(graph) is EncodeGraph]
    width = widths[len(prompt) % len(widths)]
    if takes_audio(config):
        return torch.rand(config.num_mel_bins, FRAMES_PER_POSITION * width, generator=generator) - 0.5
    return torch.randint(config.vocab_size // 2, (max(width - 1, 1),), generator=generator)


class Reference:
    """transformers' model, with its weights rounded or quantized as those of `compiled` are."""

    def __init__(self, compiled: Any, folder: Path) -> None:
        self._compiled = compiled
        blueprint = internals_of(compiled).blueprint
        checkpoint = blueprint.checkpoints["target"]
        transformers.logging.disable_progress_bar()
        if isinstance(checkpoint, Quantized):
            dtype = torch.float32 if compiled.backend == "cpu" else compiled.dtype
            self.model = reference_model(checkpoint, blueprint.quantised_names(), blueprint.vision).to(dtype)
        elif not _loads_as_it_is(checkpoint) or blueprint.vision:
            self.model = reference_model(checkpoint, tower=blueprint.vision)
            for weight in self.model.parameters():  # not the rotary frequencies, which stay in float32
                weight.data = weight.data.to(compiled.dtype)
        else:
            self.model = auto_class(compiled.config).from_pretrained(
                folder,
                config=copy.deepcopy(checkpoint.config),
                dtype=compiled.dtype,
                attn_implementation="eager",  # sdpa drops soft-capping
            )
        self._restore_float32(blueprint)
        if compiled.neuron_config.compute_dtype == "bfloat16":
            for matrix in (weight for weight in self.model.parameters() if weight.ndim == 2):
                matrix.data = _round(matrix.data, "bfloat16")

    def _restore_float32(self, blueprint: Blueprint) -> None:
        """Undo the rounding of the weights that the graphs hold in float32."""
        checkpoint = blueprint.checkpoints["target"]
        weights = dict(self.model.named_parameters())
        keys = text_model_keys(weights, family_of(checkpoint.config))
        for _, _, source in blueprint.decoders(Ops(), 0, torch.float32)["target"].sources():
            if source.is_float32:
                weights[keys[source.name]].data = checkpoint.read(source.name).to(torch.float32, copy=True)

    @contextlib.contextmanager
    def rounding(self) -> Iterator[None]:
        """Round the inputs of its linear layers to `compute_dtype`, and its keys and values to `kv_cache_dtype`."""
        config = self._compiled.neuron_config
        cached = {*_CACHED, *(name.rpartition(".")[2] for name in family_of(self.model.config).qkv[-2:])}
        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if isinstance(module, nn.Linear | Conv1D):
                    hook = module.register_forward_pre_hook(lambda _, args: _round(args[0], config.compute_dtype))
                    hooks.enter_context(hook)
                if name.rpartition(".")[2] in cached:
                    hooks.enter_context(module.register_forward_hook(lambda _, __, y: _round(y, config.kv_cache_dtype)))
            yield

    @torch.no_grad()
    def run(self, prompt: list[int], tokens: list[int], **options: Any) -> Any:
        """Its output for `tokens`, which start with `prompt`."""
        input_ids = torch.tensor([tokens])
        if not self.model.config.is_encoder_decoder:
            return self.model(input_ids, attention_mask=torch.ones_like(input_ids), **options)
        source = source_for(self._compiled, prompt)[None]
        source = source.to(self.model.dtype) if source.is_floating_point() else source
        return self.model(source, decoder_input_ids=input_ids, use_cache=False, **options)

    def logits(self, prompt: list[int], answer: list[int]) -> Tensor:
        """The logits (steps, vocabulary) that come before each token of `answer`."""
        options = {} if self.model.config.is_encoder_decoder else {"logits_to_keep": len(answer)}
        return self.run(prompt, prompt + answer[:-1], **options).logits[0, -len(answer) :].float()


def _loads_as_it_is(checkpoint: Checkpoint) -> bool:
    """Whether transformers can read the text model from the checkpoint's own files."""
    if not isinstance(checkpoint, FolderCheckpoint) or checkpoint.expanded:
        return False
    return not has_tower(read_config(checkpoint.folder))


def _round(x: Tensor, dtype: str | None) -> Tensor:
    """x (..., size) with the values that it has in `dtype`. In int8, each group of it has a scale."""
    if dtype != "int8":
        return x.to(getattr(torch, dtype)).to(x.dtype) if dtype else x
    groups = F.pad(x.float(), (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    steps = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return ((groups / steps).round() * steps).flatten(-2)[..., : x.shape[-1]].to(x.dtype)
