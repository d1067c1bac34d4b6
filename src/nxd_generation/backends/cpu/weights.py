"""Puts the weights and the cache where the kernels stream them fastest."""

import contextlib
import mmap

import torch
from torch import Tensor

from ...graphs.blueprint import Blueprint
from ...graphs.module import Graphs
from ...modeling.layers import Matrix, frozen, stored_type
from .packing import pack, packed_shape


def load_packed(graphs: Graphs, blueprint: Blueprint, panel: int) -> None:
    """Matrices keep their stored type, one after another in the order of use. Vectors become float32."""
    dtype = blueprint.config.torch_dtype
    matrices = [module.weight for module in graphs.modules() if isinstance(module, Matrix)]
    total = sum(packed_shape(matrix.shape, panel).numel() for matrix in matrices)
    free = _allocate(total, stored_type(matrices[0], dtype))
    for module, name, weight in graphs.read_weights(blueprint.checkpoints):
        if isinstance(module, Matrix) and name == "weight":
            shape = packed_shape(weight.shape, panel)
            setattr(module, name, frozen(pack(weight, free[: shape.numel()].view(shape))))
            free = free[shape.numel() :]
        else:
            setattr(module, name, frozen(weight.to(stored_type(weight, torch.float32), copy=True)))


def zeroed_state(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Written to at once, so that no step waits for the system to find a page."""
    return _allocate(shape.numel(), dtype).view(shape).zero_()


def _allocate(numel: int, dtype: torch.dtype) -> Tensor:
    """Zeroed memory on huge pages where the system has them: decoding streams through all of it for each token."""
    memory = mmap.mmap(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)
