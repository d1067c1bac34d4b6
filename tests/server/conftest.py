import pytest

from tests.servers import in_process
from tests.tiny import build_model, tiny_tokenizer


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The tiny Llama. Its pad is its EOS."""
    path, model = tmp_path_factory.mktemp("checkpoint"), build_model()
    model.generation_config.eos_token_id = 0
    model.save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def server(folder, tmp_path_factory):
    flags = (
        "--batch_size",
        4,
        "--prefill_buckets",
        16,
        "--prefill_budget",
        16,
        "--max_body_bytes",
        20000,
        "--backend",
        "cpu",
    )
    with in_process(tmp_path_factory.mktemp("server") / "log", folder, *flags) as running:
        yield running
