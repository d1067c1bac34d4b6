"""Encodes operations for the kernels. They trust these words, so every type and shape is checked here."""

import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ...modeling.state import SCALE_BYTES
from ...ops import int4
from .blocks import blocked_shape
from .packing import packed_shape

aten = torch.ops.aten

Words = list[int]

Opcode = IntEnum(
    "Opcode",
    "LINEAR WRITE_CACHE ATTENTION ELEMENTWISE REDUCE ARGMAX TOP_K NORM ROTATE LAYER_NORM LOW_RANK "
    "BLOCK_LINEAR WRITE_NARROW_CACHE NARROW_ATTENTION CONVOLVE SCAN",
    start=0,
)
FORMATS = (torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8)  # the last holds int4
MAX_MATRICES = 3
FUNCTIONS = (
    "copy",
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "square",
    "cube",
    "rsqrt",
    "exp",
    "silu",
    "tanh",
    "gate",
    "gelu",
    "gelu_tanh",
)

_BINARY = {aten.add.Tensor: "add", aten.sub.Tensor: "sub", aten.mul.Tensor: "mul", aten.div.Tensor: "div"}
_UNARY = {
    aten.clone.default: "copy",
    aten.neg.default: "neg",
    aten.rsqrt.default: "rsqrt",
    aten.exp.default: "exp",
    aten.silu.default: "silu",
    aten.tanh.default: "tanh",
    aten.gelu.default: "gelu",
}
_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default)
_POWERS = {2: "square", 3: "cube"}


def _address(tensor: Tensor, name: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype != dtype or tensor.shape != tuple(shape) or not tensor.is_contiguous() or not tensor.is_cpu:
        raise ValueError(
            f"The kernel needs `{name}` as a contiguous CPU tensor of {dtype} {tuple(shape)}; "
            f"got {tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()}."
        )
    return tensor.data_ptr()


def linear(panel: int, *tensors: Any) -> Words:
    """Up to MAX_MATRICES linear layers on one input.

    tensors: the outputs (..., out), then x (..., in), then for each output its packed weight and its scale (out,).
    Only int8 weights have a scale.
    """
    return [Opcode.LINEAR, *_matrices(tensors, lambda shape, dtype: packed_shape(shape, panel))]


def block_linear(panel: int, *tensors: Any, rounds: bool) -> Words:
    """`linear` for weights in blocks. `rounds` rounds x to their kind of number; only int4 can do without."""

    def layout(shape: tuple[int, int], dtype: torch.dtype) -> torch.Size:
        columns, depth = shape
        return blocked_shape((columns, int4.row_bytes(depth) if dtype == torch.uint8 else depth), dtype, panel)

    return [Opcode.BLOCK_LINEAR, rounds, *_matrices(tensors, layout)]


def _matrices(tensors: Sequence[Any], layout: Callable[[tuple[int, int], torch.dtype], torch.Size]) -> Words:
    count = len(tensors) // 3
    x = tensors[count]
    weights = tensors[count + 1 :: 2]
    scales = tensors[count + 2 :: 2]
    depth = x.shape[-1]
    dtype = weights[0].dtype if weights[0].dtype in FORMATS else torch.float32
    words = [FORMATS.index(dtype), _address(x, "x", x.shape), x.numel() // depth, depth, count]
    for out, weight, scale in zip(tensors[:count], weights, scales, strict=True):
        columns = out.shape[-1]
        words += [
            _address(weight, "weight", layout((columns, depth), dtype), dtype),
            0 if scale is None else _address(scale, "scale", (columns,)),
            _address(out, "out", (*x.shape[:-1], columns)),
            columns,
        ]
    return words


def low_rank(panel: int, out: Tensor, x: Tensor, y: Tensor, entries: Tensor, headers: Tensor, table: Tensor) -> Words:
    """y (batch, ..., outputs), plus what the entries (batch,) of the table make of x (batch, ..., inputs).

    lora.py describes the table, and keeps each entry within its room.
    """
    batch = len(x)
    num_entries = len(headers)
    return [
        Opcode.LOW_RANK,
        _address(x, "x", x.shape),
        _address(y, "y", (*x.shape[:-1], y.shape[-1])),
        _address(out, "out", y.shape),
        _address(entries, "entries", (batch,), torch.int64),
        batch,
        x.numel() // (batch * x.shape[-1]),
        x.shape[-1],
        y.shape[-1],
        num_entries,
        _address(headers, "headers", (num_entries, 3), torch.float64),
        _address(table, "table", (num_entries, table.shape[-1])),
        table.shape[-1],
    ]


def _cache(panel: int, keys: Tensor, values: Tensor, slots: Tensor, positions: Tensor) -> Words:
    if keys.ndim != 4 or keys.shape[2] % panel or positions.ndim != 2:
        raise ValueError(f"The kernel needs a cache in whole blocks of {panel} positions; got {tuple(keys.shape)}.")
    dtype = values.dtype if values.dtype in FORMATS else torch.float32
    key_size = values.shape[-1] + (SCALE_BYTES if dtype == torch.int8 else 0)
    return [
        FORMATS.index(dtype),
        _address(keys, "keys", (*values.shape[:-1], key_size), dtype),
        _address(values, "values", values.shape, dtype),
        _address(slots, "slots", positions.shape[:1], torch.int64),
        _address(positions, "positions", positions.shape, torch.int64),
        *values.shape,
        *positions.shape,
    ]


def _heads(tensor: Tensor, name: str, heads: int, values: Tensor, positions: Tensor) -> Words:
    shape = (positions.shape[0], heads, positions.shape[1], values.shape[3])
    if tensor.shape != shape:
        raise ValueError(f"The kernel needs `{name}` of shape {shape}; got {tuple(tensor.shape)}.")
    return [_address(tensor[0, 0, 0], name, shape[3:]), *tensor.stride()[:3]]


def write_cache(
    panel: int, keys: Tensor, values: Tensor, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor
) -> Words:
    return [
        Opcode.WRITE_CACHE if values.dtype == torch.float32 else Opcode.WRITE_NARROW_CACHE,
        *_cache(panel, keys, values, slots, positions),
        *_heads(key, "key", keys.shape[1], values, positions),
        *_heads(value, "value", keys.shape[1], values, positions),
    ]


def attention(
    panel: int,
    out: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    query: Tensor,
    window: int,
    ring: int,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    query_positions: Tensor | None = None,
    *,
    rounds: bool = False,
) -> Words:
    """bias (heads, 2 * reach + 1) goes by a key's distance from query_positions (batch, width). So does the window.

    With `rounds`, the products with a cache of bfloat16 or int8 may be in bfloat16.
    """
    if ring and not (0 < window <= ring < keys.shape[2] and ring % panel == 0):
        raise ValueError(
            f"The kernel needs a ring in whole blocks that holds the window and fits the cache; got {ring}."
        )
    group = max(query.shape[1] // keys.shape[1], 1)
    heads = group * keys.shape[1]
    return [
        Opcode.ATTENTION if values.dtype == torch.float32 else Opcode.NARROW_ATTENTION,
        *_cache(panel, keys, values, slots, positions),
        *_heads(query, "query", heads, values, positions),
        _address(out, "out", (*positions.shape, heads, values.shape[3])),
        group,
        window,
        ring,
        _double(scale),
        _double(softcap),
        0 if sinks is None else _address(sinks, "sinks", (heads,)),
        *_bias(bias, query_positions, heads, positions.shape),
        rounds,
    ]


def _bias(table: Tensor | None, query_positions: Tensor | None, heads: int, shape: Sequence[int]) -> Words:
    if query_positions is None:
        return [0, 0, 0]
    reach = 0 if table is None else table.shape[-1] // 2
    return [
        0 if table is None else _address(table, "bias", (heads, 2 * reach + 1)),
        _address(query_positions, "query_positions", shape, torch.int64),
        reach,
    ]


def _runs(snapshots: Tensor, shape: Sequence[int], batch: int, runs: Sequence[Any]) -> Words:
    """runs: the slots, starts, counts and sources of a Runs, each (batch,), and then its width and margin."""
    *by_row, width, margin = runs
    return [
        _address(snapshots, "snapshots", (*snapshots.shape[:2], *shape)),
        *(_address(each, "runs", (batch,), torch.int64) for each in by_row),
        batch,
        width,
        len(snapshots),
        snapshots.shape[1] - 1,
        margin,
    ]


def convolve(panel: int, out: Tensor, snapshots: Tensor, x: Tensor, taps: Tensor, runs: Sequence[Any]) -> Words:
    """See `Ops.convolve`."""
    size, channels = taps.shape
    shape = (len(x), runs[-2], channels)
    return [
        Opcode.CONVOLVE,
        *_runs(snapshots, (size - 1, channels), len(x), runs),
        _address(x, "x", shape),
        _address(taps, "taps", taps.shape),
        _address(out, "out", shape),
        size,
        channels,
    ]


def scan(panel: int, out: Tensor, snapshots: Tensor, inputs: Sequence[Any], runs: Sequence[Any]) -> Words:
    """See `Ops.scan`. `inputs` are the fields of ScanInputs."""
    queries, keys, values, log_decays, rates = inputs
    heads, key_size, value_size = snapshots.shape[2:]
    tokens = (len(out), runs[-2])
    groups = keys.shape[2]
    if heads % groups:
        raise ValueError(f"The kernel needs heads in whole groups; got {heads} heads in {groups}.")
    return [
        Opcode.SCAN,
        *_runs(snapshots, snapshots.shape[2:], len(out), runs),
        _address(queries, "queries", (*tokens, groups, key_size)),
        _address(keys, "keys", (*tokens, groups, key_size)),
        _address(values, "values", (*tokens, heads, value_size)),
        _address(log_decays, "log_decays", (*tokens, heads)),
        0 if rates is None else _address(rates, "rates", (*tokens, heads)),
        _address(out, "out", (*tokens, heads, value_size)),
        groups,
        heads,
        key_size,
        value_size,
    ]


def norm(panel: int, out: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> Words:
    """RMS norm of x (..., width), times weight (width,)."""
    width = x.shape[-1]
    addresses = (_address(x, "x", x.shape), _address(weight, "weight", (width,)), _address(out, "out", x.shape))
    return [Opcode.NORM, *addresses, x.numel() // width, width, _double(epsilon)]


def layer_norm(
    outputs: Sequence[Tensor], x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float
) -> list[Words] | None:
    """ATen's native_layer_norm of x (..., width). outputs: the result, and each row's mean and factor."""
    tensors = (x, weight, bias, *outputs)
    if len(shape) != 1 or weight is None or bias is None:
        return None
    if not all(each.dtype == torch.float32 and each.is_contiguous() for each in tensors):
        return None
    sizes = (x.numel() // shape[0], shape[0])
    return [[Opcode.LAYER_NORM, *(each.data_ptr() for each in tensors), *sizes, _double(epsilon)]]


def _double(value: float) -> int:
    return struct.unpack("q", struct.pack("d", value))[0]


def rotate(panel: int, out: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> Words:
    """The rotary embedding of x (a, b, c, dim), to which cos and sin broadcast."""
    cos = cos.expand(x.shape)
    sin = sin.expand(x.shape)
    if out.shape != x.shape or x.ndim != 4 or x.shape[-1] % 2 or cos.stride() != sin.stride():
        raise ValueError(
            f"The kernel needs `x` and `out` of one shape with 4 axes, the last even; got {tuple(x.shape)}."
        )
    words = [Opcode.ROTATE, *x.shape, _address(sin[0, 0, 0], "sin", x.shape[3:])]
    for name, tensor in (("out", out), ("x", x), ("cos", cos)):
        words += [_address(tensor[0, 0, 0], name, x.shape[3:]), *tensor.stride()]
    return words


def gate(panel: int, out: Tensor, a: Tensor, b: Tensor) -> Words:
    """silu(a) * b."""
    program = _elementwise("gate", out, a, b)
    if not program:
        raise ValueError(f"The kernel needs a gate in float32 with at most 4 axes; got {a.dtype} {tuple(a.shape)}.")
    return program[0]


def translate(op: Any, out: Tensor, args: Sequence[Any], kwargs: dict[str, Any], keep: list[Any]) -> list[Words] | None:
    """Instructions for an ATen operation, or None to leave it to PyTorch. Constants made here go into `keep`."""
    if op in _BINARY and not kwargs:
        other = args[1] if isinstance(args[1], Tensor) else torch.tensor(args[1], dtype=torch.float32)
        keep.append(other)
        return _elementwise(_BINARY[op], out, args[0], other)
    if op is aten.gelu.default and kwargs.get("approximate") == "tanh":
        return _elementwise("gelu_tanh", out, args[0], args[0])
    if op in _UNARY:
        return _elementwise(_UNARY[op], out, args[0], args[0])
    if op is aten.pow.Tensor_Scalar and args[1] in _POWERS:
        return _elementwise(_POWERS[args[1]], out, args[0], args[0])
    if op is aten.cat.default and len(args) == 2:
        places = out.split([piece.shape[args[1]] for piece in args[0]], args[1])
        copies = [_elementwise("copy", place, piece, piece) for place, piece in zip(places, args[0], strict=True)]
        return [copy[0] for copy in copies if copy] if all(copies) else None
    if op in _REDUCTIONS and args[1] == [-1] and not kwargs:
        return _along_rows(Opcode.REDUCE, out, args[0], _REDUCTIONS.index(op))
    if op is aten.argmax.default and tuple(args[1:2]) == (-1,):
        return _along_rows(Opcode.ARGMAX, out, args[0])
    return None


def top_k(values: Tensor, indices: Tensor, x: Tensor, k: int, *rest: Any) -> list[Words] | None:
    if rest or x.dtype != torch.float32 or not all(each.is_contiguous() for each in (values, indices, x)):
        return None
    outputs = (_address(values, "values", (*x.shape[:-1], k)), _address(indices, "indices", values.shape, torch.int64))
    return [[Opcode.TOP_K, x.data_ptr(), *outputs, x.numel() // x.shape[-1], x.shape[-1], k]]


def _along_rows(opcode: int, out: Tensor, x: Tensor, *more: int) -> list[Words] | None:
    if x.dtype != torch.float32 or not x.is_contiguous() or not out.is_contiguous():
        return None
    return [[opcode, x.data_ptr(), out.data_ptr(), out.numel(), x.shape[-1], *more]]


def _elementwise(function: str, out: Tensor, a: Tensor, b: Tensor) -> list[Words] | None:
    if not out.dtype == a.dtype == b.dtype == torch.float32:
        return None
    operands = (out, a.expand(out.shape), b.expand(out.shape))
    # Walk the output in memory order, and merge the axes that every operand crosses in one stride.
    axes: list[tuple[int, ...]] = []
    unmerged = zip(*(operand.stride() for operand in operands), out.shape, strict=True)
    for *strides, size in sorted((axis for axis in unmerged if axis[-1] != 1), reverse=True):
        if axes and list(axes[-1][:3]) == [stride * size for stride in strides]:
            size *= axes.pop()[-1]
        axes.append((*strides, size))
    if len(axes) > 4:
        return None
    *strides, shape = zip(*[(0, 0, 0, 1)] * (4 - len(axes)), *axes, strict=True)
    words = [Opcode.ELEMENTWISE, FUNCTIONS.index(function), *shape]
    for operand, operand_strides in zip(operands, strides, strict=True):
        words += [operand.data_ptr(), *operand_strides]
    return [words]
