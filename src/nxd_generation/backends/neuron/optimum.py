"""Loads a model that optimum-neuron compiled, with optimum-neuron."""

from typing import Any

from .sdk import INDEX


def load_optimum_model(model_id: str) -> Any:
    try:
        from optimum.neuron import NeuronModelForCausalLM

        return NeuronModelForCausalLM.from_pretrained(model_id)
    except ImportError as error:
        raise ImportError(
            f"Loading this needs optimum-neuron and the Neuron SDK that it was compiled with ({error}). "
            f'Install them with: pip install --extra-index-url {INDEX} ".[optimum]" "optimum-neuron[neuronx]"'
        ) from error
