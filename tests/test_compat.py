import json

from nxd_generation.loading.tokenizer import read_tokenizer
from tests.tiny import tiny_tokenizer


def test_named_tokens_as_transformers_5_writes_them_are_read_by_either_release(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    settings = json.loads(path.read_text()) | {
        "image_token": "ab",
        "model_specific_special_tokens": {"image_token": "ab"},
    }
    path.write_text(json.dumps(settings))
    assert read_tokenizer(tmp_path).image_token_id == tiny_tokenizer().convert_tokens_to_ids("ab")
