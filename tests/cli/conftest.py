import pytest

from tests.tiny import build_model, tiny_tokenizer


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    build_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
