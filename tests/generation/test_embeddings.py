import pytest
import torch

from tests.tiny import compiled, make_prompts, pad, tiny_model

PROMPTS = make_prompts(7, 2, 19)  # transformers 4.57 goes wrong on a single embedding


@pytest.mark.parametrize(("backend", "side"), [("eager", "left"), ("cpu", "right")])
@pytest.mark.parametrize("has_ids", [False, True])
def test_it_equals_transformers(backend, side, has_ids):
    model, (ids, mask) = (
        compiled(backend=backend, inputs_embeds=True, prefill_buckets=(8,)),
        pad(PROMPTS, side).values(),
    )
    embeds = 0.25 * torch.randn(*ids.shape, 48)
    for more in ({}, {"no_repeat_ngram_size": 2}):  # on the device, and on the host
        options = {"max_new_tokens": 12, "repetition_penalty": 0.4, "pad_token_id": 0} | more
        ours = model.generate(ids if has_ids else None, mask, inputs_embeds=embeds, **options)
        assert ours.shape == (3, 12 + 19 * has_ids)
        for row, kept in enumerate(mask.bool()):
            alone = {"inputs_embeds": embeds[row, kept][None], "attention_mask": mask[row, kept][None]}
            theirs = tiny_model().generate(ids[row, kept][None] if has_ids else None, **alone, **options)
            assert ours[row, -12:].equal(theirs[0, -12:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs_embeds": torch.zeros(1, 2, 47)}, r"shape \(batch, length, 48\)"),
        ({"inputs_embeds": torch.full((1, 2, 48), torch.nan)}, "NaN"),
        ({"input_ids": torch.ones(1, 3, dtype=torch.long)}, "the same batch and length"),
        ({"prompt_lookup_num_tokens": 2}, "with a draft"),
        ({"num_beams": 2}, "`num_beams`"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        compiled(inputs_embeds=True, prefill_buckets=(8,)).generate(
            **{"inputs_embeds": torch.zeros(1, 2, 48)} | options
        )
