import dataclasses
import functools

import peft
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

from nxd_generation import NeuronModelForCausalLM, NeuronModelForImageTextToText
from tests.drafts import NO_GATE, counts
from tests.tiny import build_model, neuron_config, tiny_model
from tests.vision_models import (
    IMAGE,
    OPTIONS,
    Picture,
    assert_same_logits,
    compile_model,
    inputs_of,
    make_prompt,
    mixed_prompts,
    reference,
    run,
    transformers_inputs,
)

ASK = "Which colours do you see?"
KINDS = ["idefics3", "gemma3", "qwen3_vl"]  # tiles; images that see both ways; rotary axes and deep features


@functools.cache
def compiled(family):
    return compile_model(tiny_model(family), prefill_buckets=[8], speculation_length=4, max_num_images=3)


@functools.cache
def text_model(family):
    return compile_model(tiny_model(family), max_num_images=0)


@pytest.mark.parametrize("family", KINDS)
def test_reuse_stops_at_the_first_image_that_differs(family):
    model, ours = tiny_model(family), compiled(family)
    ours.engine.forget_slots()
    first = make_prompt(family, 9, Picture(0), 10, Picture(1), 4)
    other_second = make_prompt(family, 9, Picture(0), 10, Picture(4), 4)
    other_first = make_prompt(family, 9, Picture(3), 10, Picture(1), 4)
    assert first.tokens == other_second.tokens == other_first.tokens
    starts = [at for at, token in enumerate(first.tokens) if token == IMAGE != first.tokens[at - 1]]
    # Gemma's ring cannot go back as far as an earlier image.
    back = [0, 0] if family == "gemma3" else starts
    for prompt, reused in ((first, 0), (first, len(first.tokens) - 1), (other_second, None), (other_first, back[0])):
        stats = assert_same_logits(model, ours, [prompt], prefix_reuse=True, max_new_tokens=2).stats
        assert stats.reused_positions == (starts[1] if reused is None else reused)
        assert (stats.encoder_positions == 0) == (reused == len(first.tokens) - 1)


@pytest.mark.filterwarnings("ignore:`input_ids` hold image tokens")
def test_an_image_is_not_reused_for_its_bare_tokens_nor_they_for_it():
    ours, prompt = compiled("idefics3"), make_prompt("idefics3", 9, Picture(0), 4)
    ours.engine.forget_slots()
    run(ours, "idefics3", [prompt], max_new_tokens=1, prefix_reuse=True)
    assert run(ours, "idefics3", [prompt._replace(pixels=[])], prefix_reuse=True).stats.reused_positions == 10
    ours.engine.forget_slots()
    run(ours, "idefics3", [prompt._replace(pixels=[])], max_new_tokens=1, prefix_reuse=True)
    assert assert_same_logits(tiny_model("idefics3"), ours, [prompt], prefix_reuse=True).stats.reused_positions == 10


@pytest.mark.parametrize("family", KINDS)
def test_beams_and_samples_start_from_one_pass_of_the_tower(family):
    prompt = mixed_prompts(family)[1]
    one = run(compiled(family), family, [prompt], max_new_tokens=1).stats.encoder_positions
    beams = run(compiled(family), family, [prompt], max_new_tokens=5, num_beams=3)
    assert beams.answers == reference(tiny_model(family), [prompt], max_new_tokens=5, num_beams=3)
    samples = run(compiled(family), family, [prompt], max_new_tokens=5, do_sample=True, top_k=1, num_return_sequences=3)
    assert samples.answers == reference(tiny_model(family), [prompt], max_new_tokens=5) * 3
    assert beams.stats.encoder_positions == samples.stats.encoder_positions == one > 0


@pytest.mark.parametrize("family", KINDS)
def test_a_draft_that_sees_the_images_is_always_right_and_one_that_does_not_is_lossless(family):
    model, prompts = tiny_model(family), mixed_prompts(family)[1:]
    options = {"max_new_tokens": 9, **NO_GATE}
    seeing = run(compiled(family), family, prompts, assistant_model=model, **options)
    blind = run(compiled(family), family, prompts, assistant_model=text_model(family), **options)
    assert seeing.answers == blind.answers == reference(model, prompts, max_new_tokens=9)
    assert seeing.stats.accepted_tokens == seeing.stats.drafted_tokens == 12
    assert blind.stats.accepted_tokens < blind.stats.drafted_tokens


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
def test_fused_drafts_and_async_mode_follow_an_image(family):
    model, prompts = tiny_model(family), mixed_prompts(family)
    expected = reference(model, prompts, max_new_tokens=9)
    fused = run(compile_model(model, draft=model, speculation_length=4), family, prompts, max_new_tokens=9, **NO_GATE)
    blind = run(compiled(family), family, prompts, assistant_model=text_model(family), max_new_tokens=9, **NO_GATE)
    assert fused.answers == expected and fused.stats.accepted_tokens == blind.stats.accepted_tokens > 0
    early = compile_model(model, speculation_length=3, assistant_early_exit=1)
    output = run(early, family, prompts, max_new_tokens=9, assistant_early_exit=1, **NO_GATE)
    assert output.answers == expected and counts(output)[0] > 0
    assert run(compile_model(model, async_mode=True), family, prompts, max_new_tokens=9).answers == expected


@pytest.mark.parametrize("family", ["gemma3", "qwen2_vl"])
def test_hidden_states_and_attentions_equal_transformers(family):
    model, prompt = tiny_model(family), mixed_prompts(family)[1]
    wanted = {"output_hidden_states": True, "output_attentions": True}
    ours = run(compile_model(model, prefill_buckets=[8], **wanted), family, [prompt], max_new_tokens=1, **wanted)
    theirs = model(**transformers_inputs(model, prompt), **wanted)
    torch.testing.assert_close(ours.hidden_states[0], theirs.hidden_states, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(ours.attentions[0], theirs.attentions, atol=1e-4, rtol=1e-3)


def test_gemmas_images_see_both_ways_after_the_ring_has_wrapped():
    prompts = [make_prompt("gemma3", 27, Picture(0), 20, Picture(1), Picture(2), 2)]
    for backend in ("eager", "cpu"):
        ours = compile_model(tiny_model("gemma3"), backend, batch_size=1, prefill_buckets=[16])
        assert_same_logits(tiny_model("gemma3"), ours, prompts)


def test_a_gemma_whose_window_is_shorter_than_an_image_takes_only_text():
    model = build_model("gemma3", text_config={"sliding_window": 8})
    ours = compile_model(model)
    assert_same_logits(model, ours, mixed_prompts("gemma3")[:1])
    with pytest.raises(ValueError, match="`sliding_window` is shorter than an image"):
        run(ours, "gemma3", mixed_prompts("gemma3"))


def adapted(family, targets):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(build_model(family), config).eval().requires_grad_(False)


@pytest.mark.parametrize(("family", "targets"), [("idefics3", ["q_proj", "proj"]), ("qwen2_5_vl", ["qkv", "v_proj"])])
def test_an_adapter_is_merged_into_the_tower_too_and_is_refused_for_images_if_swapped_in(family, targets, tmp_path):
    tuned = adapted(family, targets)
    tuned.save_pretrained(tmp_path)
    merged = compile_model(tuned)
    swapped = compile_model(tiny_model(family), max_loras=1)
    swapped.load_adapter(tmp_path, adapter_name="tuned")
    expected = tuned.merge_and_unload()
    assert_same_logits(expected, merged)
    assert_same_logits(expected, swapped, mixed_prompts(family)[:1], adapter_names="tuned")
    with pytest.raises(ValueError, match="changes the vision tower too.*Merge it"):
        run(swapped, family, mixed_prompts(family), adapter_names="tuned")


def test_an_adapter_of_the_text_model_is_swapped_in_for_images(tmp_path):
    tuned = adapted("idefics3", ["gate_proj"])
    tuned.save_pretrained(tmp_path)
    swapped = compile_model(tiny_model("idefics3"), max_loras=1)
    swapped.load_adapter(tmp_path, adapter_name="tuned")
    assert_same_logits(tuned.merge_and_unload(), swapped, adapter_names="tuned")


def changed(family, **changes):
    inputs = inputs_of(family, mixed_prompts(family)[1:2])
    return inputs | {name: change(inputs.get(name)) for name, change in changes.items()}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("idefics3", {"input_ids": lambda x: x[:, :8], "attention_mask": lambda x: x[:, :8]}, "4 image tokens.*fill 9"),
        ("idefics3", {"input_ids": lambda x: x.roll(3, 1)}, "must end with text"),
        ("idefics3", {"input_ids": lambda x: x.roll(5, 1)}, "do not lie together"),
        ("idefics3", {"pixel_values": lambda x: x[..., :12]}, r"tiles of shape \(3, 18, 18\)"),
        ("idefics3", {"pixel_values": lambda x: x * torch.nan}, "NaN"),
        ("idefics3", {"pixel_values": lambda x: x.tolist()}, "return_tensors"),
        ("idefics3", {"pixel_attention_mask": lambda _: torch.eye(18)[None, None]}, "hides a part of a tile"),
        ("idefics3", {"inputs_embeds": lambda _: torch.ones(1, 2, 48)}, "cannot be used with `inputs_embeds`"),
        ("qwen3_vl", {"image_grid_thw": lambda _: None}, "needs an `image_grid_thw`"),
        ("qwen3_vl", {"image_grid_thw": lambda _: torch.tensor([[1, 5, 12]])}, "does not fit"),
        ("qwen3_vl", {"image_grid_thw": lambda _: torch.tensor([[3, 2, 10]])}, "video is not supported"),
        ("qwen3_vl", {"pixel_values_videos": lambda _: torch.ones(1)}, "is video"),
    ],
)
def test_bad_inputs_are_refused_by_name(family, changes, message):
    with pytest.raises(ValueError, match=message):
        compiled(family).generate(**changed(family, **changes), **OPTIONS)


def test_limits_name_their_setting():
    with pytest.raises(ValueError, match="4 images, and `max_num_images` is 3"):
        run(compiled("qwen3_vl"), "qwen3_vl", [make_prompt("qwen3_vl", *[Picture(1)] * 4)])
    small = compile_model(tiny_model("qwen3_vl"), vision_buckets=[8, 32])
    assert_same_logits(tiny_model("qwen3_vl"), small, [make_prompt("qwen3_vl", Picture(1))])
    with pytest.raises(ValueError, match="60 patches.*holds 32.*`max_pixels=128`"):
        run(small, "qwen3_vl", mixed_prompts("qwen3_vl"))
    with pytest.warns(UserWarning, match="no `pixel_values`"):
        small.generate(torch.tensor([[1, IMAGE, 2]]), max_new_tokens=1)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("idefics3", {"vision_buckets": [36]}, "tiles all have one size"),
        ("qwen2_vl", {"vision_buckets": [30]}, "multiple of 4"),
        ("llama", {}, "Use NeuronModelForCausalLM"),
    ],
)
def test_bad_settings_are_refused_by_name(family, fields, message):
    with pytest.raises(ValueError, match=message):
        compile_model(tiny_model(family), **fields)


def test_without_its_tower_a_model_costs_and_takes_what_its_text_model_does(tmp_path, caplog):
    model = tiny_model("gemma3")
    model.save_pretrained(tmp_path)
    config = neuron_config(sequence_length=96)
    text_only = NeuronModelForCausalLM.from_pretrained(tmp_path, config, "eager")
    with pytest.raises(ValueError, match="`pixel_values`.*NeuronModelForImageTextToText"):
        run(text_only, "gemma3", mixed_prompts("gemma3"))
    with pytest.raises(ValueError, match="`max_num_images` needs a vision tower"):
        NeuronModelForCausalLM.from_model(model, dataclasses.replace(config, max_num_images=2), "eager")

    turned_off = text_model("gemma3")
    weights = load_file(tmp_path / "model.safetensors")
    save_file({name: x.clone() for name, x in weights.items() if "tower" not in name}, tmp_path / "stripped")
    (tmp_path / "stripped").replace(tmp_path / "model.safetensors")
    stripped = NeuronModelForImageTextToText.from_pretrained(tmp_path, config, "eager")
    assert "no weights for its vision tower" in caplog.text
    for ours in (turned_off, stripped):
        assert ours.engine.runner.graphs == text_only.engine.runner.graphs
        assert ours.engine.runner.weight_bytes() == text_only.engine.runner.weight_bytes()
        with pytest.raises(ValueError, match="compiled without a vision tower"):
            run(ours, "gemma3", mixed_prompts("gemma3"))


def test_a_saved_model_keeps_its_tower_in_either_class(tmp_path):
    compiled("gemma3").save_pretrained(tmp_path)
    ours = NeuronModelForCausalLM.from_pretrained(tmp_path, backend="eager", allow_compile=False)
    assert_same_logits(tiny_model("gemma3"), ours, mixed_prompts("gemma3")[:1])
    ours.save_pretrained(tmp_path)
    assert_same_logits(tiny_model("gemma3"), NeuronModelForImageTextToText.from_pretrained(tmp_path, backend="eager"))


@pytest.mark.checkpoint
def test_smolvlm_gives_transformers_tokens_on_drawn_pictures_and_serves_a_pipeline():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config = NeuronModelForImageTextToText.get_neuron_config(
        name, batch_size=3, prefill_buckets=[64], batch_buckets=[3]
    )
    ours = NeuronModelForImageTextToText.from_pretrained(name, config, "cpu")
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    pictures = [[drawn("ellipse", "red")], [], [drawn("rectangle", "blue"), drawn("ellipse", "green")]]
    chats = [
        [{"role": "user", "content": [*({"type": "image", "image": x} for x in own), {"type": "text", "text": ASK}]}]
        for own in pictures
    ]
    texts = [processor.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]

    inputs = processor(text=texts, images=pictures, padding=True, return_tensors="pt")
    answers = ours.generate(**inputs, max_new_tokens=12, pad_token_id=-1)[:, inputs.input_ids.shape[1] :]
    for text, own, answer in zip(texts, pictures, answers, strict=True):
        alone = processor(text=text, images=own or None, return_tensors="pt")
        expected = theirs.generate(**alone, max_new_tokens=12)[0, alone.input_ids.shape[1] :]
        assert answer[answer >= 0].tolist() == expected.tolist()

    pipeline = transformers.pipeline("image-text-to-text", model=ours, processor=processor, device="cpu")
    assert "red" in pipeline(text=chats[0], max_new_tokens=12, return_full_text=False)[0]["generated_text"].lower()


def drawn(shape, colour):
    picture = Image.new("RGB", (640, 480), "white")
    getattr(ImageDraw.Draw(picture), shape)((170, 90, 470, 390), fill=colour)
    return picture
