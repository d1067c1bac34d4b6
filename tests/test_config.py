import dataclasses
import json

import pytest
import torch

from nxd_generation import NxDNeuronConfig


def test_defaults_are_optimum_neurons():
    config = NxDNeuronConfig()
    assert (config.batch_size, config.sequence_length, config.speculation_length, config.max_topk) == (1, 128, 0, 256)
    assert (config.max_batch_size, config.max_context_length, config.tp_degree) == (1, 128, 1)
    assert config.torch_dtype == torch.bfloat16
    assert not (config.on_device_sampling or config.continuous_batching or config.output_logits or config.target)


def test_fields_that_follow_others_keep_following():
    config = dataclasses.replace(NxDNeuronConfig(), batch_size=3, sequence_length=64)
    assert (config.max_batch_size, config.max_context_length) == (3, 64)
    assert dataclasses.replace(NxDNeuronConfig(max_context_length=9), sequence_length=64).max_context_length == 9


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch_size", 0),
        ("batch_size", "2"),
        ("sequence_length", 1.5),
        ("max_context_length", 129),
        ("torch_dtype", "int8"),
        ("padding_side", "both"),
        ("target", "tpu"),
        ("on_device_sampling", "yes"),
        ("speculation_length", 1),
        ("max_topk", 0),
        ("prefill_buckets", [256]),
        ("cache_buckets", []),
        ("batch_buckets", 2),
        ("pp_degree", 2),
        ("ep_degree", 2),
        ("fused_qkv", True),
        ("max_batch_size", 4),
        ("n_active_tokens", 5),
        ("capacity_factor", 1.0),
        ("glu_mlp", False),
        ("start_rank_id", 2),
        ("local_ranks_size", 2),
    ],
)
def test_impossible_or_unused_settings_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        NxDNeuronConfig(**{name: value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_round_trip_however_an_editor_saved_it(tmp_path, encoding):
    config = NxDNeuronConfig(batch_size=2, torch_dtype="fp16", prefill_buckets=[64, 8])
    config.save_pretrained(tmp_path)
    path = tmp_path / "neuron_config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert NxDNeuronConfig.from_pretrained(tmp_path) == config
    assert config.prefill_buckets == (8, 64)


def test_a_misspelt_key_gets_a_suggestion(tmp_path):
    (tmp_path / "neuron_config.json").write_text(json.dumps({"batchsize": 2}))
    with pytest.raises(ValueError, match="neuron_config.json.*batchsize.*Did you mean `batch_size`"):
        NxDNeuronConfig.from_pretrained(tmp_path)
