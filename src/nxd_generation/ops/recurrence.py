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
    """The outputs (batch, width, heads, value size) from state (batch, heads, key size, value size).

    Within, a row is one head of one of the batch's rows. With 3 axes a product lowers to one operation, and not to 7.
    """
    batch, width, heads, _ = inputs.values.shape
    rows = inputs.map(lambda x: _as_rows(x, heads, runs))
    outputs, updates = _scan_blocks(state.flatten(0, 1), rows.map(lambda x: _as_blocks(x, runs.block)), runs)
    outputs = outputs.reshape(-1, batch, heads, *outputs.shape[1:]).permute(1, 0, 3, 2, 4).flatten(1, 2)
    return outputs[:, :width], _snapshots(state, rows, updates[:, :width], runs)


def _as_rows(x: Tensor, heads: int, runs: Runs) -> Tensor:
    """(rows, width, size or 1). Padding becomes zeros, which neither decay the state nor add to it."""
    batch, width, groups = x.shape[:3]
    x = fill(x.reshape(batch, width, groups, -1), runs.is_real).transpose(1, 2)
    if groups < heads:
        x = x[:, :, None].expand(-1, -1, heads // groups, -1, -1)
    return x.reshape(batch * heads, width, -1)


def _as_blocks(x: Tensor, size: int) -> Tensor:
    """(blocks * rows, size, last): every row's first block, then every row's second, and so on."""
    rows, width, last = x.shape
    if width == size:
        return x
    if width % size:
        x = F.pad(x, (0, 0, 0, -width % size))
    return x.reshape(rows, -1, size, last).transpose(0, 1).flatten(0, 1)


def _scan_blocks(state: Tensor, blocks: ScanInputs, runs: Runs) -> tuple[Tensor, Tensor]:
    """The tokens' outputs in blocks, and their updates in rows. state: (rows, key size, value size)."""
    queries, keys, updates, log_decays, rates = blocks
    since_start, between = _decays(log_decays, runs.up_to, runs.after_in_block)
    key_columns = keys.mT
    if rates is not None:
        # An update depends on those before it, through their keys. Solving for all at once leaves the state's part.
        solution = rates
        if runs.block > 1:
            solution = invert(rates * between * keys.bmm(key_columns), runs.joining_masks) * rates.mT
        updates, corrections = solution.bmm(updates), solution.bmm(keys * since_start)

    state_at_end, keys_at_end = since_start[:, -1:], key_columns * between[:, -1:]
    states, by_block = [state], []
    for start in range(0, len(keys), len(state)):
        own = slice(start, start + len(state))
        by_block.append(updates[own] if rates is None else updates[own] - corrections[own].bmm(states[-1]))
        if own.stop < len(keys):
            states.append(states[-1] * state_at_end[own] + keys_at_end[own].bmm(by_block[-1]))
    from_states = (queries * since_start).bmm(torch.cat(states))
    from_block = (queries.bmm(key_columns) * between).bmm(torch.cat(by_block))
    return from_states + from_block, torch.cat(by_block, 1)


def _decays(log_decays: Tensor, includes: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """What is left at n points, each after the tokens that it `includes` (..., n, size) of log_decays (..., size, 1).

    Gives that of the first state (..., n, 1), and that of each token's update (..., n, size). Each stretch is summed
    by itself: the difference of two running sums would lose a short one's digits.
    """
    terms = log_decays.mT * includes
    return terms.sum(-1, keepdim=True).exp(), (terms @ after).exp() * includes


def _snapshots(state: Tensor, rows: ScanInputs, updates: Tensor, runs: Runs) -> Tensor:
    """(batch, n, heads, key size, value size), from updates (rows, width, value size)."""
    batch, heads, key_size, value_size = state.shape
    of_state, of_updates = _decays(rows.log_decays.unflatten(0, (batch, heads)), runs.includes, runs.after)
    keys = (rows.keys.mT[:, None] * of_updates.reshape(batch * heads, -1, 1, runs.width)).flatten(1, 2)
    added = keys * updates if runs.width == 1 else keys.bmm(updates)
    state = state[:, :, None]
    advanced = state * of_state[..., None] + added.reshape(batch, heads, -1, key_size, value_size)
    return torch.where(runs.is_active, advanced, state).transpose(1, 2)
