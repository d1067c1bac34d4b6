"""Which part of each weight a rank holds. One sharding serves every back end."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .checkpoint import Checkpoint


class Part(NamedTuple):
    """The entries [start, stop) of an axis, padded with zeros to `size`, which is the same on every rank."""

    start: int
    stop: int
    size: int

    def times(self, unit: int) -> "Part":
        return Part(self.start * unit, self.stop * unit, self.size * unit)

    def within(self, total: int) -> "Part":
        return Part(min(self.start, total), min(self.stop, total), self.size)

    def shifted(self, offset: int) -> "Part":
        return Part(self.start + offset, self.stop + offset, self.size)


def split(total: int, degree: int, rank: int) -> Part:
    """A rank's even share of an axis."""
    size = -(-total // degree)
    return Part(rank * size, (rank + 1) * size, size).within(total)


def split_heads(heads: int, kv_heads: int, degree: int, rank: int) -> tuple[Part, Part]:
    """A rank's query heads and KV heads. It gets as few KV heads as possible, since they set the cache's size."""
    group = heads // kv_heads
    if kv_heads >= degree:
        kv = split(kv_heads, degree, rank)
        return kv.times(group), kv
    # Each KV head is replicated on several ranks, which share out its group. Ranks left over hold zeros.
    replicas = degree // kv_heads
    head, replica = divmod(rank, replicas)
    queries = split(group, replicas, replica)
    if head >= kv_heads:
        return Part(0, 0, queries.size), Part(0, 0, 1)
    return queries.shifted(head * group), Part(head, head + 1, 1)


@dataclass(frozen=True)
class Source:
    """How a parameter comes out of a checkpoint."""

    name: str
    shape: tuple[int, ...]  # as stored
    part: Part | None = None
    dim: int = -1  # of `part`, counted from the end, after transposing
    transposed: bool = False  # its last two axes
    expert: int | None = None  # its place along a first axis
    lane: int | None = None  # 0 or 1, if two projections alternate along the last axis
    numbered: int | None = None  # how many tensors it stacks, whose numbers fill the {} in `name`
    rows: tuple[int, ...] | None = None  # those to take, in this order, before transposing
    unquantized_shape: tuple[int, ...] | None = None  # that of the matrix that it is made from, if it differs
    is_float32: bool = False  # whatever the model's type is

    def of_expert(self, index: int) -> "Source":
        """One expert's share of a source that has them all."""
        if self.numbered is None:
            return replace(self, expert=index)
        return replace(self, name=self.name.format(index), numbered=None)

    def stored(self) -> list["Source"]:
        """The tensors that it takes from the checkpoint, whole."""
        names = [self.name] if self.numbered is None else map(self.name.format, range(self.numbered))
        whole = Source(self.name, self.shape, unquantized_shape=self.unquantized_shape, is_float32=self.is_float32)
        return [replace(whole, name=name) for name in names]

    def outline(self, checkpoint: Checkpoint) -> Tensor:
        """The checkpoint's outline of the stored tensor. It raises as `read` would."""
        tensor = checkpoint.outline(self.name)
        self._check_shape(tuple(tensor.shape))
        return tensor

    def _check_shape(self, stored: tuple[int, ...]) -> None:
        if stored != self.shape:
            raise ValueError(f"The weight `{self.name}` has shape {stored}, but config.json implies {self.shape}.")

    def read(self, checkpoint: Checkpoint) -> Tensor:
        """A view of the stored tensor, unless it needs padding or stacking."""
        if self.numbered is not None:
            return torch.stack([self.of_expert(index).read(checkpoint) for index in range(self.numbered)])
        if self.expert is None:
            tensor = checkpoint.read(self.name)
            self._check_shape(tuple(tensor.shape))
        else:
            tensor = checkpoint.read_expert(self.name, self.expert)
            self._check_shape((self.shape[0], *tensor.shape))
        if self.lane is not None:
            tensor = tensor[..., self.lane :: 2]
        if self.rows is not None:
            tensor = tensor[list(self.rows)]
        if self.transposed:
            tensor = tensor.mT
        if self.part is None:
            return tensor
        start, stop, size = self.part
        tensor = tensor.narrow(self.dim, start, stop - start)
        if stop - start == size:
            return tensor
        padding = list(tensor.shape)
        padding[self.dim] = size - (stop - start)
        return torch.cat([tensor, tensor.new_zeros(padding)], self.dim)
