"""What `generate` and `chat` share: one streamed answer."""

from argparse import Namespace
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from ..generation import hub
from ..generation.options import resolve_options
from ..stats import Stats
from .arguments import GENERATE_FLAGS
from .loading import find_folder, given, load_model, model_id, neuron_config, say

DEFAULT_NEW_TOKENS = 256


class Answerer:
    """Checks the flags and reads the tokenizer at once. The model loads at `start`, or for the first answer."""

    def __init__(self, args: Namespace) -> None:
        self.args, self.options = args, given(args, GENERATE_FLAGS)
        if self.options.keys() & {"temperature", "top_k", "top_p", "min_p", "seed"}:
            self.options.setdefault("do_sample", True)
        resolve_options(GenerationConfig(), None, self.options)
        self.config = neuron_config(args)
        self.tokenizer = hub.read_tokenizer(find_folder(args))
        if self.tokenizer is None:
            raise ValueError(
                f"{model_id(args)} has no tokenizer. Save one in its folder with `tokenizer.save_pretrained`."
            )
        self.preamble = [{"role": "system", "content": args.system}] if args.system is not None else []
        self._model: Any = None

    def start(self) -> None:
        self._model = self._model or load_model(self.args, self.config)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        text = self.tokenizer.apply_chat_template(self.preamble + messages, add_generation_prompt=True, tokenize=False)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def answer(self, prompt: list[int]) -> str:
        """Stream the answer to standard output, and return it."""
        room = self.config.sequence_length - len(prompt)
        if room < 1:
            raise ValueError(
                f"The prompt has {len(prompt)} tokens, which leaves no room in {self.config.sequence_length}. "
                "Shorten it, or raise --sequence_length."
            )
        self.start()
        input_ids = torch.tensor([prompt], dtype=torch.long)
        output = self._model.generate(
            input_ids,
            torch.ones_like(input_ids),
            streamer=TextStreamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True),
            return_dict_in_generate=True,
            **{"max_new_tokens": min(DEFAULT_NEW_TOKENS, room)} | self.options,
        )
        say(_summary(len(prompt), output.stats, output.finish_reasons[0]))
        return self.tokenizer.decode(output.sequences[0, len(prompt) :], skip_special_tokens=True)


def _summary(prompt_length: int, stats: Stats, reason: str) -> str:
    # The first token comes out of prefill.
    decoded = stats.generated_tokens > 1
    rate = (
        (stats.generated_tokens - 1) / stats.decode_seconds if decoded else stats.generated_tokens / stats.total_seconds
    )
    return (
        f"[{prompt_length} prompt tokens in {stats.prefill_seconds:.2f} s; "
        f"{stats.generated_tokens} new tokens at {rate:.1f} tokens/s; ended by {reason}]"
    )
