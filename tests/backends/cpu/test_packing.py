import pytest
import torch

from nxd_generation.backends.cpu.packing import pack, packed_shape, unpack_rows


@pytest.mark.parametrize("panel", [8, 16, 32])
@pytest.mark.parametrize("shape", [(1, 1), (32, 64), (67, 29)])
def test_a_packed_matrix_gives_its_rows_back_and_holds_nothing_else(shape, panel):
    weight = torch.rand(shape) + 1
    packed = pack(weight, torch.zeros(packed_shape(shape, panel)))
    ids = torch.randperm(shape[0])[None]
    assert unpack_rows(packed, ids, shape[1]).equal(weight[ids])
    assert packed.count_nonzero() == weight.numel()
