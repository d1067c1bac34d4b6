import json
import re

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from nxd_generation import Draft, Drafter, NeuronModelForCausalLM
from nxd_generation.modeling.families import FAMILIES
from tests import tiny
from tests.tiny import (
    build_model,
    compile_as_for_a_chip,
    compile_model,
    each_family,
    make_prompts,
    pad,
    run,
    tiny_model,
)

PROMPTS = make_prompts(1, 7, 21)


def assert_same_logits(model, ours, atol=2e-4):
    """Past the window, and across a prefill chunk."""
    output = run(ours, PROMPTS, max_new_tokens=20, output_logits=True)
    for row, prompt in enumerate(PROMPTS):
        expected = model(**pad([prompt + output.answers[row]])).logits[0, len(prompt) - 1 : -1]
        torch.testing.assert_close(torch.stack(output.logits)[:, row], expected, atol=atol, rtol=1e-4)


@pytest.mark.parametrize("backend", ["eager", "cpu"])
@pytest.mark.parametrize("family", each_family(FAMILIES))
def test_every_supported_family_equals_transformers(family, backend):
    assert_same_logits(tiny_model(family), compile_model(tiny_model(family), backend, prefill_buckets=[8]))


@pytest.mark.slow
@pytest.mark.parametrize("family", each_family(FAMILIES))
def test_every_family_equals_transformers_in_the_form_that_a_chip_gets(family):
    model = compile_as_for_a_chip(tiny_model(family), prefill_buckets=[8], cache_buckets=[16])
    layers = [type(module).__name__ for module in model.engine.runner.backend.model.modules()]
    assert not any(name.endswith("RMSNorm") for name in layers)
    assert_same_logits(tiny_model(family), model)


@pytest.mark.slow
@pytest.mark.parametrize("family", each_family(FAMILIES))
def test_every_family_survives_rejected_drafts_and_a_save(family, tmp_path):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "theirs")
    config = tiny.neuron_config(speculation_length=4)
    NeuronModelForCausalLM.export(tmp_path / "theirs", config, backend="eager").save_pretrained(tmp_path / "ours")
    ours = NeuronModelForCausalLM.from_pretrained(tmp_path / "ours", backend="eager")
    expected = tiny.reference(model, PROMPTS[1:], max_new_tokens=12)

    class HalfRight(Drafter):
        def propose(self, rows):
            return [Draft([(PROMPTS[1 + row.slot] + expected[row.slot])[len(row.tokens)], 0, 0]) for row in rows]

    output = run(ours, PROMPTS[1:], max_new_tokens=12, drafter=HalfRight())
    assert output.answers == expected and 10 <= output.stats.accepted_tokens < output.stats.drafted_tokens
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", attn_implementation="eager")
    torch.testing.assert_close(reloaded(**pad(PROMPTS[2:])).logits, model(**pad(PROMPTS[2:])).logits)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_neox", "phi3"])
def test_rotary_settings_written_by_transformers_5_are_read_by_either_release(family, tmp_path):
    model, plain = tiny_model(family), {"rope_type": "default", "rope_theta": 10000.0}
    model.save_pretrained(tmp_path)
    values = {
        name: x
        for name, x in json.loads((tmp_path / "config.json").read_text()).items()
        if not re.search("rope|rotary", name)
    }
    values["rope_parameters"] = {
        "gemma3_text": {
            "sliding_attention": plain,
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6},
        },
        "gpt_neox": plain | {"rope_theta": 500, "partial_rotary_factor": 0.5},
        "phi3": plain | {"partial_rotary_factor": 0.5},
    }[family]
    (tmp_path / "config.json").write_text(json.dumps(values))
    assert_same_logits(model, NeuronModelForCausalLM.from_pretrained(tmp_path, tiny.neuron_config(), "eager"))


def test_gemma_3_with_a_vision_tower_runs_its_text_model(tmp_path):
    text = tiny_model("gemma3_text")
    AutoConfig.for_model("gemma3", text_config=text.config.to_dict()).save_pretrained(tmp_path)
    tensors = {f"language_model.{name}": x for name, x in text.state_dict().items() if "lm_head" not in name}
    save_file(tensors | {"vision_tower.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    assert_same_logits(text, NeuronModelForCausalLM.from_pretrained(tmp_path, tiny.neuron_config(), "eager"))


LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "hidden_act": "gelu"},
        {"num_key_value_heads": 6},
    ],
)
def test_llama_variants_equal_transformers(overrides):
    model = build_model(**overrides)
    assert_same_logits(model, compile_model(model, "cpu", batch_buckets=[4], prefill_buckets=[8]))


def test_tiny_models_notice_a_wrong_position():
    model, ids = tiny_model(), torch.tensor(make_prompts(30))
    shifted = torch.arange(30)[None] + (torch.arange(30) > 14)
    changed = model(ids).logits.argmax(-1) != model(
        ids, position_ids=shifted, attention_mask=ids * 0 + 1
    ).logits.argmax(-1)
    assert changed.any()


def test_other_architectures_are_refused_by_name(tmp_path):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("bloom", vocab_size=50, hidden_size=8, n_head=2))
    with pytest.raises(ValueError, match="`bloom` is not supported.*llama"):
        compile_model(model)
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="`bloom` is not supported"):
        NeuronModelForCausalLM.from_pretrained(tmp_path, backend="eager")


def test_longrope_runs_up_to_the_length_at_which_it_switches():
    factors = {"type": "longrope", "short_factor": [1.5, 3.0], "long_factor": [2.0, 9.0]}
    model = build_model("phi3", rope_scaling=factors, original_max_position_embeddings=64)
    assert_same_logits(model, compile_model(model))
    with pytest.raises(ValueError, match="past 64 positions longrope"):
        compile_model(model, sequence_length=65)


def test_a_sequence_longer_than_the_model_is_refused():
    with pytest.raises(ValueError, match="sequence_length.*max_position_embeddings"):
        compile_model(tiny_model("gpt2"), sequence_length=tiny.FAMILIES["gpt2"]["n_positions"] + 1)


@pytest.mark.parametrize("family", each_family(FAMILIES))
def test_the_only_buffers_are_the_state(family):
    buffers = compile_model(tiny_model(family)).engine.runner.backend.model.named_buffers()
    recurrent = {"snapshots", "positions"} if FAMILIES[family].mixer else set()
    assert {name.rpartition(".")[2] for name, _ in buffers} == {"keys", "values", "tokens", *recurrent}


@pytest.mark.transformers5
def test_a_checkpoint_that_also_sees_runs_its_text_model(tmp_path, caplog):
    text = tiny_model("gemma4_text")
    AutoConfig.for_model("gemma4", text_config=text.config.to_dict()).save_pretrained(tmp_path)
    tensors = {name.replace("model.", "model.language_model.", 1): x for name, x in text.state_dict().items()}
    del tensors["lm_head.weight"]
    idle = ("model.vision_tower.weight", "model.language_model.layers.3.self_attn.k_proj.weight")
    save_file(tensors | {name: torch.ones(2) for name in idle}, tmp_path / "model.safetensors")
    ours = NeuronModelForCausalLM.from_pretrained(tmp_path, tiny.neuron_config(), "eager")
    assert_same_logits(text, ours)
    assert "not used" not in caplog.text


def test_gemma_4_asks_for_transformers_5(tmp_path, monkeypatch):
    monkeypatch.setattr("nxd_generation.compat.TRANSFORMERS_5", False)
    (tmp_path / "config.json").write_text('{"model_type": "gemma4"}')
    with pytest.raises(ValueError, match="`gemma4` needs transformers 5"):
        NeuronModelForCausalLM.from_pretrained(tmp_path, backend="eager")


@pytest.mark.parametrize(("optimize_weight_layout", "copies"), [(None, 2), (False, 1)])
def test_a_chip_gets_a_copy_of_a_tied_head_unless_layouts_stay_as_they_are(optimize_weight_layout, copies):
    model = compile_as_for_a_chip(tiny_model("gemma2"), optimize_weight_layout=optimize_weight_layout)
    assert sum(len(weight) == tiny.VOCAB for weight in model.engine.runner.backend.model.parameters()) == copies
