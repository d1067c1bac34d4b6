"""What all vision towers share: their layers, split between the ranks, over a fixed number of patches.

transformers' own attention cannot be called here, since it splits a tensor by the values of another. So a pass calls
the parts of each layer: its norms, its projections and its MLP.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel

from ...compat import skip_initialisation
from ...config import NxDNeuronConfig
from ...ops import Ops
from ..checkpoint import Checkpoint
from ..layers import Linear
from ..network import Network
from ..sharding import split, split_heads
from .images import ImageFormat

# Takes the queries, keys and values, each (1, heads, patches, dim), and gives (1, patches, heads, dim).
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Patches(NamedTuple):
    """One image in a bucket. The padding comes last."""

    values: Tensor  # (1, patches, values)
    places: Tensor  # (1, patches, 2), each one's row and column
    grid: Tensor  # (1, 2), the image's rows and columns of patches

    @property
    def num_real(self) -> Tensor:
        """(1,), without the padding."""
        return self.grid[:, 0] * self.grid[:, 1]


class LayerLayout(NamedTuple):
    """Where a layer keeps its parts."""

    norms: tuple[str, str]  # before attention, and before the MLP
    qkv: tuple[str, ...]  # or one fused projection
    attention_output: str


class Tower(Network, ABC):
    """One rank's part of a tower and of its projection into the text model. Its weights are never quantised."""

    layout: ClassVar[LayerLayout]
    layers_path: ClassVar[str]

    def __init__(self, checkpoint: Checkpoint, shapes: NxDNeuronConfig, ops: Ops, rank: int, dtype: torch.dtype):
        super().__init__(replace(shapes, quantization=None, compute_dtype=None), ops)
        self.dtype = dtype
        self.config = copy.deepcopy(checkpoint.config)
        self.format = ImageFormat.of(self.config)
        self.config.text_config.num_hidden_layers = 0
        with torch.device("meta"), skip_initialisation():
            self.model = AutoModel.from_config(self.config, attn_implementation="eager").eval()
        self._keep_own_parts()

        vision = self.config.vision_config
        heads = getattr(vision, "num_heads", None) or vision.num_attention_heads
        self.size = self.layers[0].get_submodule(self.layout.attention_output).in_features
        self.head_dim = self.size // heads
        self.own_heads, _ = split_heads(heads, heads, ops.degree, rank)
        for index in range(len(self.layers)):
            self._shard_layer(f"{self.layers_path}.{index}", rank)
        for path, module in list(self.model.named_modules()):
            if isinstance(module, nn.Linear):
                self._replace(path, Linear)

    @abstractmethod
    def _keep_own_parts(self) -> None:
        """Take the text model, and whatever else does not run, out of `model`."""

    @abstractmethod
    def forward(self, patches: Patches) -> Tensor:
        """The features (1, tokens, `format.num_features` * the text model's size)."""

    @property
    def layers(self) -> Any:
        return self.model.get_submodule(self.layers_path)

    def reaches(self) -> list[int]:
        """For each layer, the patches in one of its windows, or 0 if it attends to all."""
        global_layers = getattr(self.config.vision_config, "fullatt_block_indexes", ())
        return [0 if index in global_layers else self.format.window**2 for index in range(len(self.layers))]

    def _shard_layer(self, path: str, rank: int) -> None:
        columns = self.own_heads.times(self.head_dim)
        if len(self.layout.qkv) == 1:
            name = f"{path}.{self.layout.qkv[0]}"
            fused = self.model.get_submodule(name)
            thirds = [Linear(self.ops, name, fused, columns.shifted(third * self.size)) for third in range(3)]
            self.model.set_submodule(name, nn.ModuleList(thirds))
        else:
            for name in self.layout.qkv:
                self._replace(f"{path}.{name}", Linear, outputs=columns)
        self._replace(f"{path}.{self.layout.attention_output}", Linear, inputs=columns)

        mlp = self.model.get_submodule(f"{path}.mlp")
        *inputs, output = (name for name, module in mlp.named_children() if isinstance(module, nn.Linear))
        inner = split(mlp.get_submodule(output).in_features, self.ops.degree, rank)
        for name in inputs:
            self._replace(f"{path}.mlp.{name}", Linear, outputs=inner)
        self._replace(f"{path}.mlp.{output}", Linear, inputs=inner)

    def _embed_patches(self, patches: Patches, convolution: Any) -> Tensor:
        """A convolution whose stride is its width is one product."""
        return F.linear(patches.values.to(self.dtype), convolution.weight.flatten(1), convolution.bias)

    def _attend_to_all(self, patches: Patches) -> Attend:
        count = patches.num_real
        return lambda query, key, value: self.ops.attention_within(query, key, value, count, self.head_dim**-0.5)

    def _run_layer(self, layer: Any, hidden: Tensor, attend: Attend) -> Tensor:
        """hidden: (1, patches, size)."""
        attention_norm, mlp_norm = map(layer.get_submodule, self.layout.norms)
        projections = [layer.get_submodule(name) for name in self.layout.qkv]
        if len(projections) == 1:
            projections = list(projections[0])
        x = attention_norm(hidden)
        query, key, value = (each(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in projections)
        hidden = hidden + layer.get_submodule(self.layout.attention_output)(attend(query, key, value).flatten(2))
        return hidden + layer.mlp(mlp_norm(hidden))
