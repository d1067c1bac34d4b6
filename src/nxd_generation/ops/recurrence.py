"""The two recurrences of hybrid models, in static shapes and float32. Each gives its outputs and the kept snapshots.

The scan works in blocks, as Mamba-2 (Dao and Gu 2024, arXiv 2405.21060) and the gated delta rule (Yang et al. 2024,
arXiv 2412.06464) describe: matmuls within a block, and one step from each block to the next.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .runs import Runs
from .tensors import fill
from .triangular import invert


class ScanInputs(NamedTuple):
    """Each token scales a head's state (key size, value size) by its decay, and adds key x update to it.

    The update is the value. Under the delta rule it is `rates` times what the state's answer to the key falls short
    of the value. The output is the new state's answer to the query. The heads of a group share queries and keys.
    """

    queries: Tensor  # (batch, width, groups, key size)
    keys: Tensor
    values: Tensor  # (batch, width, heads, value size)
    log_decays: Tensor  # (batch, width, heads), at most 0
    rates: Tensor | None = None  # (batch, width, heads), for the delta rule

    def map(self, change: Callable[[Tensor], Tensor]) -> "ScanInputs":
        queries, keys, values, log_decays = map(change, self[:4])
        return ScanInputs(queries, keys, values, log_decays, None if self.rates is None else change(self.rates))


def convolve(earlier: Tensor, x: Tensor, taps: Tensor, runs: Runs) -> tuple[Tensor, Tensor]:
    """Each channel of x (batch, width, channels) by its own taps (size, channels), of which the last is the newest.

    earlier (batch, size - 1, channels) are the inputs before x. A snapshot has that shape too.
    """
    batch, width, channels = x.shape
    inputs = torch.cat([earlier, x], 1)
    y = reduce(torch.add, [inputs[:, tap : tap + width] * taps[tap] for tap in range(len(taps))])
    windows = torch.arange(batch * inputs.shape[1], device=x.device).reshape(batch, 1, -1)[..., : len(taps) - 1]
    kept = inputs.flatten(0, 1).index_select(0, (windows + runs.kept.lengths[..., None]).flatten())
    return y, kept.reshape(batch, -1, len(taps) - 1, channels)


def scan(state: Tensor, inputs: ScanInputs, runs: Runs) -> tuple[Tensor, Tensor]:
    """The outputs (batch, width, heads, value size) from state (batch, heads, key size, value size)."""
    batch, width, heads, _ = inputs.values.shape
    by_head = inputs.map(lambda x: _by_head(x, heads, runs))
    blocks = by_head.map(lambda x: _in_blocks(x, runs.block))
    outputs, updates = _scan_blocks(state.flatten(0, 1), blocks, runs)
    outputs, updates = (x.reshape(batch, heads, -1, x.shape[-1])[:, :, :width] for x in (outputs, updates))
    return outputs.transpose(1, 2), _snapshots(state, by_head, updates, runs)


def _by_head(x: Tensor, heads: int, runs: Runs) -> Tensor:
    """(batch, heads, width, size or 1). Padding becomes zeros, which neither decay the state nor add to it."""
    batch, width, groups = x.shape[:3]
    x = fill(x.reshape(batch, width, groups, -1), runs.is_real[..., None, None]).transpose(1, 2)
    return x if groups == heads else x[:, :, None].expand(-1, -1, heads // groups, -1, -1).flatten(1, 2)


def _in_blocks(x: Tensor, size: int) -> Tensor:
    """(batch * heads, blocks, size, last)"""
    batch, heads, width, last = x.shape
    if width % size:
        x = F.pad(x, (0, 0, 0, -width % size))
    return x.reshape(batch * heads, -1, size, last)


def _scan_blocks(state: Tensor, blocks: ScanInputs, runs: Runs) -> tuple[Tensor, Tensor]:
    """Each token's output and update, in blocks. state: (batch * heads, key size, value size)."""
    queries, keys, updates, log_decays, rates = blocks
    count, size = keys.shape[1:3]
    index = torch.arange(size, device=keys.device)
    includes = (index[:, None] >= index).float()
    since_start, between = _decays(log_decays, includes)
    queries_of_start = queries * since_start
    corrections = None
    if rates is not None:
        # An update depends on those before it, through their keys. Solving for all at once takes the state's part out.
        solve = rates if size == 1 else invert(rates * between * (keys @ keys.mT), runs.joining_masks) * rates.mT
        updates, corrections = solve @ updates, solve @ (keys * since_start)

    keys_at_end = keys.mT * between[:, :, -1:]
    starts, corrected = [state], []
    for block in range(count):
        corrected.append(
            updates[:, block] if corrections is None else updates[:, block] - corrections[:, block] @ state
        )
        if block < count - 1:
            state = state * since_start[:, block, -1:] + keys_at_end[:, block] @ corrected[-1]
            starts.append(state)
    updates = _stack(corrected)
    return queries_of_start @ _stack(starts) + (queries @ keys.mT * between) @ updates, updates


def _stack(blocks: list[Tensor]) -> Tensor:
    return blocks[0][:, None] if len(blocks) == 1 else torch.stack(blocks, 1)


def _decays(log_decays: Tensor, includes: Tensor) -> tuple[Tensor, Tensor]:
    """What is left at n points, each after the tokens that it `includes` (..., n, size) of log_decays (..., size, 1).

    Gives that of the first state (..., n, 1), and that of each token's update (..., n, size). Each stretch is summed
    by itself: the difference of two running sums would lose a short one's digits.
    """
    terms = log_decays.mT * includes
    since_start = terms.sum(-1, keepdim=True).exp()
    if includes.shape[-1] == 1:
        return since_start, includes.expand(terms.shape)
    index = torch.arange(includes.shape[-1], device=includes.device)
    return since_start, (terms @ (index[:, None] > index).float()).exp() * includes


def _snapshots(state: Tensor, by_head: ScanInputs, updates: Tensor, runs: Runs) -> Tensor:
    """(batch, n, heads, key size, value size), from updates (batch, heads, width, value size)."""
    of_state, of_updates = _decays(by_head.log_decays, runs.includes)
    keys = by_head.keys.mT[:, :, None] * of_updates[:, :, :, None]
    added = (
        keys * updates[:, :, None] if runs.width == 1 else (keys.flatten(2, 3) @ updates).unflatten(2, keys.shape[2:4])
    )
    state = state[:, :, None]
    return torch.where(runs.is_real[:, :1, None, None, None], state * of_state[..., None] + added, state).transpose(
        1, 2
    )
