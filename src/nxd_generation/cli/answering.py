"""What the commands that generate share: their options, their model, and one printed answer."""

import time
import uuid
from argparse import Namespace
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ..batch.result_file import open_results
from ..batch.results import describe, optional_keys
from ..client.text_client import TextClient
from ..engine.request import Request
from ..loading.sources import FolderSource
from ..modeling.support import check_same_input
from ..requests.adapters import choose_adapters
from ..requests.answers import AnswerReader
from ..requests.builder import RequestBuilder
from ..requests.conflicts import DraftSources
from ..requests.options import COMMAND_NEW_TOKENS, Options
from ..requests.prompts import Prompt
from ..requests.resolve import OptionResolver
from ..requests.text import Messages, TextRequests, imply_sampling
from ..runners.capabilities import Capabilities
from ..stats import Stats
from ..text.chat.content import PicturePart
from ..text.chat.messages import Message, user_message
from ..text.chat.parts import Content, Part, Thought
from ..text.chat.template import check_template
from ..text.prompts import PromptTooLong
from .adapters import FlagAdapters
from .generation_flags import given_options
from .loading import assistant_config, load_model, neuron_config, open_assistant
from .terminal import print_answer, print_thought, say

DEFAULT_DRAFTS = 4


class Answerer:
    """Checks the flags and reads the tokenizer at once. The model loads when it is first needed.

    `config_defaults` are the command's own, for a checkpoint. `options` are the flags as generate()'s keywords.
    """

    def __init__(self, args: Namespace, source: FolderSource, **config_defaults: Any) -> None:
        self.args = args
        self.source = source
        self.assistant = open_assistant(args)
        if source.draft and self.assistant:
            raise ValueError("--assistant_model and --draft_model are two drafters. Choose one.")
        self.tokenizer = source.tokenizer()
        if self.tokenizer is None:
            raise ValueError(f"{args.model} has no tokenizer. Save one in its folder with `tokenizer.save_pretrained`.")
        self.options = imply_sampling(given_options(args))
        own_template = self.options.get("chat_template")
        if own_template is not None:
            check_template(self.tokenizer, own_template)
        self.uses_template = bool(own_template or self.tokenizer.chat_template) and not getattr(args, "raw", False)

        if args.seed is not None:
            self.options.setdefault("do_sample", True)
        has_other_drafter = bool(args.prompt_lookup_num_tokens or self.assistant)
        if has_other_drafter:
            config_defaults["speculation_length"] = (args.prompt_lookup_num_tokens or DEFAULT_DRAFTS) + 1
        config_defaults["batch_size"] = max(config_defaults.get("batch_size", 1), self._slots_for_one_prompt())
        adapters = FlagAdapters(args)
        config_defaults |= adapters.config_defaults(args.batch_size or config_defaults["batch_size"])
        self.config = neuron_config(args, source, **config_defaults)
        self._adapters = adapters.check(source.config, self.config).by_name
        if "adapter_names" in args.option_names and "adapter_names" not in self.options:
            self.options |= _lone_adapter(adapters.names, has_rows=bool(getattr(args, "input", None)))
        if args.assistant_early_exit or not has_other_drafter:
            self.options["assistant_early_exit"] = self.config.assistant_early_exit
        self.requests = self._check_options()

    def _slots_for_one_prompt(self) -> int:
        chosen = {**vars(self.source.generation_config()), **self.options}
        is_guided = chosen.get("guidance_scale") not in (None, 1)
        return max(chosen.get("num_beams") or 1, 2 if is_guided else 1)

    def _check_options(self) -> TextRequests:
        """The request builder needs only the configs, so mistakes show before the model loads."""
        has_own_tokenizer = bool(self.assistant) and not self.source.config.is_encoder_decoder
        drafts = DraftSources(bool(self.source.draft or self.assistant), has_own_tokenizer)
        resolver = OptionResolver(self.source.generation_config(), self.tokenizer, drafts)
        capabilities = Capabilities.of_graphs(self.config, self.source.config, self.source.vision_config)
        builder = RequestBuilder(capabilities, self.tokenizer, warns=False, adapters=self._adapters)
        requests = TextRequests(resolver, builder, self.options, get_processor=lambda: self._processor)
        choose_adapters(requests.base_options.adapter_names, 1, self._adapters)
        if not capabilities.takes_audio:
            requests.build([Prompt([0])], requests.settings_for(self.uses_template), COMMAND_NEW_TOKENS)
        return requests

    @cached_property
    def _processor(self) -> Any:
        return self.source.processor().get(self.tokenizer)

    @cached_property
    def model(self) -> Any:
        model = self._load_with_draft()
        model.engine.adapters.update(self._adapters)
        return model

    def _load_with_draft(self) -> Any:
        if self.assistant is None:
            return load_model(self.args, self.source, self.config)
        draft_config = assistant_config(self.args, self.assistant, self.config)
        # A draft that cannot run is refused before the long work.
        check_same_input(self.source.config, self.assistant.config)
        self.assistant.outline(draft_config)
        model = load_model(self.args, self.source, self.config)  # first, since Neuron's runtime keeps its settings
        draft = load_model(self.args, self.assistant, draft_config)
        self.options["assistant_model"] = draft
        if not self.source.config.is_encoder_decoder:  # whose drafts share its tokenizer
            self.options["assistant_tokenizer"] = draft.tokenizer
        return model

    def open_client(self, warns: bool = True) -> TextClient:
        model = self.model  # which completes the options
        return TextClient(model, self.options, warns=warns)

    def encode_question(self, text: str) -> list[int]:
        return self.question(text).tokens

    def question(
        self, text: str, pictures: Sequence[PicturePart] = (), options: Options | None = None, system: str | None = None
    ) -> Prompt:
        """`options` and `system` are a row's own, in place of the flags."""
        if self.uses_template:
            return self.encode_chat([user_message(text, pictures)], options, system)
        if pictures:
            raise ValueError(
                f"`{pictures[0]['field']}` needs a chat template, and this model has none or --raw is set."
            )
        if system is not None or self.args.system is not None:
            name = "--system" if system is None else "`system`"
            raise ValueError(f"{name} needs a chat template, and this model has none or --raw is set.")
        return self._encode(text, options)

    def encode_chat(self, messages: Messages, options: Options | None = None, system: str | None = None) -> Prompt:
        system = self.args.system if system is None else system
        if system is not None:
            messages = [{"role": "system", "content": system}, *messages]
        return self._encode(messages, options)

    def _encode(self, prompt: str | Messages, options: Options | None) -> Prompt:
        try:
            return self.requests.encode(prompt, options or self.requests.options(self.uses_template))
        except PromptTooLong as error:
            if self.source.config.is_encoder_decoder:
                raise PromptTooLong(f"{error} The limit is the model's `max_encoder_length`.") from None
            if self.requests.builder.capabilities.longest_prompt < self.config.sequence_length - 1:
                raise PromptTooLong(f"{error} The limit is the model's `max_context_length`.") from None
            raise PromptTooLong(f"{error} A higher --sequence_length makes room for longer ones.") from None

    def room_after(self, prompt: Prompt) -> int:
        return self.config.sequence_length - (1 if self.source.config.is_encoder_decoder else len(prompt.tokens))

    def answer(self, prompt: Prompt, parts_reasoning: bool = False) -> Message:
        """Print the answer to standard output, and return it. Several answers, calls or scores print as JSON.

        With `parts_reasoning`, a model's reasoning goes to standard error.
        """
        client = self.open_client()
        options = client.requests.options(self.uses_template)
        requests = client.requests.build([prompt], options, COMMAND_NEW_TOKENS)
        is_parted = parts_reasoning or options.grammar_option or not options.include_reasoning
        reader = (client.requests.reader if is_parted else client.requests.plain_reader)(requests[0], options)
        began = time.perf_counter()
        with client.session():
            if options.num_beams == 1 and not optional_keys(options):
                parts = _stream(client, requests[0], reader)
            else:
                parts = _print_whole(client, requests, options, reader)
        say(_summary(requests, client.stats, time.perf_counter() - began))
        return reader.message(parts)


def _lone_adapter(names: list[str], has_rows: bool) -> dict[str, Any]:
    """Without --adapter_names, the one adapter that is loaded is meant. A file's rows may choose among several."""
    if len(names) > 1 and not has_rows:
        raise ValueError("--lora_modules has several adapters. Choose one with --adapter_names.")
    return {"adapter_names": names} if len(names) == 1 else {}


class _Printer:
    """Prints an answer's parts as they come, and labels its reasoning."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._is_thinking = False

    def print(self, parts: list[Part]) -> None:
        self.parts += parts
        for part in parts:
            if isinstance(part, Thought):
                print_thought(part.text if self._is_thinking else f"[thinking]\n{part.text}")
                self._is_thinking = True
            elif isinstance(part, Content):
                self._end_thought()
                print_answer(part.text, end="")

    def end(self) -> None:
        self._end_thought()
        print_answer("")

    def _end_thought(self) -> None:
        if self._is_thinking:
            print_thought("\n[done thinking]\n")
        self._is_thinking = False


def _stream(client: TextClient, request: Request, reader: AnswerReader) -> list[Part]:
    printer = _Printer()
    try:
        for deltas in client.engine.run([request]):
            for delta in deltas:
                printer.print(reader.push(delta.tokens, delta.finish_reason))
    finally:
        printer.end()
    return printer.parts


def _print_whole(client: TextClient, requests: list[Request], options: Options, reader: AnswerReader) -> list[Part]:
    """Gives the parts of the first answer, which `reader` is for."""
    client.finish(requests, options)
    parts = reader.push(requests[0].output_tokens, requests[0].finish_reason)
    if optional_keys(options):
        with open_results(None) as results:
            results.write(*(describe(request, options, client.requests, uuid.uuid4().hex) for request in requests))
    else:
        printer = _Printer()
        printer.print(parts)
        printer.end()
    return parts


def _summary(requests: list[Request], stats: Stats, seconds: float) -> str:
    first = requests[0]
    new_tokens = sum(request.num_generated for request in requests)
    decoded = new_tokens - len(requests)  # a first token comes out of prefill
    rate = decoded / stats.decode_seconds if decoded > 0 and stats.decode_seconds else new_tokens / seconds
    reused = f", {first.num_reused} of them reused," if first.num_reused else ""
    drafts = f"{stats.accepted_tokens} of {stats.drafted_tokens} drafts accepted; " if stats.rounds else ""
    return (
        f"[{first.num_prompt_tokens} prompt tokens{reused} in {stats.prefill_seconds:.2f} s; "
        f"{new_tokens} new tokens at {rate:.1f} tokens/s; {drafts}ended by {first.finish_reason}]"
    )
