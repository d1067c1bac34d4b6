import json

import pytest
import torch
from safetensors.torch import save_file

from nxd_generation import Draft, Drafter, NeuronModelForCausalLM, NeuronModelForImageTextToText
from tests import tiny
from tests.tiny import as_for_a_chip, build_model, neuron_config, tiny_model
from tests.vision_models import (
    FAMILIES,
    IMAGE,
    Picture,
    assert_same_logits,
    compile_model,
    each_family,
    make_prompt,
    mixed_prompts,
    reference,
    run,
    transformers_inputs,
)


@pytest.mark.parametrize("backend", ["eager", "cpu"])
@pytest.mark.parametrize("family", each_family())
def test_every_family_equals_transformers_with_no_image_one_or_several(family, backend):
    """Its chunks are narrower than an image. Then each row takes a slot that another kind of row has used."""
    ours = compile_model(tiny_model(family), backend, prefill_buckets=[8], batch_buckets=[4])
    assert_same_logits(tiny_model(family), ours)
    assert_same_logits(tiny_model(family), ours, mixed_prompts(family)[::-1], side="right")


@pytest.mark.slow
@pytest.mark.parametrize("family", each_family())
def test_every_family_equals_transformers_in_the_form_that_a_chip_gets(family):
    with as_for_a_chip():
        ours = compile_model(tiny_model(family), prefill_buckets=[4, 24], cache_buckets=[32])
    assert_same_logits(tiny_model(family), ours)
    assert_same_logits(tiny_model(family), ours, mixed_prompts(family)[::-1])


@pytest.mark.slow
@pytest.mark.parametrize("family", each_family())
def test_every_family_survives_rejected_drafts_and_a_save(family, tmp_path):
    model, prompts = tiny_model(family), mixed_prompts(family)[1:]
    model.save_pretrained(tmp_path / "theirs")
    config = neuron_config(sequence_length=96, speculation_length=4)
    exported = NeuronModelForImageTextToText.export(tmp_path / "theirs", config, backend="eager")
    exported.save_pretrained(tmp_path / "ours")
    ours = NeuronModelForImageTextToText.from_pretrained(tmp_path / "ours", backend="eager", allow_compile=False)
    expected = reference(model, prompts, max_new_tokens=12)

    class HalfRight(Drafter):
        def propose(self, rows):
            return [Draft([(prompts[row.slot].tokens + expected[row.slot])[len(row.tokens)], 0, 0]) for row in rows]

    output = run(ours, family, prompts, max_new_tokens=12, drafter=HalfRight())
    assert output.answers == expected and 10 <= output.stats.accepted_tokens < output.stats.drafted_tokens

    text_only = NeuronModelForCausalLM.from_pretrained(tmp_path / "theirs", config, backend="eager")
    assert not any(graph.kind == "vision" for graph in text_only.engine.runner.graphs)
    assert_same_logits(model, text_only, mixed_prompts(family)[:1])


@pytest.mark.parametrize("family", each_family())
def test_tiny_models_notice_their_images(family):
    model = tiny_model(family)
    one, other = (make_prompt(family, Picture(seed), 3) for seed in (0, 3))
    assert one.tokens == other.tokens
    logits = [model(**transformers_inputs(model, prompt)).logits[0, -1] for prompt in (one, other)]
    assert (logits[0] - logits[1]).abs().max() > 0.05


@pytest.mark.parametrize(("family", "size"), [("gemma3", 20), ("idefics3", 30)])
def test_a_tile_may_have_a_margin_or_a_side_whose_fractions_round(family, size):
    """SigLIP at 384 pixels has both: 27 patches of 14, and 6 pixels that it does not read."""
    model = build_model(family, vision_config={"image_size": size, "vision_use_head": True})
    tokens = make_prompt(family, 2, [IMAGE] * (size // 6) ** 2, 2).tokens
    prompt = make_prompt(family, tokens)._replace(pixels=[torch.randn(1, 3, size, size)])
    assert_same_logits(model, compile_model(model), [prompt])


def test_qwens_published_layout_loads(tmp_path):
    """Its config has the text model's values at the top, and its weights have no `language_model` in their names."""
    model = build_model("qwen2_5_vl", tie_word_embeddings=True, text_config={"tie_word_embeddings": True})
    settings = FAMILIES["qwen2_5_vl"]
    values = settings["text_config"] | {name: x for name, x in settings.items() if name != "text_config"}
    values |= {"model_type": "qwen2_5_vl", "vocab_size": tiny.VOCAB, "image_token_id": IMAGE}
    values |= {"tie_word_embeddings": True, "sliding_window": 4, "use_sliding_window": False, "eos_token_id": None}
    (tmp_path / "config.json").write_text(json.dumps(values))
    weights = {name.replace("language_model.", "model."): x for name, x in model.model.state_dict().items()}
    save_file(weights, tmp_path / "model.safetensors")
    config = neuron_config(sequence_length=96)
    assert_same_logits(model, NeuronModelForImageTextToText.from_pretrained(tmp_path, config, "eager"))


def test_rotary_sections_written_by_transformers_5_are_read_by_either_release(tmp_path):
    model = tiny_model("qwen3_vl")
    model.save_pretrained(tmp_path)
    values = json.loads((tmp_path / "config.json").read_text())
    text = {name: x for name, x in values["text_config"].items() if not name.startswith("rope")}
    rope = FAMILIES["qwen3_vl"]["text_config"]["rope_scaling"] | {"rope_theta": 100.0}
    (tmp_path / "config.json").write_text(json.dumps(values | {"text_config": text | {"rope_parameters": rope}}))
    config = neuron_config(sequence_length=96)
    assert_same_logits(model, NeuronModelForImageTextToText.from_pretrained(tmp_path, config, "eager"))
