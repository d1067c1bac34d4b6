"""The files of a small processor for each vision family, with its own tokens and template, and a model to fit."""

import json

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from nxd_generation.loading.tokenizer import read_tokenizer
from tests.tiny import build_model, tiny_tokenizer


def _template(picture, plain="{{ m.content }}"):
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + picture + "' }}{% endfor %}"
    content = "{% if m.content is string %}" + plain + "{% else %}" + parts + "{% endif %}"
    return "{% for m in messages %}{{ m.role }}: " + content + "{% endfor %}assistant: "


_GRID = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_QWEN = {
    "tokens": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "template": _template("<|vision_start|><|image_pad|><|vision_end|>"),
    "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2, "min_pixels": 64, "max_pixels": 4096},
}
FAMILIES = {
    "Idefics3Processor": {
        "tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *_GRID],
        "template": _template("<image>", plain=""),  # as first published, it drops a content that is no list
        "images": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 36},
            "max_image_size": {"longest_edge": 18},
        },
        "processor": {"image_seq_len": 9},
    },
    "Gemma3Processor": {
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "template": _template("<start_of_image>"),
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 18, "width": 18}},
        "processor": {"image_seq_length": 9},
    },
    "Qwen2VLProcessor": _QWEN,
    "Qwen2_5_VLProcessor": _QWEN,
    "Qwen3VLProcessor": _QWEN
    | {
        "images": {
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "patch_size": 2,
            "size": {"shortest_edge": 64, "longest_edge": 4096},
        }
    },
}
FAMILIES["SmolVLMProcessor"] = FAMILIES["Idefics3Processor"] | {
    "images": FAMILIES["Idefics3Processor"]["images"] | {"image_processor_type": "SmolVLMImageProcessor"}
}


def save_processor(folder, name):
    """In the layout of the published checkpoints. One is as an image processor saves itself, without the class."""
    family = FAMILIES[name]
    key = "extra_special_tokens" if isinstance(family["tokens"], dict) else "additional_special_tokens"
    backend = Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        model_input_names=["input_ids", "attention_mask"],
        **{key: family["tokens"]},
    )
    tokenizer.save_pretrained(folder)
    files = {
        "preprocessor_config.json": family["images"]
        | ({} if name == "Qwen2VLProcessor" else {"processor_class": name}),
        "chat_template.json": {"chat_template": family["template"]},
    }
    if "processor" in family:
        files["processor_config.json"] = family["processor"] | {"processor_class": name}
    for file, values in files.items():
        (folder / file).write_text(json.dumps(values))
    return folder


PROCESSOR_OF = {"idefics3": "Idefics3Processor", "gemma3": "Gemma3Processor", "qwen2_vl": "Qwen2VLProcessor"}


def save_checkpoint(folder, family):
    """Gives the tiny model that it has saved there. It writes only letters, so that answers can be compared as text."""
    tokenizer = read_tokenizer(save_processor(folder, PROCESSOR_OF[family]))
    token = tokenizer.convert_tokens_to_ids
    ids = {
        "idefics3": {"image_token_id": token("<image>")},
        "gemma3": {"image_token_index": token("<image_soft_token>")},
        "qwen2_vl": {"image_token_id": token("<|image_pad|>"), "vision_start_token_id": token("<|vision_start|>")}
        | {"video_token_id": token("<|video_pad|>")},
    }
    text = {"vocab_size": len(tokenizer), "max_position_embeddings": 512}
    model = build_model(family, text_config=text, **ids[family])
    texts = map(tokenizer.decode, range(len(tokenizer)))
    model.generation_config.suppress_tokens = [index for index, each in enumerate(texts) if not each.isalpha()]
    model.generation_config.update(_from_model_config=False, max_new_tokens=6, pad_token_id=0)
    model.save_pretrained(folder)
    return model
