"""Vision models on the `neuron` back end, on a chip or against the stand-in, and through torch-xla."""

import pytest

from nxd_generation import NeuronModelForImageTextToText
from tests.tiny import neuron_config, tiny_model
from tests.vision_models import assert_same_logits, compile_model, each_family, mixed_prompts

SHAPES = {"batch_size": 3, "sequence_length": 64, "prefill_buckets": [16], "on_device_sampling": False}


def shapes_of(family):
    return SHAPES | ({"vision_buckets": [64]} if family.startswith("qwen") else {})


@pytest.mark.usefixtures("neuron")
@pytest.mark.parametrize("family", each_family())
def test_every_family_exports_loads_and_equals_transformers_on_two_ranks(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path / "theirs")
    config = neuron_config(tp_degree=2, **shapes_of(family))
    exported = NeuronModelForImageTextToText.export(tmp_path / "theirs", config, backend="neuron")
    exported.save_pretrained(tmp_path / "ours")
    ours = NeuronModelForImageTextToText.from_pretrained(tmp_path / "ours", backend="neuron", allow_compile=False)
    assert_same_logits(tiny_model(family), ours, max_new_tokens=3)


@pytest.mark.xla
@pytest.mark.parametrize("family", each_family())
def test_every_family_equals_transformers_through_torch_xla(family):
    ours = compile_model(tiny_model(family), "xla", **shapes_of(family) | {"batch_size": 1})
    assert_same_logits(tiny_model(family), ours, mixed_prompts(family)[2:], max_new_tokens=3)
