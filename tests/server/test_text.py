import pytest
from hypothesis import given
from hypothesis import strategies as st

from nxd_generation.server.text import Detokenizer, TextStream
from tests.test_spelling import sentencepiece_tokenizer
from tests.tiny import tiny_tokenizer

WORDS = st.lists(st.sampled_from(["a", "b", "ab", " the", "世界", "🙂", "世"]), min_size=1).map("".join)


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece_tokenizer])
@given(WORDS, st.lists(WORDS, max_size=2), st.integers(1, 3))
def test_a_stream_is_the_text_up_to_the_first_stop_string(make, text, stops, stride):
    detokenizer, tokens = Detokenizer(make()), make().encode("x" + text, add_special_tokens=False)
    rule = detokenizer.stop_rule(stops, 0) or (lambda tokens: False)
    count = next((n for n in range(1, len(tokens)) if rule(tokens[:n])), len(tokens))
    stream = TextStream(detokenizer, stops, starts_text=True)
    parts = [stream.push(tokens[i : min(i + stride, count)], i + stride >= count) for i in range(0, count, stride)]
    written = make().decode(tokens[:count])
    assert "".join(parts) == written[: min((written.find(stop) for stop in stops if stop in written), default=None)]
    assert count == len(tokens) or not any(stop in make().decode(tokens[: count - 1]) for stop in stops)


def test_the_prompt_takes_no_part_in_a_stop_string():
    tokens = tiny_tokenizer().encode("xyz")
    assert [Detokenizer(tiny_tokenizer()).stop_rule(["yz"], length)(tokens) for length in (1, 2)] == [True, False]
