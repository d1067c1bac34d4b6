"""A compiled model's identity changes with its graphs, and with nothing else. It needs no SDK."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nxd_generation
from nxd_generation.backends.neuron import tracing
from nxd_generation.backends.neuron.fingerprint import _Recorder, fingerprint
from nxd_generation.backends.signature import Signature
from nxd_generation.graphs.blueprint import Blueprint
from nxd_generation.graphs.table import plan_graphs
from nxd_generation.modeling.checkpoint import ConfigOnly
from nxd_generation.modeling.layers import Linear
from tests.tiny import build_model, each_family, neuron_config, tiny_model

SMALL = {"batch_size": 1, "sequence_length": 16}


def identity(model=None, **fields):
    blueprint = Blueprint(ConfigOnly((model or tiny_model()).config), neuron_config(**SMALL | fields))
    return fingerprint(blueprint, [Signature(graph, blueprint) for graph in plan_graphs(blueprint)], min_outputs=0)


@functools.cache
def baseline():
    return identity()


@pytest.mark.parametrize(
    "fields",
    [
        {"sequence_length": 17},
        {"tp_degree": 2},
        {"torch_dtype": "bfloat16"},
        {"max_topk": 8},
        {"async_mode": True},
        {"token_masks": True},
        {"quantization": "int8"},
        {"prompt_scoring": True},
    ],
    ids=str,
)
def test_a_field_that_shapes_a_graph_changes_it(fields):
    assert identity(**fields) != baseline()


@pytest.mark.xla
def test_a_llama_that_users_saved_on_neurons_stack_needs_no_new_compile():
    """Change this value only together with the graphs, and on purpose: every saved model then compiles again."""
    assert identity(batch_size=2, tp_degree=2, speculation_length=3) == "58c28efb5b20754ddddf0903"


def test_what_the_graphs_do_not_hold_leaves_it():
    # Rotary frequencies are weights, and so are not compiled in.
    model = build_model(seed=1, rope_theta=77.0, initializer_range=0.5, eos_token_id=3)
    with torch.inference_mode():
        assert identity(model, padding_side="left", output_logits=True, checkpoint_id="other") == baseline()


@pytest.mark.parametrize("overrides", [{"rms_norm_eps": 0.1}, {"hidden_act": "gelu"}, {"attention_bias": True}])
def test_the_models_own_config_changes_it(overrides):
    assert identity(build_model(**overrides)) != baseline()


def test_the_wiring_and_the_value_of_a_constant_change_it(monkeypatch):
    changes = [
        lambda y: y.exp() - y,
        lambda y: y - y.exp(),
        lambda y: y * torch.tensor([2.0], device=y.device),
        lambda y: y * torch.tensor([3.0], device=y.device),
    ]
    forward = Linear.forward
    identities = set()
    for change in changes:
        monkeypatch.setattr(Linear, "forward", lambda self, x, change=change: change(forward(self, x)))
        identities.add(identity(on_device_sampling=False))
    assert len(identities) == len(changes)


def test_another_call_into_the_sdk_changes_it(monkeypatch):
    before = baseline()
    monkeypatch.setattr(tracing, "TOP_K", "torch_neuronx.xla_impl.ops:OtherTopK.apply")
    assert identity() != before


@pytest.mark.parametrize("family", each_family())
def test_every_family_has_one(family):
    assert identity(tiny_model(family), on_device_sampling=False, tp_degree=2) != baseline()


@pytest.mark.slow
@pytest.mark.any_stack
def test_comments_and_moved_files_leave_it_and_an_edited_graph_changes_it(tmp_path):
    package = tmp_path / "nxd_generation"
    shutil.copytree(Path(nxd_generation.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))

    def identity_of_the_copy():
        code = (
            "import nxd_generation, tests.backends.neuron.test_fingerprint as test;"
            f"assert nxd_generation.__path__ == [{str(package)!r}];"
            "print(test.identity())"
        )
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(__file__).parents[3])])}
        return subprocess.check_output([sys.executable, "-B", "-c", code], env=env, text=True).strip()

    (package / "sampling/penalties.py").rename(package / "sampling/moved.py")
    for path in package.rglob("*.py"):
        path.write_text("# A comment.\n" + path.read_text().replace("from .penalties ", "from .moved "))
    assert identity_of_the_copy() == baseline()

    ops = package / "ops/tensors.py"
    ops.write_text(ops.read_text().replace("MASKED = -1e30", "MASKED = -1e29"))
    assert identity_of_the_copy() != baseline()


def test_the_recorder_follows_a_change_of_shape_in_place():
    with torch.inference_mode(False), _Recorder():
        assert torch.ones(1, 3).squeeze_(0).shape == (3,)
