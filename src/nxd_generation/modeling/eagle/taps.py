"""Listens to every pass of a decoder, of any family, without a change to that decoder."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

from torch import Tensor, nn

from ...ops import Placement
from ..decoder import Decoder

# It takes the pass's tokens and placement, and the states (batch, width, size).
Listener = Callable[[Tensor, Placement, list[Tensor]], None]


class Taps:
    """After each pass, gives `listener` the inputs of those `layers`. One past the last is that layer's output."""

    def __init__(self, decoder: Decoder, layers: Sequence[int], listener: Listener) -> None:
        self._layers = layers
        self._listener = listener
        self._signature = signature(decoder.forward)
        self._states: dict[int, Tensor] = {}
        modules = list(decoder.model.get_submodule(decoder.family.layers).children())
        for index in layers:
            if index < len(modules):
                modules[index].register_forward_pre_hook(partial(self._keep_input, index), with_kwargs=True)
            else:
                modules[-1].register_forward_hook(partial(self._keep_output, index))
        decoder.register_forward_hook(self._report, with_kwargs=True)

    def _keep_input(self, index: int, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._states[index] = args[0] if args else kwargs["hidden_states"]

    def _keep_output(self, index: int, layer: nn.Module, args: Any, output: Any) -> None:
        self._states[index] = output[0] if isinstance(output, tuple) else output

    def _report(self, decoder: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        given = self._signature.bind(*args, **kwargs).arguments
        states = [self._states.pop(index) for index in self._layers]
        self._listener(given["tokens"], given["at"], states)
