"""Lays weights out for the kernels."""

import contextlib
import mmap

import torch
from torch import Tensor

from ...graphs.blueprint import Blueprint
from ...graphs.module import Graphs
from ...modeling.layers import Matrix, frozen, stored_type


def pack(weight: Tensor, out: Tensor) -> Tensor:
    """Copy weight (rows, columns) into zeroed out (panels, columns, panel), `panel` rows to a panel."""
    panel = out.shape[2]
    whole, rest = divmod(len(weight), panel)
    out[:whole] = weight[: whole * panel].unflatten(0, (whole, panel)).transpose(1, 2)
    if rest:
        out[whole, :, :rest] = weight[whole * panel :].T
    return out


def packed_shape(weight: Tensor, panel: int) -> torch.Size:
    return torch.Size((-(-weight.shape[0] // panel), weight.shape[1], panel))


def load_packed(graphs: Graphs, blueprint: Blueprint, panel: int) -> None:
    """Matrices keep their stored type, one after another in the order of use. Vectors become float32."""
    dtype = blueprint.config.torch_dtype
    matrices = [module.weight for module in graphs.modules() if isinstance(module, Matrix)]
    free = _allocate(sum(packed_shape(matrix, panel).numel() for matrix in matrices), stored_type(matrices[0], dtype))
    for module, name, weight in graphs.read_weights(blueprint):
        if isinstance(module, Matrix) and name == "weight":
            shape = packed_shape(weight, panel)
            setattr(module, name, frozen(pack(weight, free[: shape.numel()].view(shape))))
            free = free[shape.numel() :]
        else:
            setattr(module, name, frozen(weight.to(stored_type(weight, torch.float32), copy=True)))


def _allocate(numel: int, dtype: torch.dtype) -> Tensor:
    """Zeroed memory on huge pages where the system has them: decoding streams through all of it for each token."""
    memory = mmap.mmap(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)
