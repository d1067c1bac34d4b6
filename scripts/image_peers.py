"""Times SmolVLM on `cpu` beside transformers, both with float32 arithmetic, from the picture to the last token.

    pip install ".[images]"
    python scripts/image_peers.py [--runs N] [--new_tokens N]

Each run has a picture of its own. It is answered twice: as one tile, and cut into the processor's default 13 tiles.
"""

import argparse
import random
from typing import Any

import torch
import transformers
from in_turns import Engine, compare
from PIL import Image, ImageDraw

from nxd_generation import NeuronModelForImageTextToText

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this in detail."}]}]


def draw(seed: int) -> Image.Image:
    chance = random.Random(seed)
    picture = Image.new("RGB", (640, 480), "white")
    pen = ImageDraw.Draw(picture)
    for shape in (pen.ellipse, pen.rectangle, pen.ellipse):
        left, top = chance.randrange(460), chance.randrange(300)
        shape((left, top, left + 180, top + 180), fill=chance.choice(["red", "green", "blue", "orange", "black"]))
    return picture


def answering(model: Any, processor: Any, new_tokens: int) -> Engine:
    """Every answer has the same length."""
    text = processor.apply_chat_template(QUESTION, add_generation_prompt=True)

    def answer(picture: Image.Image) -> list[int]:
        inputs = processor(text=text, images=[picture], return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=new_tokens, min_new_tokens=new_tokens)[0, -new_tokens:].tolist()

    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--new_tokens", type=int, default=64)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    ours = NeuronModelForImageTextToText.from_pretrained(SMOL_VLM, backend="cpu")
    reference = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    models = {"ours": ours, "transformers": reference}
    engines = {name: answering(model, ours.processor, args.new_tokens) for name, model in models.items()}
    for splits in (False, True):
        ours.processor.image_processor.do_image_splitting = splits
        print("13 tiles" if splits else "one tile", flush=True)
        compare(engines, [draw(seed) for seed in range(args.runs + 1)], args.runs)


if __name__ == "__main__":
    main()
