"""The table of options. generate(), the command's flags and the server's fields all come from it.

It imports nothing heavy, so that `--help` can show it.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from ..sampling.choices import DIVERGENCES, MEASURES
from ..text.chat.formats import CALL_FORMATS, REASONING_FORMATS
from ..text.chat.tools import Tool, is_strict, name_of
from .kinds import (
    Choice,
    Confidences,
    Decay,
    Flag,
    Hosts,
    Integer,
    JsonSchema,
    Kind,
    LogitBias,
    Number,
    PictureSettings,
    Seeds,
    Source,
    Strings,
    Text,
    TokenIds,
    ToolChoice,
    Tools,
    Variables,
)

MAX_TOP_LOGPROBS = 20
DEFAULT_NEW_TOKENS = 20  # as in transformers
COMMAND_NEW_TOKENS = 256
DEFAULT_CONFIDENCE = 0.4
DEFAULT_WINDOW = 2048  # DeepConf's
SCHEDULES = ("adaptive", "constant", "heuristic", "heuristic_transient", "auto")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
PICTURE_OPTIONS = ("mm_processor_kwargs", "allowed_media_domains")
CONSTRAINTS = ("json_schema", "guided_regex", "guided_choice", "guided_grammar")

# Where an option is on until someone says otherwise, as in transformers.
DEFAULTS = {"top_k": 50, "assistant_confidence_threshold": DEFAULT_CONFIDENCE}
# Where the command and the server differ from generate(), whatever the checkpoint says.
TEXT_DEFAULTS = {"num_return_sequences": 1, "prefix_reuse": True}
SAMPLING_ONLY = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


class Scope(enum.Enum):
    REQUEST = enum.auto()  # each request may have its own
    SESSION = enum.auto()  # it holds for all requests of a call, a job or a server
    TENSORS = enum.auto()  # it is about the tensors of generate(), which other front ends do not have


class Needs(enum.Enum):
    """What a front end must deal in, for the option to have a meaning. generate() has only tokens."""

    TOKENS = enum.auto()
    TEXT = enum.auto()
    MESSAGES = enum.auto()


class Spec(NamedTuple):
    kind: Kind
    help: str
    scope: Scope
    needs: Needs


def _option(off: Any, kind: Kind, help: str, scope: Scope = Scope.REQUEST, needs: Needs = Needs.TOKENS) -> Any:
    return field(default=off, metadata={"spec": Spec(kind, help, scope, needs)})


def _text_option(off: Any, kind: Kind, help: str) -> Any:
    return _option(off, kind, help, needs=Needs.TEXT)


def _chat_option(off: Any, kind: Kind, help: str, scope: Scope = Scope.REQUEST) -> Any:
    return _option(off, kind, help, scope, Needs.MESSAGES)


_SHARE = Number(0, 1)
_FACTOR = Number(1e-6, 1e6)
_PENALTY = Number(-1e6, 1e6)
_CALL_FORMAT = Choice(("auto", *CALL_FORMATS))
_REASONING_FORMAT = Choice(("auto", *REASONING_FORMATS))
_SESSION = Scope.SESSION
_TENSORS = Scope.TENSORS


@dataclass(frozen=True)
class Options:
    """Every option that has an effect, with the value that leaves it off."""

    # Stopping
    max_new_tokens: int | None = _option(None, Integer(0), "the most tokens of an answer")
    max_length: int | None = _option(None, Integer(1), "the same, counting the prompt")
    min_new_tokens: int | None = _option(None, Integer(0), "no EOS before this many tokens")
    min_length: int = _option(0, Integer(0), "the same, counting the prompt")
    max_time: float | None = _option(None, Number(0), "seconds after which an answer ends")
    stop_strings: tuple[str, ...] = _option((), Strings(), "end after this text, as transformers does")
    stop: tuple[str, ...] = _option((), Strings(), "end before this text, as OpenAI's API does")
    eos_token_id: tuple[int, ...] = _option((), TokenIds(), "tokens that end an answer")
    stop_token_ids: tuple[int, ...] = _option((), TokenIds(), "further such tokens, also with ignore_eos")
    ignore_eos: bool = _option(False, Flag(), "go on past EOS tokens")
    chat_turn: bool = _option(False, Flag(), "the answer is a turn of a chat, which the tokenizer's EOS also ends")

    # Sampling
    do_sample: bool = _option(False, Flag(), "sample, in place of taking the likeliest token")
    temperature: float = _option(1.0, Number(0), "divides the logits; 0 is greedy")
    top_k: int = _option(0, Integer(-1), "keep this many of the likeliest tokens; 0 keeps all")
    top_p: float = _option(1.0, _SHARE, "keep the likeliest tokens that together have this probability")
    min_p: float = _option(0.0, _SHARE, "keep tokens with at least this share of the best one's probability")
    repetition_penalty: float = _option(1.0, _FACTOR, "above 1, makes tokens of the prompt and answer less likely")
    presence_penalty: float = _option(0.0, _PENALTY, "taken off the logit of each token that the answer has")
    frequency_penalty: float = _option(0.0, _PENALTY, "the same, for each time that it has it")
    logit_bias: Mapping[int, float] | None = _option(None, LogitBias(), "numbers to add to these tokens' logits")
    seed: int | tuple[int, ...] | None = _option(None, Seeds(), "makes sampled answers repeat")
    num_return_sequences: int = _option(1, Integer(1), "answers for each prompt")

    # Constraints
    json_schema: dict[str, Any] | None = _option(None, JsonSchema(), "hold the answer to this JSON schema")
    guided_regex: str | None = _option(None, Text(), "hold it to this regular expression")
    guided_choice: tuple[str, ...] = _option((), Strings(), "hold it to one of these texts")
    guided_grammar: str | None = _option(None, Source(), "hold it to this grammar, in Lark or GBNF")
    allowed_token_ids: tuple[int, ...] = _option((), TokenIds(), "the only tokens that may appear")
    bad_words: tuple[str, ...] = _option((), Strings(), "words that may not appear")

    # Tools and reasoning
    tools: tuple[Tool, ...] = _chat_option((), Tools(), "functions that the model may call, in OpenAI's form")
    tool_choice: str | Tool = _chat_option("auto", ToolChoice(), "auto, none, required, or one function to call")
    parallel_tool_calls: bool = _chat_option(True, Flag(), "allow more than one call in an answer")
    reasoning_effort: str | None = _chat_option(None, Choice(EFFORTS), "how much the template asks the model to think")
    thinking_token_budget: int = _chat_option(-1, Integer(-1), "end the reasoning after this many tokens; -1 never")
    include_reasoning: bool = _chat_option(True, Flag(), "give the reasoning beside the answer")
    tool_call_parser: str = _chat_option("auto", _CALL_FORMAT, "how the model writes its calls", _SESSION)
    reasoning_parser: str = _chat_option("auto", _REASONING_FORMAT, "how it marks its reasoning", _SESSION)

    # From text to tokens, and back
    chat_template: str | None = _chat_option(None, Source(), "a Jinja template, or chatml_tools", _SESSION)
    chat_template_kwargs: dict[str, Any] | None = _chat_option(None, Variables(), "variables for the chat template")
    add_generation_prompt: bool = _chat_option(True, Flag(), "have the template open the assistant's turn")
    continue_final_message: bool = _chat_option(False, Flag(), "go on with the last message, in place of that")
    add_special_tokens: bool | None = _text_option(None, Flag(), "let the tokenizer add its own around the prompt")
    truncate_prompt_tokens: int | None = _text_option(None, Integer(-1), "cut a prompt to this many; -1 to what fits")
    truncation_side: str = _text_option("left", Choice(("left", "right")), "where it is cut")
    skip_special_tokens: bool = _text_option(True, Flag(), "leave special tokens out of the answer")
    include_stop_str_in_output: bool = _text_option(False, Flag(), "keep the stop string or token in the answer")

    # Pictures
    mm_processor_kwargs: dict[str, Any] | None = _chat_option(
        None, PictureSettings(), "how pictures are scaled and cut"
    )
    allowed_media_domains: tuple[str, ...] = _chat_option((), Hosts(), "hosts to fetch pictures from", _SESSION)

    # Beam search and guidance
    num_beams: int = _option(1, Integer(1), "search with this many beams, which does not stream")
    length_penalty: float = _option(1.0, Number(), "beams' scores are divided by their length to this power")
    early_stopping: Any = _option(False, Choice((False, True, "never")), "when a beam search is over")
    guidance_scale: float = _option(1.0, Number(-1e6, 1e6), "how far to steer away from the negative prompt")
    negative_prompt_ids: Any = _option(None, Kind(), "that prompt's tokens, as a list of rows")
    negative_prompt_attention_mask: Any = _option(None, Kind(), "marks their padding", _TENSORS)

    # transformers' other processors, which run on the host
    top_h: float | None = _option(None, _SHARE, "keep tokens up to this share of the entropy")
    typical_p: float = _option(1.0, _SHARE, "keep the most typical tokens that together have this probability")
    epsilon_cutoff: float = _option(0.0, _SHARE, "keep tokens with at least this probability")
    eta_cutoff: float = _option(0.0, _SHARE, "the same, lowered where the entropy is high")
    sequence_bias: Any = _option(None, Kind(), "pairs of a token sequence and a number to add to its last logit")
    encoder_repetition_penalty: float = _option(1.0, _FACTOR, "above 1, makes the prompt's tokens more likely")
    no_repeat_ngram_size: int = _option(0, Integer(0), "never repeat this many tokens in a row")
    encoder_no_repeat_ngram_size: int = _option(0, Integer(0), "the same, for those of the prompt alone")
    bad_words_ids: Any = _option(None, Kind(), "token sequences that may not appear")
    forced_bos_token_id: int | None = _option(None, Integer(0), "the token that follows a one-token prompt")
    forced_eos_token_id: tuple[int, ...] = _option((), TokenIds(), "the last token of an answer that uses its budget")
    remove_invalid_values: bool = _option(False, Flag(), "make infinite and NaN scores finite")
    exponential_decay_length_penalty: Any = _option(None, Decay(), "from where, and how fast, EOS grows likelier")
    suppress_tokens: tuple[int, ...] = _option((), TokenIds(), "tokens that may not appear")
    begin_suppress_tokens: tuple[int, ...] = _option((), TokenIds(), "tokens that may not come first")
    watermarking_config: Any = _option(None, Kind(), "the fields of transformers' WatermarkingConfig", _SESSION)
    renormalize_logits: bool = _option(False, Flag(), "make the scores log-probabilities again")

    # Speculative decoding
    num_assistant_tokens: int | None = _option(None, Integer(0), "drafts a round; 0 turns the draft off", _SESSION)
    num_assistant_tokens_schedule: str = _option("adaptive", Choice(SCHEDULES), "how that number adapts", _SESSION)
    assistant_confidence_threshold: float = _option(0.0, _SHARE, "end a draft below this probability", _SESSION)
    prompt_lookup_num_tokens: int | None = _option(None, Integer(1), "draft this many from the text so far", _SESSION)
    max_matching_ngram_size: int = _option(2, Integer(1), "the longest match that lookup tries", _SESSION)
    assistant_early_exit: int | None = _option(None, Integer(1), "draft with this many of the layers", _SESSION)
    assistant_lookbehind: int = _option(10, Integer(1), "tokens that another tokenizer encodes again", _SESSION)
    target_lookbehind: int = _option(10, Integer(1), "the same for the target's tokenizer", _SESSION)
    assistant_prune_lm_head: bool = _option(False, Flag(), "score only the tokens that both tokenizers have", _SESSION)
    block_verification: bool = _option(True, Flag(), "judge sampled drafts as a block, not one by one")
    fsd_threshold: float = _option(0.0, Number(0), "accept drafts up to this divergence, which is lossy")
    fsd_div_type: str = _option("kl", Choice(DIVERGENCES), "how that divergence is measured")

    # DeepConf
    enable_conf: bool = _option(False, Flag(), "end an answer whose confidence falls below the threshold")
    window_size: int = _option(DEFAULT_WINDOW, Integer(1), "tokens over which confidence is averaged")
    threshold: float | None = _option(None, Number(), "that threshold, in place of the warm-up's")
    confidence_measure: str = _option("top_k", Choice(MEASURES), "how a token's confidence is measured")
    deepconf_variant: str | None = _option(None, Choice(("low", "high")), "keep the best 10% or 90% of traces")
    deepconf_eta: float | None = _option(None, Number(), "the share of traces to keep, in place of the variant's")
    deepconf_warmup_confidences: Any = _option(None, Confidences(), "the confidences of earlier traces")

    adapter_names: tuple[str, ...] = _option((), Strings(), "the adapter to run with; __base__ is none")
    prefix_reuse: bool = _option(False, Flag(), "start from what a slot already holds", _SESSION)
    cache_salt: str | None = _option(None, Text(), "share prefixes only with requests that have the same")

    # Output
    output_logprobs: bool = _option(False, Flag(), "give each new token's log-probability")
    top_logprobs: int = _option(0, Integer(0, MAX_TOP_LOGPROBS), "and those of this many of the likeliest tokens")
    output_confidences: bool = _option(False, Flag(), "give each new token's confidence")
    return_dict_in_generate: bool = _option(False, Flag(), "return an object, not a bare tensor", _TENSORS)
    output_scores: bool = _option(False, Flag(), "give each step's processed scores", _TENSORS)
    output_logits: bool = _option(False, Flag(), "give each step's logits", _TENSORS)
    output_hidden_states: bool = _option(False, Flag(), "give each layer's hidden states", _TENSORS)
    output_attentions: bool = _option(False, Flag(), "give each layer's attention weights", _TENSORS)
    decoder_start_token_id: int | None = _option(
        None, Integer(0), "what a decoder behind an encoder starts from", _TENSORS
    )
    pad_token_id: int | None = _option(None, Integer(), "fills a row after its end", _TENSORS)
    bos_token_id: int | None = _option(None, Integer(0), "the prompt, if there is none", _TENSORS)

    def is_on(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(Options, name))

    @property
    def is_sampled(self) -> bool:
        return self.do_sample and self.temperature > 0

    @property
    def must_repeat(self) -> bool:
        """Seeded tokens depend on where rounds end, so drafts may not adapt."""
        return self.is_sampled and self.seed is not None

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def named_tool(self) -> str | None:
        return None if isinstance(self.tool_choice, str) else name_of(self.tool_choice)

    @property
    def limits_thinking(self) -> bool:
        return self.thinking_token_budget >= 0

    @property
    def grammar_option(self) -> str | None:
        """The option for which the answer follows a grammar, if any."""
        holds_calls = self.must_call or (self.uses_tools and any(map(is_strict, self.tools)))
        return next(filter(self.is_on, CONSTRAINTS), "tools" if holds_calls else None)

    @property
    def is_masked(self) -> bool:
        return self.grammar_option is not None or self.limits_thinking

    @property
    def wants_logprobs(self) -> bool:
        return self.output_logprobs or self.top_logprobs > 0

    @property
    def returns_dict(self) -> bool:
        return self.return_dict_in_generate or self.wants_logprobs or self.output_confidences

    @property
    def tracks_confidence(self) -> bool:
        return self.enable_conf or self.output_confidences

    @property
    def padding(self) -> int:
        """The token that fills a row after its end."""
        if self.pad_token_id is not None:
            return self.pad_token_id
        return self.eos_token_id[0] if self.eos_token_id else 0


SPECS: dict[str, Spec] = {each.name: each.metadata["spec"] for each in fields(Options)}
TEXT_OPTIONS = tuple(name for name, spec in SPECS.items() if spec.needs is not Needs.TOKENS)
CHAT_OPTIONS = tuple(name for name, spec in SPECS.items() if spec.needs is Needs.MESSAGES)
