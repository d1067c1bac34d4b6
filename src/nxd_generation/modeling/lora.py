"""LoRA (Hu et al. 2021, arXiv 2106.09685) for adapters that come and go while the model runs.

Each linear layer has tables with `max_loras` entries. They are weights, so a swap needs no new graph.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..config import NxDNeuronConfig
from ..ops import Placement, fill
from .layers import Linear, frozen, placeholder
from .sharding import Part

NO_ADAPTER = 0  # the entries count from 1


class LowRank(NamedTuple):
    """What one matrix (outputs, inputs) gains: scale * b @ a."""

    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    """One version of an adapter, in the host's memory. It equals only itself, whatever name it is loaded under."""

    factors: Mapping[str, LowRank]  # by the name of the weight that each adds to
    changes_tower: bool = False  # that part of it cannot be swapped in, so it serves only text

    @property
    def rank(self) -> int:
        return max(len(each.a) for each in self.factors.values())


class LoraRows:
    """Which entry each row of a pass uses. All of a decoder's tables share it."""

    by_slot: Tensor  # (slots,), during a graph's call
    entries: Tensor  # (batch,)
    own_columns: Tensor  # (batch, 1, max_loras * max_lora_rank), true for those of the row's entry

    def __init__(self, config: NxDNeuronConfig) -> None:
        self.num_entries = config.max_loras
        self.max_rank = config.max_lora_rank

    def start(self, at: Placement) -> None:
        entries = self.by_slot[: len(at.slots)] if at.row_is_slot else self.by_slot.index_select(0, at.slots)
        self.entries = fill(entries.long(), at.is_real[:, 0], NO_ADAPTER)
        numbers = torch.arange(1, self.num_entries + 1, device=entries.device)
        self.own_columns = self.entries[:, None, None] == numbers[:, None].expand(-1, self.max_rank).flatten()


class LoraTables(nn.Module):
    """One rank's part of every entry, for one linear layer. Lower ranks are filled up with zeros.

    A row is multiplied by all entries at once, and keeps its own columns. So no weight is gathered, each is read
    once whatever the batch, and the two products are wide enough for a chip's matrix unit.
    """

    def __init__(self, linear: Linear, rows: LoraRows) -> None:
        super().__init__()
        self.rows = rows
        self.name = linear.name
        self.own_outputs = linear.own_outputs
        self.own_inputs = linear.own_inputs
        self.a = placeholder(rows.num_entries, rows.max_rank, linear.in_features)
        self.b = placeholder(rows.num_entries, rows.max_rank, linear.out_features)

    def allocate(self, zeros: Callable[..., Tensor], dtype: torch.dtype) -> None:
        self.a = frozen(zeros(self.a.shape, dtype=dtype))
        self.b = frozen(zeros(self.b.shape, dtype=dtype))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """y (batch, ..., outputs), plus what each row's adapter makes of x (batch, ..., inputs)."""
        narrow = x.reshape(len(x), -1, x.shape[-1]) @ self.a.flatten(0, 1).T
        return y + (fill(narrow, self.rows.own_columns) @ self.b.flatten(0, 1)).reshape(y.shape)

    def shard(self, adapter: Adapter) -> LowRank | None:
        """This rank's part of what the adapter adds to the layer, if anything."""
        whole = adapter.factors.get(self.name)
        if whole is None:
            return None
        return LowRank(_take(whole.a, self.own_inputs, 1), _take(whole.b, self.own_outputs, 0), whole.scale)

    def entry_for(self, adapter: Adapter, dtype: torch.dtype) -> dict[str, Tensor]:
        """What one entry of `a` and of `b` has to hold."""
        a = torch.zeros(self.a.shape[1:], dtype=dtype)
        b = torch.zeros(self.b.shape[1:], dtype=dtype)
        if (own := self.shard(adapter)) is not None:
            a[: len(own.a)] = own.a
            b[: len(own.a)] = own.b.T.float() * own.scale
        return {"a": a, "b": b}

    def write(self, entry: int, adapter: Adapter) -> None:
        """For tables in the host's memory."""
        for name, values in self.entry_for(adapter, self.a.dtype).items():
            self.get_parameter(name)[entry - 1] = values


def _take(tensor: Tensor, part: Part | None, dim: int) -> Tensor:
    if part is None:
        return tensor
    own = tensor.narrow(dim, part.start, part.stop - part.start)
    padding = list(own.shape)
    padding[dim] = part.size - own.shape[dim]
    return torch.cat([own, own.new_zeros(padding)], dim)
