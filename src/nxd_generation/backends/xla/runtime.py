"""Imports torch-xla in the mode that Neuron traces in."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

os.environ.setdefault("XLA_DISABLE_FUNCTIONALIZATION", "1")

try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import torch_xla
except ImportError as error:
    raise ImportError(
        f"This needs torch-xla, which did not import ({error}). Install the `xla` extra, which brings the torch that "
        'it needs: pip install ".[xla]"'
    ) from error

XLAC: Any = torch_xla._XLAC


def device() -> Any:
    return torch_xla.device()


@contextmanager
def tracing(module: nn.Module) -> Iterator[None]:
    """Make reading a tensor's value an error, inline scalars as Neuron does, and undo the rebinding of state."""
    state = dict(module.named_buffers())
    allowed, inlined = XLAC._get_allow_execution(), XLAC._get_xla_all_numbers_special_scalars()
    XLAC._set_allow_execution(False)
    XLAC._set_xla_all_numbers_special_scalars(True)
    try:
        yield
    finally:
        XLAC._set_allow_execution(allowed)
        XLAC._set_xla_all_numbers_special_scalars(inlined)
        for name, buffer in state.items():
            assign(module, name, buffer)


def assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(module.get_submodule(owner), leaf, tensor)


def call(module: nn.Module, inputs: Any) -> tuple[list[Tensor], dict[str, Tensor]]:
    """One lazy call: its outputs, and the buffers that it rebound."""
    before = dict(module.named_buffers())
    outputs = list(module(*inputs))
    return outputs, {name: buffer for name, buffer in module.named_buffers() if buffer is not before[name]}
