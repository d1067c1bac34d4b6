import sys

import pytest
from PIL import Image

from nxd_generation.loading.processor import read_processor
from nxd_generation.loading.tokenizer import read_tokenizer
from tests.processors import FAMILIES, save_processor


@pytest.mark.parametrize("name", FAMILIES)
def test_a_processor_reads_without_torchvision_and_can_be_saved_again(name, tmp_path):
    def inputs_from(folder):
        processor = read_processor(folder, read_tokenizer(folder))
        content = [{"type": "image"}, {"type": "text", "text": "What?"}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        return processor, processor(text=[text], images=[[Image.new("RGB", (40, 24), "red")]], return_tensors="pt")

    processor, inputs = inputs_from(save_processor(tmp_path, name))
    assert inputs["input_ids"][0].tolist().count(len(processor.tokenizer) - len(FAMILIES[name]["tokens"])) >= 1
    processor.save_pretrained(tmp_path / "again")
    _, again = inputs_from(tmp_path / "again")
    assert again["input_ids"].equal(inputs["input_ids"]) and again["pixel_values"].equal(inputs["pixel_values"])


@pytest.mark.parametrize("name", ["Qwen2VLProcessor", "Qwen3VLProcessor"])
def test_qwens_area_is_the_checkpoints_in_either_spelling(name, tmp_path):
    size = read_processor(tmp_path, read_tokenizer(save_processor(tmp_path, name))).image_processor.size
    assert (size["shortest_edge"], size["longest_edge"]) == (64, 4096)


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="processor.save_pretrained"):
        read_processor(tmp_path, None)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ImportError, match=r"nxd-generation\[images\]"):
        read_processor(tmp_path, None)
