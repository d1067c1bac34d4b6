"""transformers' own model with a checkpoint's weights, to compare with."""

import copy
from collections.abc import Collection

import torch
from transformers import PreTrainedModel

from .checkpoint import Checkpoint, ModelCheckpoint
from .families import auto_class
from .quantization import Quantized, matrix_of
from .weight_names import HEAD, tower_keys


def reference_model(
    checkpoint: Checkpoint, quantised: Collection[str] = (), tower: Checkpoint | None = None
) -> PreTrainedModel:
    """The model in float32. Quantised matrices get the values that the graphs in effect multiply by.

    `quantised` names their quantised forms, as a blueprint's `quantised_names` does. With a `tower`, it is the whole
    model that takes images.
    """
    config = copy.deepcopy((tower or checkpoint).config)
    config.tie_word_embeddings = checkpoint.is_tied
    if tower is not None:  # a merged adapter may have changed them
        config.text_config.tie_word_embeddings = checkpoint.is_tied
        config.text_config.vocab_size = checkpoint.config.vocab_size
    model = auto_class(config).from_config(config, dtype=torch.float32, attn_implementation="eager")
    if not checkpoint.is_tied:  # transformers 5 ties a T5's head whatever its config says
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    forms = {matrix_of(name): name for name in quantised}
    for name, tensor in ModelCheckpoint(model).tensors.items():
        if checkpoint.is_tied and name == HEAD:
            continue
        if name in forms:
            assert isinstance(checkpoint, Quantized)
            tensor.copy_(checkpoint.dequantized(forms[name], tensor.shape))
        else:
            tensor.copy_(checkpoint.read(name))
    if tower is not None:
        state = model.state_dict()
        for name, key in tower_keys(state).items():
            state[key].copy_(tower.read(name))
    return model.eval().requires_grad_(False)
