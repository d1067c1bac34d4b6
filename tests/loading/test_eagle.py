import json
import os
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nxd_generation import NeuronModelForCausalLM
from nxd_generation.loading.eagle import read_head_config
from nxd_generation.loading.sources import MemorySource
from nxd_generation.planning.footprint import Footprint
from tests.drafters.cases import record_drafts
from tests.drafts import NO_GATE, SHAPES, counts, fuse
from tests.eagle import (
    DRAFT_VOCAB,
    HEAD_DIM,
    THETA,
    assert_drafts_match,
    predictable_folder,
    predictable_pair,
    random_head,
)
from tests.loading.folders import load
from tests.servers import in_thread
from tests.tiny import (
    VOCAB,
    build_model,
    compile_model,
    make_prompts,
    neuron_config,
    reference,
    run,
    tiny_model,
    tiny_tokenizer,
)

PROMPTS = make_prompts(7, 19)
TARGET, HEAD = predictable_pair()
LAYERS = "eagle_aux_hidden_state_layer_ids"
SPECULATORS = {"speculators_model_type": "eagle3", "transformer_layer_config": HEAD.config}


def drafted(model):
    output = run(model, PROMPTS, max_new_tokens=10, **NO_GATE)
    assert output.stats.accepted_tokens
    return output.answers, counts(output)


@pytest.fixture(scope="module")
def expected():
    return drafted(fuse(TARGET, predictable_folder()))


def test_a_pickled_head_comes_from_the_hub(hub, tmp_path, expected):
    folder = HEAD.save(tmp_path / "head")
    torch.save(HEAD.weights, folder / "pytorch_model.bin")
    assert drafted(fuse(TARGET, hub.publish("team/both", folder))) == expected
    assert "pytorch_model.bin" not in hub.downloads
    (folder / "model.safetensors").unlink()
    assert drafted(fuse(TARGET, hub.publish("team/pickled", folder))) == expected


def test_no_code_in_a_pickle_runs(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (HEAD.save(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="holds no model.safetensors or pytorch_model.bin"):
        fuse(TARGET, tmp_path)
    for contents in ({"fc.weight": Code()}, {"module": HEAD.weights}):
        torch.save(contents, tmp_path / "pytorch_model.bin")
        with pytest.raises(ValueError, match="is damaged, or holds more than named tensors"):
            fuse(TARGET, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("outer", "nested", "inputs"),
    [(None, [1, 17, 32], [2, 18, 33]), (None, [24, 30, 36], [24, 30, 36]), ([1, 3, 6], [1, 17, 32], [1, 3, 6])],
)
def test_layers_in_eagle_config_that_start_at_1_are_outputs(tmp_path, outer, nested, inputs):
    (tmp_path / "config.json").write_text(json.dumps(HEAD.config | {LAYERS: outer, "eagle_config": {LAYERS: nested}}))
    read_head_config(tmp_path).save_pretrained(tmp_path / "saved")
    assert [getattr(read_head_config(each), LAYERS) for each in (tmp_path, tmp_path / "saved")] == [inputs] * 2


@pytest.mark.any_stack
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_without_an_output_layer_scores_with_the_targets(tmp_path, monkeypatch, is_tied):
    target = build_model(num_hidden_layers=3, tie_word_embeddings=is_tied)
    head = random_head(target, draft_vocab=VOCAB, layers=(2, 3))
    fields = {"draft_vocab_size": None, LAYERS: None, "eagle_config": {LAYERS: [1, 2]}}
    published = head.changed(dict.fromkeys(["lm_head.weight", "d2t", "t2d"]), **fields).save(tmp_path / "head")
    target.save_pretrained(tmp_path / "target")
    model = NeuronModelForCausalLM.from_pretrained(
        tmp_path / "target", neuron_config(**SHAPES), "eager", draft_model=published
    )
    model.save_pretrained(tmp_path / "saved")
    seen = record_drafts(monkeypatch)
    for each in (model, load(tmp_path / "saved")):
        run(each, PROMPTS[:1], max_new_tokens=5, **NO_GATE)
    assert_drafts_match(target, head.changed({"lm_head.weight": target.lm_head.weight}), seen)


@pytest.mark.any_stack
@pytest.mark.parametrize(
    "fields",
    [
        {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": THETA, "mrope_interleaved": True}},
        {"pad_token_id": VOCAB + 1, "quantization_config": None, "sliding_window": 2, "use_sliding_window": False},
    ],
)
def test_fields_that_mean_nothing_for_its_drafts_are_passed_over(tmp_path, expected, fields):
    assert drafted(fuse(TARGET, HEAD.changed(**fields).save(tmp_path))) == expected


@pytest.mark.parametrize(
    ("scale", "fields"),
    [(1, {}), (2, {"draft_quantization": "int8"}), (1, {"draft_quantization": "int4"}), (1, {"quantization": "int8"})],
)
def test_it_is_saved_with_the_model_without_a_second_copy_of_the_table(tmp_path, scale, fields):
    head = HEAD.changed({"embed_tokens.weight": scale * TARGET.get_input_embeddings().weight}).save(tmp_path / "head")
    model = fuse(TARGET, head, **fields)
    before = drafted(model)
    assert "quantization" in fields or before[0] == reference(TARGET, PROMPTS, max_new_tokens=10)
    model.save_pretrained(tmp_path / "saved")
    shutil.rmtree(head)
    load(tmp_path / "saved").save_pretrained(tmp_path / "saved")
    assert drafted(load(tmp_path / "saved")) == before
    assert (b"embed_tokens" in (tmp_path / "saved/draft/model.safetensors").read_bytes()) == (scale != 1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"target_hidden_size": 32}, "another target: it expects a hidden size of 32"),
        ({"vocab_size": 300}, "another target: it expects a vocabulary of 300"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 4]}, r"layers \[0, 1, 4\].*a target of 3 layers"),
        ({"eagle_aux_hidden_state_layer_ids": None}, r"layers \[2, 1, 0\].*a target of 3 layers"),
        ({"eagle_aux_hidden_state_layer_ids": "2"}, "`eagle_aux_hidden_state_layer_ids` in .* cannot be '2'"),
        ({"fc_norm": "no"}, "`fc_norm` in .* cannot be 'no'"),
        ({"draft_vocab_size": 400}, "larger than `vocab_size`"),
        ({"num_hidden_layers": 2}, "`num_hidden_layers` other than 1"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "`use_aux_hidden_state` off"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "`layer_types` for several layers"),
        ({"partial_rotary_factor": 0.25}, "`partial_rotary_factor`"),
        ({"rope_parameters": {"sliding_attention": {}}}, "`rope_parameters` by type of layer"),
        ({"quantization_config": {"quant_method": "fp8"}}, "`quantization_config`"),
        (SPECULATORS | {"speculators_model_type": "dflash"}, "of the type `dflash`. Only `eagle3`"),
        (SPECULATORS | {"transformer_layer_config": HEAD.config | {"model_type": "gemma2"}}, "a `gemma2` layer"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_before_any_weight_is_read(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(HEAD.config | config))
    with pytest.raises(ValueError, match=message):
        fuse(TARGET, tmp_path)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"d2t": None}, "has no weight `d2t`"),
        ({"lm_head.weight": None}, "has no weight `lm_head.weight`"),
        ({"d2t": HEAD.weights["t2d"].nonzero()[:, 0]}, "the target's id less the head's"),
        ({"t2d": HEAD.weights["t2d"].roll(1)}, "those that `t2d` marks"),
        ({"fc.weight": torch.zeros(48, 96)}, r"`model.fc.weight` has shape \(48, 96\)"),
        ({"fc.weight": torch.zeros(48, 144, dtype=torch.int8)}, "is quantised to int8"),
        ({"input_norm.weight": torch.ones(144)}, "does not describe: model.input_norm.weight"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, weights, message):
    with pytest.raises(ValueError, match=message):
        fuse(TARGET, HEAD.changed(weights).save(tmp_path))


def test_a_head_is_only_a_draft_model(command, checkpoint):
    message = "is an EAGLE-3 head, which .* cannot run apart from it. Pass its name or folder as `draft_model`"
    in_memory = AutoModelForCausalLM.from_config(AutoConfig.for_model(**HEAD.config))
    for mistake in (
        lambda: load(predictable_folder()),
        lambda: NeuronModelForCausalLM.get_neuron_config(predictable_folder()),
        lambda: fuse(TARGET, in_memory),
        lambda: run(compile_model(TARGET, **SHAPES), PROMPTS, assistant_model=in_memory),
    ):
        with pytest.raises(ValueError, match=message):
            mistake()
    status, _, error = command("generate", checkpoint, "-p", "hi", "--assistant_model", predictable_folder())
    assert status == 2 and "is an EAGLE-3 head" in error


def test_a_plan_counts_its_weights_and_state_from_its_config(tmp_path):
    head, config = random_head(tiny_model()), neuron_config(**SHAPES)
    (tmp_path / "config.json").write_text(json.dumps(head.config))
    alone, fused = (Footprint(MemorySource(tiny_model()).with_draft(each).outline(config)) for each in (None, tmp_path))
    weights = sum(each.numel() for name, each in head.weights.items() if name.endswith("weight"))
    assert len(head.weights["lm_head.weight"]) == DRAFT_VOCAB
    assert fused.weight_bytes - alone.weight_bytes == 4 * (weights + VOCAB + HEAD_DIM // 2)  # the map, the frequencies
    assert fused.slot_bytes - alone.slot_bytes == 4 * (64 + 32) * (48 + 2 * 2 * HEAD_DIM)


@pytest.mark.slow
@pytest.mark.any_stack
def test_the_commands_and_the_server_take_it(command, tmp_path):
    TARGET.save_pretrained(tmp_path / "target")
    tiny_tokenizer().save_pretrained(tmp_path / "target")
    fused, eager = (tmp_path / "target", "--draft_model", predictable_folder()), ("--backend", "eager")
    assert command("plan", *fused)[0] == 0
    assert command("export", *fused[:1], tmp_path / "saved", *fused[1:], "--sequence_length", 160, *eager)[0] == 0
    assert command("verify", *fused, "--sequence_length", 32, *eager)[0] == 0
    flags = ("--assistant_confidence_threshold", 0, "--new_tokens", 8, "--runs", 1, "--json", *eager)
    assert json.loads(command("bench", tmp_path / "saved", *flags)[1])["tokens_a_round"] > 1.2

    with in_thread(load(tmp_path / "saved"), NO_GATE) as server:
        text = server.complete(PROMPTS[0], max_tokens=10, temperature=0).choices[0].text
        assert server.metric("accepted_tokens_total") > 0
    assert text == tiny_tokenizer().decode(reference(TARGET, PROMPTS[:1], max_new_tokens=10)[0])


@pytest.mark.xla
def test_neurons_saved_graphs_serve_a_head_with_its_own_table(machine, tmp_path):
    machine.install_sdk().plug_in()
    head = HEAD.changed({"embed_tokens.weight": 2 * TARGET.get_input_embeddings().weight}).save(tmp_path / "head")
    shapes = {"batch_size": 2, "sequence_length": 32, "draft_quantization": "int8"}
    fuse(TARGET, head, "neuron", tp_degree=2, **shapes).save_pretrained(tmp_path / "saved")
    model = NeuronModelForCausalLM.from_pretrained(tmp_path / "saved", backend="neuron", allow_compile=False)
    assert drafted(model) == drafted(fuse(TARGET, head, **shapes))
