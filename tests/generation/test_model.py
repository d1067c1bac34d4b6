import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from nxd_generation import NeuronModelForCausalLM, NxDGenerationMixin
from tests.tiny import answers, build_model, compile_model, make_prompts, neuron_config, reference, tiny_model

PROMPTS = make_prompts(7, 3)


@pytest.mark.parametrize("backend", ["eager", "cpu"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_from_model_leaves_the_original_usable_and_unchanged(family, backend):
    model = build_model(family).train()
    before = copy.deepcopy(model.state_dict()), model.config.to_dict(), repr(model)
    ours = compile_model(model, backend, torch_dtype="bfloat16", batch_size=2)
    answers(ours, PROMPTS, max_new_tokens=3)
    assert isinstance(ours, torch.nn.Module) and isinstance(ours, NxDGenerationMixin) and backend in repr(ours)
    torch.testing.assert_close(model.state_dict(), before[0], atol=0, rtol=0)
    assert (model.config.to_dict(), repr(model), model.training) == (*before[1:], True)
    assert reference(model.eval(), PROMPTS) == reference(tiny_model(family), PROMPTS)


def test_get_neuron_config_follows_the_checkpoint(tmp_path):
    build_model(max_position_embeddings=8192).half().save_pretrained(tmp_path)
    config = NeuronModelForCausalLM.get_neuron_config(tmp_path)
    assert (config.batch_size, config.sequence_length, config.torch_dtype) == (1, 4096, torch.float16)
    assert config.on_device_sampling and config.checkpoint_id == str(tmp_path)
    config = NeuronModelForCausalLM.get_neuron_config(tmp_path, batch_size=2, instance_type="inf2", max_topk=8)
    assert (config.batch_size, config.target, config.max_topk) == (2, "inf2", 8)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_sharded_checkpoint_exports_and_loads_its_weights_on_first_use(tmp_path, family):
    build_model(family).save_pretrained(tmp_path, max_shard_size="50KB")
    model = NeuronModelForCausalLM.export(tmp_path, neuron_config(), backend="eager")
    assert answers(model, PROMPTS) == reference(tiny_model(family), PROMPTS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "no weight `model.norm.weight`"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(3)}), r"has shape \(3,\)"),
    ],
)
def test_a_checkpoint_that_does_not_match_its_config_is_refused_before_compiling(tmp_path, damage, message):
    build_model().save_pretrained(tmp_path)
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    damage(weights)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        NeuronModelForCausalLM.export(tmp_path, neuron_config(), backend="eager")


def test_missing_models_and_stray_arguments_are_named(tmp_path):
    load = NeuronModelForCausalLM.from_pretrained
    for missing in (tmp_path / "nowhere", str(tmp_path / "nowhere")):
        with pytest.raises(FileNotFoundError, match="no folder .*nowhere"):
            load(missing, backend="eager")
    with pytest.raises(FileNotFoundError, match="no config.json"):
        load(tmp_path, backend="eager")
    tiny_model().config.save_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="Only safetensors"):
        load(tmp_path, backend="eager")
    with pytest.raises(TypeError, match="`batch_size` is not an argument.*NxDNeuronConfig"):
        load(tmp_path, backend="eager", batch_size=2)


def test_rounding_the_weights_is_said_aloud(caplog):
    compile_model(build_model().bfloat16(), torch_dtype="bfloat16")
    assert not caplog.records
    compile_model(tiny_model(), torch_dtype="bfloat16")
    assert "Rounding the weights to bfloat16" in caplog.text


def test_a_stored_head_outranks_a_config_that_says_tied(tmp_path):
    model = build_model()
    model.save_pretrained(tmp_path)
    model.config.tie_word_embeddings = True
    model.config.save_pretrained(tmp_path)
    ours = NeuronModelForCausalLM.from_pretrained(tmp_path, neuron_config(), "eager")
    assert answers(ours, PROMPTS) == reference(tiny_model(), PROMPTS)


def test_weights_that_the_config_has_no_place_for_are_named(tmp_path, caplog):
    model = build_model()
    model.config.num_hidden_layers = 1
    with pytest.raises(ValueError, match="does not describe: model.layers.1"):
        compile_model(model)
    model.save_pretrained(tmp_path)
    NeuronModelForCausalLM.from_pretrained(tmp_path, backend="eager")
    assert "not used: model.layers.1" in caplog.text


def test_a_model_changed_after_from_model_is_not_saved(tmp_path):
    model = build_model()
    ours = compile_model(model)
    model.lm_head.weight.mul_(2)
    with pytest.raises(ValueError, match="`lm_head.weight` has changed"):
        ours.save_pretrained(tmp_path)


@pytest.mark.parametrize("on_device_sampling", [True, False])
@pytest.mark.parametrize("backend", ["eager", "cpu"])
def test_nan_logits_raise_and_do_not_spoil_the_next_call(backend, on_device_sampling):
    model = build_model()
    model.model.embed_tokens.weight[300] = torch.inf
    ours = compile_model(model, backend, on_device_sampling=on_device_sampling, batch_size=2)
    for do_sample in (False, True):
        with pytest.raises(RuntimeError, match="logits are NaN"):
            answers(ours, [[5] * 20 + [300], [1]], do_sample=do_sample)
        assert answers(ours, PROMPTS, max_new_tokens=4) == reference(tiny_model(), PROMPTS, max_new_tokens=4)


def test_it_cannot_be_cast_moved_or_copied():
    model = compile_model(tiny_model())
    assert model.to("cpu").float() is model and model.dtype == torch.float32
    for change in (model.half, lambda: model.to("meta")):
        with pytest.raises(ValueError, match="cannot be moved or cast"):
            change()
    with pytest.raises(TypeError, match="save_pretrained"):
        copy.deepcopy(model)


@pytest.mark.parametrize("on_device_sampling", [True, False])
def test_torchs_default_dtype_does_not_matter(on_device_sampling):
    options = {"do_sample": True, "seed": 1, "top_p": 0.8, "repetition_penalty": 1.2}
    expected = answers(compile_model(tiny_model()), PROMPTS, **options)
    torch.set_default_dtype(torch.bfloat16)
    try:
        ours = answers(compile_model(tiny_model(), "cpu", on_device_sampling=on_device_sampling), PROMPTS, **options)
    finally:
        torch.set_default_dtype(torch.float32)
    assert ours == expected


@pytest.mark.parametrize("backend", ["eager", "cpu"])
def test_a_config_too_large_for_memory_is_refused_before_allocating(backend):
    with pytest.raises(ValueError, match="GiB for its cache.*Lower `batch_size`"):
        compile_model(tiny_model(), backend, batch_size=2**30)
