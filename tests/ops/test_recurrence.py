"""The scan in blocks, and the `cpu` kernel, against the recurrence written out in float64."""

import pytest
import torch
import torch.nn.functional as F

from nxd_generation.backends.cpu import instructions
from nxd_generation.backends.cpu.library import load_kernels
from nxd_generation.backends.cpu.program import assemble
from nxd_generation.ops import Ops, Runs, ScanInputs
from nxd_generation.ops.triangular import invert, joining_masks

RING, MARGIN = 3, 8
GROUPS, HEADS, KEY_SIZE, VALUE_SIZE = 2, 4, 16, 117  # the values fill each of the kernel's bands, and part of one


def make_runs(width):
    """A whole row that goes on, a short one that starts, and an idle one."""
    starts, counts = torch.tensor([5, 0, 0]), torch.tensor([width, (width + 1) // 2, 0])
    return Runs(torch.tensor([2, 0, 1]), starts, counts, starts % RING, width, RING, MARGIN)


def with_nan_in_padding(x, runs):
    return x.masked_fill(~runs.is_real.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), torch.nan)


def in_kernel(encode, shape, snapshots, *args):
    *args, runs = args
    kernels, out = load_kernels(), torch.full(shape, torch.nan)
    fields = [runs.slots, runs.starts, runs.counts, runs.sources, runs.width, runs.margin]
    kernels.run(assemble([encode(kernels.panel, out, snapshots, *args, fields)]))
    return out, snapshots


def assert_follows(step, outputs, before, after, runs):
    """`step` gives a token's output and the next state, from the row, the column and the state."""
    expected = before.double()
    for row, slot in enumerate(runs.slots.tolist()):
        start, count = int(runs.starts[row]), int(runs.counts[row])
        state = before[slot, start % RING].double() if start else torch.zeros_like(expected[0, 0])
        for length in range(1, count + 1):
            output, state = step(row, length - 1, state)
            torch.testing.assert_close(outputs[row, length - 1].double(), output, atol=2e-5, rtol=1e-4)
            expected[slot, (start + length) % RING] = state
            if length == count - MARGIN:
                expected[slot, RING] = state
    torch.testing.assert_close(after.double(), expected, atol=2e-5, rtol=1e-4, equal_nan=True)
    assert after[1].equal(before[1])


def used_snapshots(*shape):
    snapshots = torch.randn(3, RING + 1, *shape)
    snapshots[0] = torch.nan  # what the slot's last user left
    return snapshots


@pytest.mark.parametrize("where", ["graph", "kernel"])
@pytest.mark.parametrize("rule", ["plain", "delta", "delta with alike keys"])
@pytest.mark.parametrize("width", [1, 5, 300])
def test_the_scan_follows_the_recurrence_and_keeps_the_latest_states(width, rule, where):
    torch.manual_seed(0)
    runs, tokens = make_runs(width), (3, width)
    queries, keys = torch.randn(2, *tokens, GROUPS, KEY_SIZE)
    # Some tokens forget everything, and others nearly nothing.
    log_decays, rates = -(4 * torch.randn(*tokens, HEADS) - 3).exp(), torch.rand(*tokens, HEADS)
    if "alike" in rule:
        keys, log_decays, rates = keys[:, :1] + 0.02 * keys, -1e-3 * rates, 1 - 0.01 * rates
    queries, keys = F.normalize(queries, dim=-1), F.normalize(keys, dim=-1)
    values = torch.randn(*tokens, HEADS, VALUE_SIZE)
    inputs = ScanInputs(queries, keys, values, log_decays, None if rule == "plain" else rates)
    inputs = inputs.map(lambda x: with_nan_in_padding(x, runs))

    def step(row, column, state):
        query, key = (x[row, column].double().repeat_interleave(HEADS // GROUPS, 0)[..., None] for x in (queries, keys))
        state = state * log_decays[row, column, :, None, None].double().exp()
        update = values[row, column].double()
        if rule != "plain":
            update = rates[row, column, :, None] * (update - (state * key).sum(1))
        state = state + key * update[:, None]
        return (state * query).sum(1), state

    before = used_snapshots(HEADS, KEY_SIZE, VALUE_SIZE)
    if where == "graph":
        outputs, after = Ops().scan(before, inputs, runs)
    else:
        outputs, after = in_kernel(instructions.scan, values.shape, before.clone(), inputs, runs)
    assert outputs.isfinite().all()
    assert_follows(step, outputs, before, after, runs)


@pytest.mark.parametrize("where", ["graph", "kernel"])
@pytest.mark.parametrize("width", [1, 2, 20])
def test_the_convolution_goes_on_from_the_last_real_inputs(width, where):
    torch.manual_seed(0)
    runs, taps = make_runs(width), torch.randn(4, 1045)
    x, before = with_nan_in_padding(torch.randn(3, width, 1045), runs), used_snapshots(3, 1045)

    def step(row, column, state):
        window = torch.cat([state, x[row, column, None]])
        return (window * taps).sum(0), window[1:]

    if where == "graph":
        outputs, after = Ops().convolve(before, x, taps, runs)
    else:
        outputs, after = in_kernel(instructions.convolve, x.shape, before.clone(), x, taps, runs)
    assert_follows(step, outputs, before, after, runs)


def test_the_kernel_refuses_a_slot_that_it_does_not_have():
    x, runs = torch.zeros(3, 1, 4), make_runs(1)
    with pytest.raises(IndexError):
        in_kernel(instructions.convolve, x.shape, torch.zeros(2, RING + 1, 3, 4), x, torch.zeros(4, 4), runs)


@pytest.mark.parametrize("size", [2, 7, 128])
def test_the_inverse_is_exact_when_all_keys_are_the_same(size):
    """Each update then undoes the one before it. A power series would pass through terms near 2 ** size."""
    inverse = invert(torch.ones(1, size, size), joining_masks(size, torch.device("cpu")))[0]
    assert inverse.equal(torch.eye(size) - torch.ones(size - 1).diag(-1))
