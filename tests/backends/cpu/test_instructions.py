"""The kernels against PyTorch, for each instruction set that this CPU can run."""

import pytest
import torch

from nxd_generation import NxDNeuronConfig
from nxd_generation.backends.cpu import instructions
from nxd_generation.backends.cpu.library import load_kernels
from nxd_generation.backends.cpu.lora import PackedTables
from nxd_generation.backends.cpu.ops import TracedOps
from nxd_generation.backends.cpu.packing import pack, packed_shape
from nxd_generation.modeling.layers import Linear
from nxd_generation.modeling.lora import Adapter, LoraRows, LowRank
from tests.backends.cpu.kernels import RUNNABLE, assert_attention_matches, execute

pytestmark = pytest.mark.any_stack

aten = torch.ops.aten


@pytest.fixture(scope="module", params=RUNNABLE)
def kernels(request):
    return load_kernels(request.param)


def packed(kernels, weight):
    return pack(weight, torch.zeros(packed_shape(weight.shape, kernels.panel), dtype=weight.dtype))


def linear(kernels, x, weight, scale=None):
    guarded = torch.full((len(x) * len(weight) + 64,), 7.0)
    out, panels = guarded[32:-32].view(len(x), -1), packed(kernels, weight)
    execute(kernels, instructions.linear(kernels.panel, out, x, panels, scale))
    assert (guarded[:32] == 7).all() and (guarded[-32:] == 7).all()
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("columns", "depth"), [(1, 1), (33, 7), (231, 129), (70, 531)])
def test_linear_at_every_row_count_and_no_row_depends_on_it(kernels, dtype, columns, depth):
    weight, x = torch.randn(columns, depth).to(dtype), torch.randn(40, depth)
    weight[0, 0] = 1e-6  # subnormal in float16
    full = linear(kernels, x, weight)
    torch.testing.assert_close(full, (x.double() @ weight.double().T).float(), atol=1e-4, rtol=1e-5)
    for rows in range(1, 27):
        assert linear(kernels, x[:rows], weight).equal(full[:rows])


def test_rows_in_bands_get_the_bits_that_they_get_alone(kernels):
    weight, x = torch.randn(35, 1100), torch.randn(301, 1100)
    assert linear(kernels, x, weight).equal(torch.cat([linear(kernels, rows, weight) for rows in x.split(20)]))


@pytest.mark.parametrize("rows", [1, 2, 5, 8, 13, 150])
def test_int8_and_merged_projections(kernels, rows):
    x, sizes = torch.randn(rows, 77), (333, 1, 40)
    weights, scales = (
        [torch.randint(-127, 128, (n, 77), dtype=torch.int8) for n in sizes],
        [torch.rand(n) for n in sizes],
    )
    alone = [linear(kernels, x, *each) for each in zip(weights, scales, strict=True)]
    torch.testing.assert_close(alone[0], (x.double() @ weights[0].double().T * scales[0]).float(), atol=2e-3, rtol=1e-5)
    outs = [torch.empty(rows, n) for n in sizes]
    matrices = [
        each for weight, scale in zip(weights, scales, strict=True) for each in (packed(kernels, weight), scale)
    ]
    execute(kernels, instructions.linear(kernels.panel, *outs, x, *matrices))
    assert all(map(torch.equal, outs, alone))


@pytest.mark.parametrize(
    ("kv_heads", "group", "dim", "window", "ring"),
    [(1, 1, 2, 0, 0), (2, 3, 24, 0, 0), (1, 5, 64, 37, 0), (2, 1, 6, 25, 736), (1, 3, 24, 530, 1216)],
)
def test_attention_over_ragged_rows(kernels, kv_heads, group, dim, window, ring):
    assert_attention_matches(kernels, kv_heads, group, dim, window, ring)


CASES = [
    (aten.add.Tensor, lambda x: (x, x[0, :, :1])),
    (aten.sub.Tensor, lambda x: (x, 1.5)),
    (aten.mul.Tensor, lambda x: (x.transpose(0, 2), x.flip(0).transpose(0, 2))),
    (aten.div.Tensor, lambda x: (x[..., ::2], x[0, 0, ::2])),
    (aten.neg.default, lambda x: (x[..., 3:],)),
    (aten.pow.Tensor_Scalar, lambda x: (x, 2)),
    (aten.pow.Tensor_Scalar, lambda x: (x, 3.0)),
    (aten.rsqrt.default, lambda x: (x.abs(),)),
    (aten.exp.default, lambda x: (torch.cat([x * 10, x * 0 - 1e30, x * 0 - torch.inf]),)),
    (aten.silu.default, lambda x: (x * 50,)),
    (aten.tanh.default, lambda x: (torch.cat([x * 50, x, x / 1000]),)),
    (aten.cat.default, lambda x: ([x, x[..., :3]], -1)),
    (aten.mean.dim, lambda x: (x.abs(), [-1], True)),
    (aten.sum.dim_IntList, lambda x: (x.abs(), [-1], True)),
    (aten.amax.default, lambda x: (x - 9, [-1], True)),
    (aten.argmax.default, lambda x: (x.round(), -1, True)),
]


@pytest.mark.parametrize("shape", [(1, 1, 5), (2, 3, 67), (1, 1, 40001), (5, 70, 131)])
def test_small_operations_on_odd_sizes_and_strides(kernels, shape):
    for op, make_args in CASES:
        args, keep = make_args(torch.randn(shape)), []
        expected = op(*args)
        out = torch.empty_like(expected)
        execute(kernels, *instructions.translate(op, out, args, {}, keep))
        torch.testing.assert_close(out, expected, atol=1e-30, rtol=5e-6, msg=lambda text, op=op: f"{op}: {text}")


@pytest.mark.parametrize(("width", "k"), [(1, 1), (67, 67), (301, 20), (40001, 256)])
def test_top_k_with_ties_and_in_any_order(kernels, width, k):
    x = torch.stack([torch.randn(width), torch.randn(width).round(), torch.arange(width).float(), torch.zeros(width)])
    values, indices = torch.empty(4, k), torch.empty(4, k, dtype=torch.long)
    execute(kernels, *instructions.top_k(values, indices, x, k))
    expected = x.sort(descending=True, stable=True)
    assert values.equal(expected.values[:, :k]) and indices.equal(expected.indices[:, :k])


@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (2, 3, 5, 22), (1, 7, 40, 70)])
def test_fused_norm_rotation_and_gate(kernels, shape):
    x, y, weight = torch.randn(shape), torch.randn(shape).transpose(1, 2), torch.randn(shape[-1])
    (cos, sin), (low, high) = torch.randn(2, shape[0], shape[2], 1, shape[3]), y.chunk(2, -1)
    for encode, args, expected in [
        (instructions.norm, (x, weight, 0.1), torch.nn.functional.rms_norm(x, shape[-1:], weight, 0.1)),
        (instructions.rotate, (y, cos, sin), y * cos + torch.cat([-high, low], -1) * sin),
        (instructions.gate, (x, x.flip(0)), torch.nn.functional.silu(x) * x.flip(0)),
    ]:
        out = torch.empty_like(expected)
        execute(kernels, encode(kernels.panel, out, *args))
        torch.testing.assert_close(out, expected)
        with pytest.raises(ValueError, match="The kernel needs"):
            encode(kernels.panel, out.double(), *args)


@pytest.mark.parametrize("shape", [(1, 3), (2, 3, 67), (300, 131)])
def test_layer_norm_and_gelu(kernels, shape):
    args = (torch.randn(shape) + 5, shape[-1:], *torch.randn(2, shape[-1]), 1e-5)
    expected = aten.native_layer_norm(*args)
    outputs = [torch.empty_like(each) for each in expected]
    execute(kernels, *instructions.layer_norm(outputs, *args))
    torch.testing.assert_close(outputs, expected, atol=2e-5, rtol=1e-5)

    x = torch.cat([torch.randn(shape) * 3, torch.randn(shape) * 1e20])
    out = torch.empty_like(x)
    for kwargs in ({}, {"approximate": "tanh"}):
        execute(kernels, *instructions.translate(aten.gelu.default, out, (x,), kwargs, []))
        torch.testing.assert_close(out, aten.gelu(x.double(), **kwargs).float(), atol=1e-7, rtol=1e-6)


def test_other_types_are_left_to_pytorch():
    x = torch.arange(4)
    assert instructions.translate(aten.add.Tensor, x.clone(), (x, x), {}, []) is None


def test_a_wrong_type_or_shape_raises(kernels):
    weight, out = packed(kernels, torch.randn(8, 4)), torch.empty(2, 8)
    for x, message in [
        (torch.randn(2, 4).double(), "`x`"),
        (torch.randn(2, 9), "`weight`"),
        (torch.randn(3, 4), "`out`"),
    ]:
        with pytest.raises(ValueError, match=message):
            instructions.linear(kernels.panel, out, x, weight, None)


@pytest.mark.parametrize(("slot", "position"), [(1, 0), (-1, 0), (0, 64), (0, -1)])
def test_an_index_outside_the_cache_raises(kernels, slot, position):
    cache, key = torch.zeros(2, 1, 1, 64, 8), torch.ones(1, 1, 1, 8)
    slots, positions = torch.tensor([slot]), torch.tensor([[position]])
    with pytest.raises(IndexError):
        execute(kernels, instructions.write_cache(kernels.panel, *cache, slots, positions, key, key))
    assert not cache.any()


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 7), (70, 531)])
def test_low_rank_takes_each_rows_entry_in_its_own_format_and_no_token_depends_on_the_others(kernels, outputs, inputs):
    ops = TracedOps()
    ops.panel = kernels.panel
    layer = Linear(ops, "layer", torch.nn.Linear(inputs, outputs))
    tables = PackedTables(layer, LoraRows(NxDNeuronConfig(max_loras=4, max_lora_rank=9)))
    tables.table = torch.full((4, tables.entry_size), torch.nan)
    factors = [
        LowRank(torch.randn(rank, inputs).to(dtype), torch.randn(outputs, rank).to(dtype), 0.3)
        for rank, dtype in ((9, torch.float32), (1, torch.bfloat16), (6, torch.float16))
    ]
    for entry, each in enumerate(factors, 1):
        tables.write(entry, Adapter({"layer.weight": each}))
    tables.write(4, Adapter({"other.weight": factors[0]}))
    x, y = torch.randn(5, 7, inputs), torch.randn(5, 7, outputs)

    def add(x, y, entries=(3, 0, 1, 4, 2)):
        out, entries = torch.empty(y.shape), torch.tensor(entries)
        execute(kernels, instructions.low_rank(kernels.panel, out, x, y, entries, tables.headers, tables.table))
        return out

    expected = y.clone()
    for row, (a, b, scale) in zip((2, 4, 0), factors, strict=True):
        expected[row] += scale * x[row] @ a.float().T @ b.float().T
    torch.testing.assert_close(add(x, y), expected, atol=1e-3, rtol=1e-5)
    assert add(x[:, :1].contiguous(), y[:, :1].contiguous()).equal(add(x, y)[:, :1])
    with pytest.raises(IndexError):
        add(x, y, (0, 0, 5, 0, 0))
