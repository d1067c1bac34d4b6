"""Renders a conversation with a chat template, and makes sure that the template drops none of it."""

import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from ...messages import suggest
from .content import as_parts
from .formats import ChatFormat, find_format
from .formats.reasoning import HARMONY, Start
from .messages import Message
from .tools import Tool

BUILT_IN = ("chatml_tools",)

_REPLACE = "Replace it with --chat_template, such as the built-in `chatml_tools` for a model that speaks ChatML."
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_PROBE = "probe1234"  # a Mistral template wants an id of nine letters and digits
_PROBE_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": _PROBE}}}


class ChatTemplate:
    """The tokenizer's own, unless `source` is Jinja text or a built-in's name."""

    def __init__(
        self, tokenizer: Any, source: str | None = None, tool_call_parser: str = "auto", reasoning_parser: str = "auto"
    ) -> None:
        self._tokenizer = tokenizer
        self._source = _built_in(source) if source in BUILT_IN else source
        own = self._source or getattr(tokenizer, "chat_template", None) or ""
        self._text: str = "".join(own.values()) if isinstance(own, dict) else own  # some keep one for tools
        self.format: ChatFormat = find_format(self._text, tool_call_parser, reasoning_parser)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), must_show_tools: bool = True, **keywords: Any
    ) -> str:
        """`keywords` are `apply_chat_template`'s, such as the template's own variables."""
        if not self._text:
            raise ValueError(
                "`messages` need a chat template, and this model has none. Give a plain prompt, or --chat_template."
            )
        keywords = {"add_generation_prompt": True, "chat_template": self._source} | keywords
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = self._with_calls_shown(messages)
        if "thinking" in _words(self._text):
            messages = list(map(_with_thinking, messages))
        if self.format.calls is not None:
            tools = list(map(self.format.calls.tool_for_template, tools))
        if _shows_only_parts(self._tokenizer, self._source, self._text):
            messages = as_parts(messages)
        text = _apply(self._tokenizer, messages, tools=list(tools) or None, **keywords)
        if tools and must_show_tools and text == self._without_tools(messages, keywords):
            raise ValueError(f"`tools` would not reach the model: its chat template leaves them out. {_REPLACE}")
        return text

    def variables(self, given: Mapping[str, Any], reasoning_effort: str | None) -> dict[str, Any]:
        """The template's variables for a request. One that it never reads is refused."""
        words = _words(self._text)
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages", "self"}
        reasons = self.format.reasoning is not None
        has_switch = any(switch in given and switch in words for switch in _THINKING_SWITCHES)
        for name, value in given.items():
            if name in reserved - {"documents"}:
                raise ValueError(f"`chat_template_kwargs` may not set `{name}`, which is no variable of a template.")
            is_met_anyway = name in _THINKING_SWITCHES and (has_switch or self._does_anyway(bool(value)))
            if name not in words and not is_met_anyway:
                hint = suggest(name[:80], words - reserved)
                if name in _THINKING_SWITCHES:
                    hint = " `thinking_token_budget` of 0 ends the reasoning at once." if reasons else ""
                raise ValueError(f"`chat_template_kwargs` has `{name:.80}`, which the template never reads.{hint}")
        if reasoning_effort is None:
            return dict(given)

        thinks = reasoning_effort != "none"
        if words.isdisjoint(("reasoning_effort", "enable_thinking")) and (thinks or not self._does_anyway(False)):
            cure = "Limit its reasoning with `thinking_token_budget`" if reasons else "Leave it out"
            raise ValueError(f"`reasoning_effort` has no meaning in this model's chat template. {cure}.")
        return {"reasoning_effort": reasoning_effort, "enable_thinking": thinks, **given}

    def _does_anyway(self, thinks: bool) -> bool:
        """Whether a model without a switch thinks, or does not. Some that never do still know the markers."""
        reasoning = self.format.reasoning
        if thinks or reasoning is None:
            return thinks == (reasoning is not None)
        prompt = self.render([{"role": "user", "content": _PROBE}])
        return reasoning is not HARMONY and reasoning.start_of_new_turn(prompt) is not Start.IN_REASONING

    def _without_tools(self, messages: Sequence[Message], keywords: dict[str, Any]) -> str | None:
        try:
            return _apply(self._tokenizer, messages, **keywords)
        except ValueError:  # so it reads them
            return None

    def _with_calls_shown(self, messages: Sequence[Message]) -> list[Message]:
        shows_calls, shows_results = _probe(self._tokenizer, self._source, self._text)
        calls = self.format.calls
        if not shows_results and any(message["role"] == "tool" for message in messages):
            raise ValueError(f"`messages` have a tool's result, which the model's chat template leaves out. {_REPLACE}")
        shown = _with_tool_names(messages)
        if calls is not None:
            shown = list(map(calls.for_template, shown))
        for message in shown:
            if "tool_calls" in message and not shows_calls:
                written = calls.write(message.pop("tool_calls")) if calls else None
                if written is None:
                    raise ValueError(f"`messages` have calls, which the model's chat template leaves out. {_REPLACE}")
                message["content"] = "\n".join(filter(None, (message.get("content"), written)))
        return shown


def check_template(tokenizer: Any, source: str) -> None:
    """Raises unless a user's own template renders a message."""
    try:
        text = ChatTemplate(tokenizer, source).render([{"role": "user", "content": _PROBE}])
    except ValueError as error:
        raise ValueError(f"`chat_template` does not work: {error}") from None
    if _PROBE not in text:
        raise ValueError(f"`chat_template` shows no message. Give a Jinja template, or one of: {', '.join(BUILT_IN)}.")


def _apply(tokenizer: Any, messages: Sequence[Message], **keywords: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **keywords)
    except ImportError:
        raise
    except Exception as error:  # a template is a program, and can raise anything on a value that it did not expect
        given = "`messages` or `tools`" if keywords.get("tools") else "`messages`"
        raise ValueError(f"{given} were refused by the model's chat template: {error}") from None


@functools.lru_cache(maxsize=16)
def _shows_only_parts(tokenizer: Any, source: str | None, text: str) -> bool:
    """Whether the template, whose `text` keys the cache, drops a content that is a string, as SmolVLM's first did."""

    def shows(messages: Sequence[Message]) -> bool:
        try:
            return _PROBE in _apply(tokenizer, messages, chat_template=source)
        except ValueError:
            return False

    messages = [{"role": "user", "content": _PROBE}]
    return not shows(messages) and shows(as_parts(messages))


@functools.lru_cache(maxsize=16)
def _probe(tokenizer: Any, source: str | None, text: str) -> tuple[bool, bool]:
    """Whether the template, whose `text` keys the cache, shows a history's calls, and their results."""
    tool = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
    history: list[Message] = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
        {"role": "tool", "content": _PROBE.upper(), "name": "f", "tool_call_id": _PROBE_CALL["id"]},
    ]
    if _shows_only_parts(tokenizer, source, text):
        history = as_parts(history)
    try:
        shown = _apply(tokenizer, history, tools=[{"type": "function", "function": tool}], chat_template=source)
    except ValueError:  # it will say for itself what it refuses
        return True, True
    return _PROBE in shown, _PROBE.upper() in shown


def _with_tool_names(messages: Sequence[Message]) -> list[Message]:
    """Copies, in which each result has the name of the function that it answers."""
    names: dict[Any, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ()) if "id" in call}
        name = names.get(message.get("tool_call_id"))
        named.append({"name": name, **message} if name else dict(message))
    return named


def _with_thinking(message: Message) -> Message:
    """GPT-OSS's template has its own key for reasoning, and takes that or content beside a call, but not both."""
    if "reasoning" not in message:
        return message
    has_both = message.get("content") and "tool_calls" in message
    return {"thinking": "" if has_both else message["reasoning"], **message}


@functools.lru_cache(maxsize=16)
def _words(text: str) -> frozenset[str]:
    """Those within the template's statements and expressions."""
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", text, re.DOTALL))
    return frozenset(re.findall(r"[A-Za-z_]\w*", code))


@functools.cache
def _built_in(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.jinja").read_text()
