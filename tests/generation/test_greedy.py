"""Greedy output equals transformers', whatever the padding, the neighbours and the buckets."""

import pytest
import torch

from tests.tiny import answers, compiled, make_prompts, pad, reference, run, tiny_model

BUCKETS = {"prefill_buckets": (4, 8), "cache_buckets": (16, 32), "batch_buckets": (1, 2)}
PROMPTS = make_prompts(1, 12, 5)


@pytest.mark.filterwarnings("ignore:The prompt and its budget")
@pytest.mark.parametrize("on_device_sampling", [True, False])
@pytest.mark.parametrize("backend", ["eager", "cpu"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_across_every_bucket_edge_and_into_the_last_slot(family, backend, on_device_sampling):
    model = compiled(family, backend, on_device_sampling=on_device_sampling, sequence_length=40, **BUCKETS)
    for side, lengths in [("left", (1, 4, 17, 39)), ("right", (5, 8, 16, 33)), ("left", (9, 32)), ("right", (15,))]:
        prompts = make_prompts(*lengths)
        output = run(model, prompts, side, max_new_tokens=99)
        assert output.answers == reference(tiny_model(family), prompts, max_length=40)
        assert set(output.finish_reasons) == {"length"}


@pytest.mark.parametrize("copies", [1, 2, 3, 4, 5])
def test_a_repeated_prompt_in_a_wider_graph(copies):
    ours = answers(compiled(batch_size=6, batch_buckets=(6,)), PROMPTS[1:2] * copies, max_new_tokens=10)
    assert ours == reference(tiny_model(), PROMPTS[1:2], max_new_tokens=10) * copies


@pytest.mark.parametrize("side", ["left", "right"])
def test_pads_do_not_count_towards_capacity_or_penalties(side):
    options = {"max_new_tokens": 20, "repetition_penalty": 5.0, "no_repeat_ngram_size": 1}
    expected = reference(tiny_model(), PROMPTS, **options)
    inputs = pad([*PROMPTS, [1] * 100], side, pad_id=expected[0][0])
    output = compiled().generate(inputs["input_ids"][:3], inputs["attention_mask"][:3], **options)
    assert output[:, :100].equal(inputs["input_ids"][:3]) and output[:, 100:].tolist() == expected


def test_the_mask_decides_the_side_row_by_row():
    input_ids = torch.tensor([[0, 0, 5, 6], [5, 6, 0, 0], [0, 5, 6, 0]])
    expected = reference(tiny_model(), [[5, 6]], max_new_tokens=6) * 3
    for mask in (input_ids != 0, None):
        assert compiled().generate(input_ids, mask, pad_token_id=0, max_new_tokens=6)[:, 4:].tolist() == expected


def test_without_a_mask_a_pad_that_is_also_eos_is_text():
    output = compiled().generate(torch.tensor([[9, 9, 5, 9]]), pad_token_id=9, eos_token_id=9, max_new_tokens=6)
    assert output[:, 4:].tolist() == reference(tiny_model(), [[9, 9, 5, 9]], eos_token_id=9, max_new_tokens=6)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pad_equal_to_eos_with_a_mask(side):
    eos = reference(tiny_model(), PROMPTS, max_new_tokens=3)[2][2]
    output = compiled().generate(**pad(PROMPTS, side, pad_id=eos), eos_token_id=eos, max_new_tokens=9)
    expected = reference(tiny_model(), PROMPTS, eos_token_id=eos, max_new_tokens=9)
    assert output[:, 12:].tolist() == [row + [eos] * (9 - len(row)) for row in expected]


def test_with_no_prompt_it_starts_from_bos():
    assert compiled().generate(bos_token_id=7, max_new_tokens=5).tolist() == [
        [7, *reference(tiny_model(), [[7]], max_new_tokens=5)[0]]
    ]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_arithmetic_stays_close(dtype):
    ours = run(compiled(torch_dtype=dtype), PROMPTS[1:2], max_new_tokens=1, output_logits=True).logits[0]
    expected = tiny_model()(torch.tensor(PROMPTS[1:2])).logits[:, -1]
    assert ours.dtype == torch.float32 and 0 < (ours - expected).abs().max() < 0.1 * expected.abs().max()
