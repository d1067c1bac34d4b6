import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from nxd_generation.spelling import spelling_of
from tests.tiny import tiny_tokenizer


@functools.cache
def sentencepiece_tokenizer():
    """As Llama 2's: a start token, a space put in front, and bytes for whatever else there is."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("a", "t"), ("▁", "c"), ("世", "界"), ("e", "r")]
    tokens = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theacrsu世界", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "unk_token": "<unk>", "additional_special_tokens": ["<|im_start|>", "<|im_end|>"]}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


@pytest.mark.parametrize("tokenizer", [tiny_tokenizer, sentencepiece_tokenizer])
@given(
    st.lists(st.binary(max_size=3) | st.sampled_from([" the", "  ", "世界", "🙂", "<s>", "▁", "ab"]).map(str.encode))
)
def test_any_bytes_come_back_as_they_were(tokenizer, parts):
    spelling, data = spelling_of(tokenizer()), b"".join(parts)
    tokens = spelling.encode(data)
    assert spelling.spell([token for token, _ in tokens]) == data and sum(size for _, size in tokens) == len(data)


def test_tokens_are_the_tokenizers_own_without_what_it_puts_in_front():
    tokenizer = sentencepiece_tokenizer()
    spelling = spelling_of(tokenizer)
    tokens = [token for token, _ in spelling.encode("the cat 世界".encode())]
    assert tokenizer.convert_ids_to_tokens(tokens) == ["t", "he", "▁c", "at", "▁", "世界"]
    assert (spelling.start, spelling_of(tiny_tokenizer()).start) == ([1], [])


def test_tokens_that_the_model_lacks_are_spelt_out():
    tokenizer, data = sentencepiece_tokenizer(), b" the<|im_end|>"
    spelling = spelling_of(tokenizer, tokenizer.convert_tokens_to_ids("<|im_start|>"))
    tokens = [token for token, _ in spelling.encode(data)]
    assert max(tokens) < spelling.size and spelling.spell(tokens) == data
