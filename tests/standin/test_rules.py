"""Each rule of the stand-in catches a deliberate violation."""

import importlib

import pytest
import torch

pytestmark = pytest.mark.xla

X = torch.ones(2)


class Module(torch.nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.weight, self.other = (torch.nn.Parameter(torch.ones(2), requires_grad=False) for _ in range(2))
        self.register_buffer("total", torch.full((2,), 5.0))
        self.register_buffer("spare", torch.ones(2))
        self.body = body

    def forward(self, x):
        return self.body(self, x)


def accumulate(module, x):
    module.total = module.total + x * module.weight
    return module.total * 1


@pytest.fixture
def nxd(machine, monkeypatch):
    machine.install_sdk()
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1")
    return importlib.import_module("neuronx_distributed")


def build(nxd, *bodies, degree=1, example=X, **options):
    module = Module()
    with nxd.NxDParallelState(world_size=degree, tensor_model_parallel_size=degree, lnc_size=1):
        builder = nxd.ModelBuilder(module)
        for number, module.body in enumerate(bodies):
            builder.trace(example, tag=f"graph{number}")
        try:
            return builder.compile(**options)
        except RuntimeError as error:
            raise error.__cause__ from None


def loaded(model):
    model.set_weights([{"weight": X * (rank + 1), "other": X} for rank in range(model.world_size)])
    model.to_neuron()
    return model


def test_state_starts_at_zero_and_carries_over_with_no_python_of_the_model(nxd):
    calls = []
    model = loaded(build(nxd, lambda module, x: calls.append(1) or accumulate(module, x)))
    traced = len(calls)
    assert [model(X)[0].tolist() for _ in range(2)] == [[1, 1], [2, 2]] and len(calls) == traced


def test_ranks_run_rank_zeros_trace_on_their_own_weights(nxd):
    layers = nxd.parallel_layers

    def body(module, x):
        own = x * module.weight
        return layers.gather_from_tensor_model_parallel_region(own), layers.reduce_from_tensor_model_parallel_region(
            own * 1
        )

    assert [output.tolist() for output in loaded(build(nxd, body, degree=2))(X)] == [[1, 1, 2, 2], [3, 3]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda m, x: m.total.add_(x) * 1, "total is changed in place"),
        (lambda m, x: m.total[:1].copy_(x[:1]) * 1, "total is changed in place"),
        (lambda m, x: m.weight.mul_(x) * 1, "weight is changed in place"),
        (lambda m, x: x * m.spare, "read-only buffers.*spare"),
        (lambda m, x: setattr(m, "total", m.total[:1] + 1) or x * 2, "changes its shape or dtype"),
        (lambda m, x: x * 2 if x.sum() > 0 else x, "reads a tensor's value"),
        (lambda m, x: (x * 2,) * 2, "distinct tensors"),
        (lambda m, x: {"y": x * 2}, "flat tuple"),
        (lambda m, x: torch.topk(x, 1).values, r"\[sort\]"),
        (lambda m, x: x.long(), "int64-edge"),
    ],
)
def test_a_bad_graph_is_refused(nxd, body, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        build(nxd, body)


def test_inputs_are_tensors_only_and_the_signature_plain(nxd):
    with pytest.raises(ValueError, match="tuple of tensors"):
        build(nxd, accumulate, example=(3,))
    for forward, message in [(lambda *x: x, "args"), (lambda x, y=1: x, "Only None")]:
        module = Module()
        module.forward = forward
        with pytest.raises((NotImplementedError, ValueError), match=message):
            nxd.ModelBuilder(module).trace(X, tag="graph")


def test_state_is_taken_from_the_first_graph(nxd):
    build(nxd, accumulate, lambda m, x: x * 2)
    with pytest.raises(ValueError, match="first graph"):
        build(nxd, lambda m, x: x * 2, accumulate)


@pytest.mark.parametrize(
    ("second", "message"), [(lambda m, x: x * 2, "empty"), (lambda m, x: x * m.other, "only the weights")]
)
def test_layout_optimisation_needs_a_priority_graph_with_every_weight_and_none_without(nxd, second, message):
    build(nxd, accumulate, second)
    with pytest.raises(ValueError, match=message):
        build(nxd, accumulate, second, priority_model_key="graph0")


@pytest.mark.parametrize("flags", ["--target trn2", "--target trn1 --lnc=2", "--optlevel 2"])
def test_flags_must_suit_the_platform(nxd, flags):
    with pytest.raises(ValueError):
        build(nxd, accumulate, compiler_args=flags)


def test_routing_is_by_exact_shape_and_name(nxd):
    model = build(nxd, accumulate, accumulate)
    with pytest.raises(RuntimeError, match="not initialized"):
        model(X)
    with pytest.raises(RuntimeError, match="weight is missing, or is not"):
        model.set_weights([{"weight": X.half()}])
    loaded(model)
    for x, name, error in [
        (torch.ones(1), "graph0", KeyError),
        (X, None, AssertionError),
        (X.half(), "graph0", RuntimeError),
    ]:
        with pytest.raises(error):
            model(x, model_name=name)


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_out_of_range_fails_the_run(nxd, index):
    model = loaded(build(nxd, lambda m, i: m.weight[i.long()], example=torch.zeros(1, dtype=torch.int32)))
    with pytest.raises(RuntimeError, match="status 1006"):
        model(torch.tensor([index], dtype=torch.int32))


@pytest.mark.parametrize(("version", "expected"), [("0.15.0", [[1, 10], [2, 20]]), ("0.16.0", [[1, 2], [10, 20]])])
def test_ranked_outputs_come_in_the_releases_order_and_count_only_when_fetched(nxd, machine, version, expected):
    machine.install_sdk(neuronx_distributed=version)
    model = loaded(build(nxd, lambda m, x: (x * m.weight, 10 * x * m.weight), degree=2))
    outputs = model([X, X], forward_mode="ranked")
    assert nxd.model.DeviceTensor.bytes_fetched == 0
    assert [[output.cpu()[0].item() for output in row] for row in outputs] == expected
    assert nxd.model.DeviceTensor.bytes_fetched == 4 * 8


def test_release_15_fails_with_more_ranks_than_outputs(nxd, machine):
    machine.install_sdk(neuronx_distributed="0.15.0")
    with pytest.raises(IndexError):
        loaded(build(nxd, accumulate, degree=2))([X, X], forward_mode="ranked")
