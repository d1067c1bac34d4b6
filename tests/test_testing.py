import pytest

from nxd_generation import testing
from tests.tiny import compiled


def test_parity_passes_for_the_model_and_names_the_difference_for_another():
    testing.assert_parity(testing.tiny_model("mistral").bfloat16(), repetition_penalty=1.3)
    with pytest.raises(AssertionError, match="Prompt 0, padded on the left, gave .* transformers gives"):
        testing.assert_parity(testing.tiny_model(seed=1), compiled())
    with pytest.raises(ValueError, match="`family` must be one of llama"):
        testing.tiny_model("lama")
