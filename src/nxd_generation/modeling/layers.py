"""The layers that replace transformers' own: sharded, and computed through the back end's operations.

Their parameters start on the meta device. `sources` says how each one is filled.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import Ops, fill, int4
from ..sampling.vocabulary import Vocabulary
from .checkpoint import INT4, INT8, SCALE
from .sharding import Part, Source


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Float32Placeholder(nn.Parameter):
    """Stands for a weight whose Source `is_float32`."""


def stored_type(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """What `weight` becomes in a model of `dtype`. Neuron has no 64-bit integers."""
    if isinstance(weight, Float32Placeholder):
        return torch.float32
    if weight.is_floating_point():
        return dtype
    return torch.int32 if weight.dtype == torch.int64 else weight.dtype


def placeholder(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    return frozen(torch.empty(shape, dtype=dtype, device="meta"))


def keep_in_float32(module: Any, name: str) -> None:
    """Never round this parameter of the module, which is not loaded yet, to the model's type."""
    setattr(module, name, Float32Placeholder(getattr(module, name).data, requires_grad=False))
    module.sources[name] = replace(module.sources[name], is_float32=True)


class Matrix(nn.Module):
    """A layer whose `weight` (rows, columns) a back end may lay out in its own way, or a stack of such weights."""

    weight: nn.Parameter
    row_scale: nn.Parameter | None
    takes_int4 = True  # or else it is int8 in an int4 model

    def __init__(self, ops: Ops, source: Source, *shape: int) -> None:
        super().__init__()
        self.ops = ops
        self.sources = {"weight": source}
        self.weight = placeholder(*shape)
        self.row_scale = None

    def quantize(self, quantization: str) -> None:
        if quantization == "int4" and self.takes_int4:
            self._read_int4()
        else:
            self._read_int8()

    def _read_int4(self) -> None:
        source = self.sources["weight"]
        input_dim = -2 if source.transposed else -1
        shape = list(source.shape)
        shape[input_dim] = int4.row_bytes(shape[input_dim])
        part = source.part
        if part and source.dim == -1:
            if part.size % int4.GROUP and self.ops.degree > 1:
                raise ValueError(
                    f'`quantization="int4"` needs whole groups of {int4.GROUP} inputs on each rank, and a `tp_degree` '
                    f'of {self.ops.degree} leaves {part.size} of `{source.name}`. Change it, or use "int8".'
                )
            part = Part(*map(int4.row_bytes, part))
        self.sources["weight"] = replace(
            source, name=source.name + INT4, shape=tuple(shape), part=part, unquantized_shape=source.shape
        )
        self.weight = placeholder(*self.weight.shape[:-1], int4.row_bytes(self.weight.shape[-1]), dtype=torch.uint8)

    def _read_int8(self) -> None:
        """Read int8 values and a scale for each row, in place of the weight."""
        source = self.sources["weight"]
        channels = (*source.shape[:-2], source.shape[-1 if source.transposed else -2])
        part = source.part if source.dim == -2 else None
        self.sources["weight"] = replace(source, name=source.name + INT8)
        self.sources["row_scale"] = replace(
            source, name=source.name + SCALE, shape=channels, part=part, dim=-1, transposed=False
        )
        self.weight = placeholder(*self.weight.shape, dtype=torch.int8)
        self.row_scale = placeholder(*self.weight.shape[:-1])


class Linear(Matrix):
    """A rank's `outputs` of a linear layer, or its `inputs`, whose partial results are summed over ranks."""

    def __init__(
        self, ops: Ops, name: str, original: Any, outputs: Part | None = None, inputs: Part | None = None
    ) -> None:
        transposed = not isinstance(original, nn.Linear)  # GPT-2's Conv1D
        stored = tuple(original.weight.shape)
        rows, columns = stored[::-1] if transposed else stored
        source = Source(f"{name}.weight", stored, outputs or inputs, dim=-1 if inputs else -2, transposed=transposed)
        super().__init__(ops, source, outputs.size if outputs else rows, inputs.size if inputs else columns)
        self.name = source.name
        self.out_features, self.in_features = self.weight.shape
        self.own_outputs = outputs
        self.own_inputs = inputs
        self.is_partial = inputs is not None
        self.lora: nn.Module | None = None  # see lora.py
        self.bias = None
        if original.bias is not None:
            self.bias = placeholder(self.out_features)
            self.sources["bias"] = Source(f"{name}.bias", (rows,), outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.ops.linear(x, self.weight, self.out_features, self.row_scale)
        if self.lora is not None:
            y = self.lora(x, y)
        if self.is_partial:
            y = self.ops.all_reduce(y)  # in the model's type, as in AWS's models: float32 would double the bytes
        return y if self.bias is None else y + self.bias


class _Projections(tuple[Tensor, ...]):
    """Results that are apart already, however the model goes on to split them."""

    def split(self, *args: Any, **kwargs: Any) -> "_Projections":
        return self

    chunk = split

    def __getitem__(self, index: Any) -> Any:
        """Phi-3 takes its three parts by slices."""
        if not isinstance(index, tuple):
            return super().__getitem__(index)
        columns = index[-1]
        if columns.start is None:
            return super().__getitem__(0)
        return super().__getitem__(2 if columns.stop is None else 1)


class FusedProjection(nn.ModuleList):
    """Stands in for a projection whose output the model splits. `split` can return wrong data in Neuron's tracer."""

    def forward(self, x: Tensor) -> _Projections:
        return _Projections(projection(x) for projection in self)


class Embedding(Matrix):
    """A table of which this rank holds `rows`, or all."""

    takes_int4 = False  # it may be the head, whose errors reach the logits directly

    def __init__(self, ops: Ops, name: str, original: Any, rows: Part | None = None) -> None:
        total, width = original.weight.shape
        source = Source(f"{name}.weight", (total, width), rows, dim=-2)
        super().__init__(ops, source, rows.size if rows else total, width)
        self.width = width
        self.scale = _embedding_scale(original)

    def forward(self, ids: Tensor, vocabulary: Vocabulary | None = None) -> Tensor:
        """ids: (batch, width). A table that is split needs the `vocabulary` to find its rows."""
        if vocabulary is None or self.ops.degree == 1:
            vectors = self.ops.embedding(ids, self.weight, self.width, self.row_scale)
        else:
            rows, here = vocabulary.localise(ids.float())
            vectors = self.ops.embedding(rows, self.weight, self.width, self.row_scale)
            vectors = self.ops.all_reduce(fill(vectors, here[..., None]))  # exact: the other ranks add zeros
        return vectors if self.scale == 1 else vectors * self.scale


def _embedding_scale(original: Any) -> float:
    scale = getattr(original, "scalar_embed_scale", getattr(original, "embed_scale", 1))
    return original.weight.shape[1] ** 0.5 if isinstance(scale, Tensor) else scale  # a meta tensor has no value


class SplitNorm(nn.Module):
    """An RMS norm over all heads, of which this rank has `part`. Each head is on `replicas` ranks."""

    def __init__(self, ops: Ops, name: str, original: Any, part: Part, replicas: int) -> None:
        super().__init__()
        self.ops = ops
        self.epsilon = original.variance_epsilon
        self.count = len(original.weight) * replicas
        self.weight = placeholder(part.size)
        self.sources = {"weight": Source(f"{name}.weight", tuple(original.weight.shape), part)}

    def forward(self, x: Tensor) -> Tensor:
        mean = self.ops.all_reduce(x.float().pow(2).sum(-1, keepdim=True)) / self.count
        return (self.weight * (x.float() * torch.rsqrt(mean + self.epsilon))).to(x.dtype)


class Rotary(nn.Module):
    """Rotary angles from fixed float32 frequencies. They are a parameter, since Neuron may zero a buffer."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        with torch.device("cpu"):
            computed = type(original)(config=original.config)
        prefixes = [name.removesuffix("inv_freq") for name, _ in computed.named_buffers() if "original" not in name]
        self.scales = {prefix: float(getattr(computed, f"{prefix}attention_scaling")) for prefix in prefixes}
        for prefix in prefixes:
            setattr(self, f"{prefix}frequencies", frozen(getattr(computed, f"{prefix}inv_freq").float()))
        # Most families repeat the angles for the two halves of a head.
        layer_type = [prefixes[0].removesuffix("_")] if prefixes[0] else []
        cos, _ = computed(torch.zeros(1), torch.zeros(1, 1, dtype=torch.long), *layer_type)
        self.repeats = cos.shape[-1] > len(getattr(self, f"{prefixes[0]}frequencies"))

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> tuple[Tensor, Tensor]:
        if position_ids.ndim == 3:  # Qwen3.5's three axes, which are equal for text
            position_ids = position_ids[0]
        return self.rotate(x, position_ids[..., None].float(), f"{layer_type}_" if layer_type else "")

    def rotate(self, x: Tensor, positions: Tensor, prefix: str = "") -> tuple[Tensor, Tensor]:
        """The cosines and sines, in x's type, at float32 positions (batch, width, 1 or frequencies)."""
        angles = positions * getattr(self, f"{prefix}frequencies")
        if self.repeats:
            angles = torch.cat([angles, angles], -1)
        scale = self.scales[prefix]
        return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)
