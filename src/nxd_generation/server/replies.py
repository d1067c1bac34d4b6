"""A job's progress as OpenAI's objects. A whole reply is made like a stream's one and only chunk."""

import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..engine.request import Request
from .job import Job, Progress
from .prepare import Preparer
from .protocol import Body, ChatBody, CompletionBody
from .text import TextStream

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class _Entry(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    top: Sequence[tuple[int, float]]
    is_echoed: bool = False


class _Choice:
    """What one sequence has been sent so far."""

    def __init__(self, index: int, request: Request, body: Body, preparer: Preparer) -> None:
        self.index, self.request, self.body, self.detokenizer = index, request, body, preparer.detokenizer
        self.is_chat = isinstance(body, ChatBody)
        self.text = TextStream(self.detokenizer, preparer.stops(body), starts_text=self.is_chat)
        self.sent: Progress | None = None
        self._offset = 0

    def advance(self, progress: Progress) -> dict[str, Any] | None:
        """What is new, if anything."""
        request, (count, reason), is_first = self.request, progress, self.sent is None
        done, start, self.sent = self.sent[0] if self.sent else 0, request.params.prompt_length, progress
        released = self.text.released
        text = self.text.push(request.tokens[start + done : start + count - (reason == "eos")], bool(reason))
        entries = [
            _Entry(
                request.tokens[start + i], request.logprobs[i], request.top_logprobs[i] if request.top_logprobs else ()
            )
            for i in range(released, self.text.released if request.params.logprobs else 0)
        ]
        if is_first and getattr(self.body, "echo", False):
            text, entries = self._prompt_text() + text, self._prompt_entries() + entries
        choice: dict[str, Any] = {"index": self.index, "finish_reason": "stop" if reason == "eos" else reason}
        if not self.is_chat:
            choice["text"] = text
        else:
            role = {"role": "assistant"} if is_first else {}
            choice["delta" if self.body.stream else "message"] = role | {"content": text}
        describe = self._chat_logprobs if self.is_chat else self._completion_logprobs
        choice["logprobs"] = describe(entries) if request.params.logprobs else None
        if self.body.output_confidences:
            choice["confidences"] = request.confidences[done:count]
        return choice if text or entries or reason or is_first or self.body.output_confidences else None

    def _prompt_text(self) -> str:
        assert isinstance(self.body, CompletionBody)
        prompt = self.body.prompts[self.index // (self.body.n or 1)]
        return (
            prompt
            if isinstance(prompt, str)
            else b"".join(map(self.detokenizer.piece, prompt)).decode(errors="replace")
        )

    def _prompt_entries(self) -> list[_Entry]:
        tokens, scores = self.request.tokens, self.request.prompt_scores
        rest = [_Entry(token, *score, is_echoed=True) for token, score in zip(tokens[1:], scores, strict=False)]
        return (
            [_Entry(tokens[0], None, (), is_echoed=self._echoes_first()), *rest] if self.request.scores_prompt else []
        )

    def _echoes_first(self) -> bool:
        """A start token that the tokenizer added is not part of the text."""
        return self._prompt_text().encode().startswith(self.detokenizer.piece(self.request.tokens[0]))

    def _name(self, token: int) -> str:
        """Part of a character is written as OpenAI does, so that different tokens keep different names."""
        piece = self.detokenizer.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _chat_logprobs(self, entries: list[_Entry]) -> dict[str, Any]:
        def describe(token: int, logprob: Any) -> dict[str, Any]:
            piece = list(self.detokenizer.piece(token))
            return {"token": self._name(token), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": piece}

        return {
            "content": [describe(*each[:2]) | {"top_logprobs": [describe(*x) for x in each.top]} for each in entries]
        }

    def _completion_logprobs(self, entries: list[_Entry]) -> dict[str, Any]:
        lists: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top, is_echoed in entries:
            best = None
            if logprob is not None:
                logprob = max(logprob, LOWEST_LOGPROB)
                best = {self._name(each): max(value, LOWEST_LOGPROB) for each, value in [*top, (token, logprob)]}
            for values, value in zip(lists.values(), (self._name(token), logprob, best, self._offset), strict=True):
                values.append(value)
            piece = self.detokenizer.piece(token) if is_echoed else self.detokenizer.visible(token)
            # Continuation bytes of UTF-8 start no character.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in piece)
        return lists


class Reply:
    def __init__(self, job: Job, body: Body, preparer: Preparer) -> None:
        self.job, self.body = job, body
        self._choices = [_Choice(index, request, body, preparer) for index, request in enumerate(job.requests)]
        is_chat = isinstance(body, ChatBody)
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" + ".chunk" * bool(body.stream) if is_chat else "text_completion",
            "created": int(time.time()),
            "model": preparer.settings.served_model_name,
        }

    @property
    def is_complete(self) -> bool:
        return all(choice.sent and choice.sent.finish_reason for choice in self._choices)

    def _news(self) -> list[dict[str, Any]]:
        latest = [(choice, self.job.progress.get(choice.request)) for choice in self._choices]
        news = (choice.advance(progress) for choice, progress in latest if progress and progress != choice.sent)
        return [choice for choice in news if choice]

    def chunks(self) -> list[dict[str, Any]]:
        chunks = [self._head | {"choices": [choice]} for choice in self._news()]
        if self.is_complete and self.body.stream_options and self.body.stream_options.include_usage:
            chunks.append(self._head | {"choices": [], "usage": self._usage()})
        return chunks

    def whole(self) -> dict[str, Any]:
        return self._head | {"choices": self._news(), "usage": self._usage()}

    def _usage(self) -> dict[str, Any]:
        firsts = self.job.requests[:: self.body.n or 1]
        prompt = sum(request.params.prompt_length for request in firsts)
        completion = sum(request.num_generated for request in self.job.requests)
        cached = sum(min(request.reused, request.params.prompt_length) for request in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
