"""Hybrids as their publishers and transformers write them."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from nxd_generation import NeuronModelForCausalLM
from nxd_generation.modeling.reference import reference_model
from nxd_generation.tools.reference import Reference
from tests.modeling.recurrent.cases import HYBRIDS
from tests.modeling.test_families import assert_same_logits
from tests.tiny import build_model, compile_model, each_family, neuron_config, tiny_model


def load(folder, **fields):
    return NeuronModelForCausalLM.from_pretrained(folder, neuron_config(**fields), "eager")


def rewrite_config(folder, without=(), **changes):
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in values.items() if k not in without} | changes))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0, "tie_word_embeddings": True}),
        ("granitemoehybrid", {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}),
        ("granitemoehybrid", {"mamba_conv_bias": False, "mamba_proj_bias": False, "mamba_d_conv": 2}),
        pytest.param("granitemoehybrid", {"time_step_limit": (0.3, 0.9)}, marks=pytest.mark.transformers5),
        ("qwen3_next", {"linear_num_value_heads": 3, "norm_topk_prob": False, "attention_bias": True}),
        ("lfm2", {"conv_bias": False, "block_auto_adjust_ff_dim": False, "conv_L_cache": 5}),
    ],
    ids=str,
)
def test_variants_equal_transformers(family, overrides):
    model = build_model(family, **overrides)
    assert_same_logits(model, compile_model(model, "cpu", batch_buckets=[4], prefill_buckets=[8]), atol=1e-3)


@pytest.mark.parametrize("names", [["mamba", "attention"], ["linear_attention", "full_attention"]])
def test_either_release_reads_the_others_names_for_granites_layers(names, tmp_path):
    tiny_model("granitemoehybrid").save_pretrained(tmp_path)
    limit = [0.0, {"__float__": "Infinity"}]
    rewrite_config(tmp_path, layer_types=names, time_step_limit=limit)
    assert_same_logits(tiny_model("granitemoehybrid"), load(tmp_path))


def test_lfm2_under_the_names_of_its_published_config(tmp_path):
    tiny_model("lfm2").save_pretrained(tmp_path)
    theirs = ("layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings")
    rewrite_config(tmp_path, theirs, full_attn_idxs=[1], block_ff_dim=70, rope_theta=1e6, tie_embedding=True)
    assert_same_logits(tiny_model("lfm2"), load(tmp_path))


def test_lfm2_with_a_head_of_its_own_is_saved_untied(tmp_path):
    build_model("lfm2", tie_word_embeddings=False).save_pretrained(tmp_path / "theirs")
    rewrite_config(tmp_path / "theirs", tie_embedding=True)
    load(tmp_path / "theirs").save_pretrained(tmp_path / "ours")
    assert not AutoConfig.from_pretrained(tmp_path / "ours").tie_word_embeddings


def test_qwen3_next_leaves_its_draft_layer_out_without_a_warning(tmp_path, caplog):
    tiny_model("qwen3_next").save_pretrained(tmp_path)
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25}
    rewrite_config(tmp_path, ("layer_types", "rope_theta"), full_attention_interval=2, rope_parameters=rope)
    assert_same_logits(tiny_model("qwen3_next"), load(tmp_path))
    assert "not used" not in caplog.text


@pytest.mark.transformers5
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_with_a_vision_tower_and_stacked_experts_runs_its_text_model(family, tmp_path, caplog):
    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [1, 1, 0], "mrope_interleaved": True}
    text = build_model(f"{family}_text", tie_word_embeddings=True, rope_parameters=rope)
    AutoConfig.for_model(family, text_config=text.config.to_dict(), tie_word_embeddings=True).save_pretrained(tmp_path)
    tensors = {name.replace("model.", "model.language_model.", 1): x for name, x in text.state_dict().items()}
    del tensors["lm_head.weight"]
    idle = {name: torch.ones(2) for name in ("model.visual.pos_embed.weight", "mtp.norm.weight")}
    save_file(tensors | idle, tmp_path / "model.safetensors")
    ours = load(tmp_path)
    assert_same_logits(text, ours)
    assert "not used" not in caplog.text
    ours.save_pretrained(tmp_path / "ours")
    assert_same_logits(text, NeuronModelForCausalLM.from_pretrained(tmp_path / "ours", backend="eager"))


def save_with_float32_vectors(family, folder):
    """As Qwen3.5 is published. Gives a float32 model of the same values, and the vectors by name."""
    model = build_model(family).bfloat16()
    model.save_pretrained(folder)
    exact = tiny_model(family).state_dict()
    vectors = {
        name: x for name, x in exact.items() if re.search(r"(A_log|dt_bias|\.D|(attn|mamba)\.norm\.weight)$", name)
    }
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors | vectors, folder / "model.safetensors")
    model = build_model(family)
    for name, weight in model.named_parameters():
        weight.data = weight if name in vectors else weight.bfloat16().float()
    return model, vectors


@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid"])
def test_float32_vectors_of_a_16_bit_checkpoint_are_never_rounded(family, tmp_path, caplog):
    model, vectors = save_with_float32_vectors(family, tmp_path / "theirs")
    config = neuron_config(torch_dtype="bfloat16", batch_buckets=[4], prefill_buckets=[8])
    ours = NeuronModelForCausalLM.from_pretrained(tmp_path / "theirs", config, "cpu")
    assert_same_logits(model, ours)
    assert "Rounding" not in caplog.text

    ours.save_pretrained(tmp_path / "ours")
    narrow = NeuronModelForCausalLM.from_pretrained(tmp_path / "ours", backend="eager")
    backend = narrow.engine.runner.backend
    planned = backend.meta_model.weight_bytes()
    narrow.engine.runner.load()
    assert backend.model.weight_bytes() == planned
    held = {source.name: getattr(module, name) for module, name, source in backend.model.target.sources()}
    compared = Reference(narrow, tmp_path / "ours").model.state_dict()
    for weights in (held, compared):
        torch.testing.assert_close({name: weights[name] for name in vectors}, vectors, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.any_stack
@pytest.mark.parametrize(("quantization", "backend"), [("int8", "eager"), ("int4", "cpu")])
@pytest.mark.parametrize("family", each_family(HYBRIDS))
def test_quantised_weights_equal_transformers_with_the_same_rounding(family, quantization, backend):
    ours = compile_model(tiny_model(family), backend, quantization=quantization, batch_buckets=[4], prefill_buckets=[8])
    blueprint = ours.engine.runner.blueprint
    rounded = reference_model(blueprint.checkpoints["target"], blueprint.quantised_names())
    assert_same_logits(rounded, ours, atol=2e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"mamba_n_groups": 3}, "`mamba_n_groups` must be 1"), ({"layer_types": ["mamba"] * 2}, "without any attention")],
)
def test_what_no_published_granite_has_is_refused(overrides, message):
    with pytest.raises(ValueError, match=message):
        compile_model(build_model("granitemoehybrid", **overrides))
