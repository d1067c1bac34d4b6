"""`check`, `plan` and `verify` on models with a vision tower."""

import json

import pytest

from nxd_generation.graphs.blueprint import Blueprint
from nxd_generation.graphs.images import ImagePrefillGraph, VisionGraph
from nxd_generation.graphs.prefill import PrefillGraph
from nxd_generation.loading.sources import MemorySource
from nxd_generation.modeling.checkpoint import ModelCheckpoint
from nxd_generation.modeling.vision import spans
from nxd_generation.modeling.vision.images import Image
from nxd_generation.tools.check import check_graphs
from tests.tiny import build_model, neuron_config, tiny_model
from tests.vision_models import each_family


@pytest.mark.xla
@pytest.mark.parametrize("family", each_family())
def test_the_graphs_for_images_pass_check_in_at_most_three_times_a_dense_models_operations(family):
    config = neuron_config(torch_dtype="bfloat16", tp_degree=2, prefill_buckets=[16])
    blueprint = MemorySource(tiny_model(family)).outline(config)
    patches = blueprint.image_format.tile_patches or 64
    graphs = [VisionGraph(1, patches, patches), ImagePrefillGraph(1, 16, 64), PrefillGraph(1, 16, 64)]
    tower, *prefills = reports = list(check_graphs(blueprint, graphs))
    assert [report.problems for report in reports] == [[]] * 3
    for report in reports:
        assert [name for name, value in vars(report.counted).items() if value < getattr(report.least, name)] == []
        assert report.counted.layer_collectives == report.least.layer_collectives
    assert tower.counted.flops < 2 * tower.least.flops

    def dense_operations(depth):
        dense = Blueprint(ModelCheckpoint(build_model(num_hidden_layers=depth)), config)
        return next(check_graphs(dense, graphs[2:])).counted.operations

    vision = blueprint.vision.config.vision_config
    assert tower.counted.operations <= 3 * dense_operations(getattr(vision, "depth", None) or vision.num_hidden_layers)
    assert prefills[0].counted.operations <= 3 * dense_operations(blueprint.checkpoint.config.num_hidden_layers)


def test_plan_counts_the_tower_its_graphs_and_the_rotary_state(command, tmp_path):
    model = tiny_model("qwen2_5_vl")
    model.config.save_pretrained(tmp_path)
    flags = ("--instance_type", "inf2.xlarge", "--tensor_parallel_size", 1, "--torch_dtype", "float32", "--json")
    whole, text = (json.loads(command("plan", tmp_path, *flags, "--max_num_images", n)[1]) for n in (1, 0))
    frequencies = 2 * 4
    tower = sum(weight.nbytes for weight in model.model.visual.parameters())
    assert whole["weight_bytes"] - text["weight_bytes"] == tower + frequencies
    assert whole["state_bytes"] - text["state_bytes"] == 4 * (256 + 32)
    added = {name.rsplit("_", 3)[0] for name in set(whole["graphs"]) - set(text["graphs"])}
    assert added == {"vision", "image_prefill"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [("idefics3", ()), ("gemma3", ("--quantization", "int8")), ("qwen2_5_vl", ("--vision_buckets", 128, 256))],
)
def test_verify_runs_every_graph_for_images_and_fails_a_wrong_one(command, tmp_path, monkeypatch, family, flags):
    tiny_model(family).save_pretrained(tmp_path)
    flags = ("--backend", "eager", "--sequence_length", 64, "--prefill_buckets", 4, 16, "--new_tokens", 4, *flags)
    status, out, _ = command("verify", tmp_path, *flags)
    assert status == 0 and "images agrees" in out and "not run" not in out

    if family == "gemma3":
        marks = spans.marks
        monkeypatch.setattr(spans, "marks", lambda images, start, stop: marks(images, start, stop) - [0, 1, 0, 0, 0, 0])
    else:
        patches = Image.patches
        monkeypatch.setattr(Image, "patches", lambda self: (patches(self)[0], patches(self)[1][:, ::-1]))
    status, out, _ = command("verify", tmp_path, *flags)
    assert status == 1 and "images DIFFERS" in out
