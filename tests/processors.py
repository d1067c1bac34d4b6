"""The files of a small processor for each vision family, with the family's own tokens and template."""

import json

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.tiny import tiny_tokenizer


def _template(picture, plain="{{ m.content }}"):
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + picture + "' }}{% endfor %}"
    content = "{% if m.content is string %}" + plain + "{% else %}" + parts + "{% endif %}"
    return "{% for m in messages %}{{ m.role }}: " + content + "\n{% endfor %}assistant: "


_QWEN = {
    "tokens": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "template": _template("<|vision_start|><|image_pad|><|vision_end|>"),
    "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64, "max_pixels": 4096},
}
FAMILIES = {
    "Idefics3Processor": {
        "tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
        "template": _template("<image>", plain=""),  # as first published, it drops a content that is no list
        "images": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        "processor": {"image_seq_len": 4},
    },
    "Gemma3Processor": {
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "template": _template("<start_of_image>"),
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        "processor": {"image_seq_length": 4},
    },
    "Qwen2VLProcessor": _QWEN,
    "Qwen2_5_VLProcessor": _QWEN,
    "Qwen3VLProcessor": _QWEN
    | {
        "images": {
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "patch_size": 4,
            "size": {"shortest_edge": 64, "longest_edge": 4096},
        }
    },
}
FAMILIES["SmolVLMProcessor"] = FAMILIES["Idefics3Processor"] | {
    "images": FAMILIES["Idefics3Processor"]["images"] | {"image_processor_type": "SmolVLMImageProcessor"}
}


def save_processor(folder, name):
    """In the layout of the published checkpoints."""
    family = FAMILIES[name]
    key = "extra_special_tokens" if isinstance(family["tokens"], dict) else "additional_special_tokens"
    backend = Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", **{key: family["tokens"]})
    tokenizer.save_pretrained(folder)
    files = {
        "preprocessor_config.json": family["images"] | {"processor_class": name},
        "chat_template.json": {"chat_template": family["template"]},
    }
    if "processor" in family:
        files["processor_config.json"] = family["processor"] | {"processor_class": name}
    for file, values in files.items():
        (folder / file).write_text(json.dumps(values))
    return folder
