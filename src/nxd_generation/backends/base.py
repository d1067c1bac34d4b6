"""What every back end offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..config import NxDNeuronConfig
from ..graphs.blueprint import Blueprint
from ..graphs.shapes import Buckets, GraphShape, few_buckets


class Backend(ABC):
    name: ClassVar[str]

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, self.config = blueprint, blueprint.config
        self.target = self.config.target  # the instance that the model has to fit, if any
        self.shapes = blueprint.plan_graphs(self.default_buckets)

    @staticmethod
    def default_buckets(config: NxDNeuronConfig) -> Buckets:
        return few_buckets(config)

    @property
    def dtype(self) -> torch.dtype:
        """That of the arithmetic and the cache."""
        return self.config.torch_dtype

    def check_host(self) -> None:  # noqa: B027
        """Raise, before any long work, if the model could not be loaded here."""

    def compile(self, saved: Path | None = None) -> None:  # noqa: B027
        """The work that needs neither the weights nor the device. `saved` is a folder that `save` wrote to."""

    def save(self, folder: Path) -> None:  # noqa: B027
        """Write what `compile` made, if it is worth keeping."""

    @abstractmethod
    def load(self) -> None:
        """Put the weights and zeroed state on the device. Nothing compiles after this."""

    @abstractmethod
    def run(self, shape: GraphShape, inputs: Sequence[Tensor]) -> Sequence[Any]:
        """Call one graph. Its outputs stay on the device, and last until the next call.

        With `async_mode` a decode graph's outlast it, and the call may return before they are computed.
        """

    @abstractmethod
    def fetch(self, output: Any, is_sharded: bool) -> Tensor:
        """A host copy of one output. A sharded one is joined along its last dimension."""

    @abstractmethod
    def clear_state(self) -> None:
        """Zero the cache. Stale entries are masked, which hides everything but a NaN."""

    def agree(self, value: Any) -> Any:
        """The first process's `value`, where several run in step and must decide alike."""
        return value

    def on_first_rank(self, action: Callable[[], None]) -> None:
        """Run `action` once, however many processes run in step. All of them wait for it and see its error."""
        action()

    def warm_up(self) -> None:
        """Run each graph once, so that no request pays for a first call. Idle inputs leave the slots as they are."""
        for shape in self.shapes:
            self.fetch(self.run(shape, self.blueprint.example_inputs(shape))[0], is_sharded=True)
