"""transformers' generate() on static graphs. The names in `__all__` are public, as are
`testing` and `ray_serve.build`. Every other submodule is internal.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import NxDNeuronConfig
    from .deepconf.think import deep_think
    from .drafters.base import Drafter
    from .generation.image_text import NeuronModelForImageTextToText
    from .generation.mixin import NxDGenerationMixin
    from .generation.model import NeuronModelForCausalLM
    from .generation.optimum import from_optimum
    from .generation.seq2seq import NeuronModelForSeq2SeqLM
    from .generation.speech import NeuronModelForSpeechSeq2Seq, NeuronWhisperForConditionalGeneration
    from .runners.base import Draft
    from .sampling.sampler import Sampler, prepare_sampling_params

# For transformers' `custom_generate=`: the folder that holds custom_generate/generate.py.
CUSTOM_GENERATE = str(Path(__file__).parent)

__all__ = [
    "CUSTOM_GENERATE",
    "Draft",
    "Drafter",
    "NeuronModelForCausalLM",
    "NeuronModelForImageTextToText",
    "NeuronModelForSeq2SeqLM",
    "NeuronModelForSpeechSeq2Seq",
    "NeuronWhisperForConditionalGeneration",
    "NxDGenerationMixin",
    "NxDNeuronConfig",
    "Sampler",
    "deep_think",
    "from_optimum",
    "prepare_sampling_params",
]

# Imported on first use, so that the command's --help does not wait for torch.
_MODULES = {
    "Draft": ".runners.base",
    "Drafter": ".drafters.base",
    "NeuronModelForCausalLM": ".generation.model",
    "NeuronModelForImageTextToText": ".generation.image_text",
    "NeuronModelForSeq2SeqLM": ".generation.seq2seq",
    "NeuronModelForSpeechSeq2Seq": ".generation.speech",
    "NeuronWhisperForConditionalGeneration": ".generation.speech",
    "NxDGenerationMixin": ".generation.mixin",
    "NxDNeuronConfig": ".config",
    "Sampler": ".sampling.sampler",
    "deep_think": ".deepconf.think",
    "from_optimum": ".generation.optimum",
    "prepare_sampling_params": ".sampling.sampler",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module(".testing", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
