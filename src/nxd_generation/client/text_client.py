"""A compiled model as the command and the server use it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from ..engine.engine import Engine
from ..engine.request import Request
from ..engine.scheduler import UNLIMITED
from ..requests.builder import RequestBuilder
from ..requests.options import Options
from ..requests.resolve import OptionResolver
from ..requests.text import TextRequests
from ..stats import Stats
from .assistant import Assistant
from .beams import Deadline, search_beams
from .draft_models import Workload
from .speculation import make_speculation


class TextClient:
    """`keywords` are generate()'s: a separate draft with its tokenizer, and options for all requests.

    `defaults` are the front end's own. With `mixes_sampling`, each request decides for itself whether to sample.
    """

    def __init__(
        self,
        model: Any,
        keywords: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
        stats: Stats | None = None,
        warns: bool = False,
        mixes_sampling: bool = False,
    ) -> None:
        settings = dict(keywords)
        assistant = Assistant(
            model,
            model=settings.pop("assistant_model", None),
            tokenizer=model.tokenizer,
            own_tokenizer=settings.pop("assistant_tokenizer", None),
        )
        self.engine: Engine = model.engine
        self.stats = stats or Stats()

        runner = self.engine.runner
        resolver = OptionResolver(model.generation_config, model.tokenizer, assistant.drafts, warns=False)
        builder = RequestBuilder(runner.capabilities, model.tokenizer, runner.broadcast, warns, self.engine.adapters)
        self.requests = TextRequests(resolver, builder, settings, defaults, lambda: model.processor)

        options = self.requests.base_options
        if mixes_sampling:
            options = replace(options, do_sample=False)  # a drafter for greedy rows is lossless for sampled ones too
        workload = Workload(runner.capabilities.num_slots, runner.capabilities.capacity)
        self.speculation = make_speculation(assistant, self.engine, options, workload, self.stats)

    def session(self, prefill_budget: int = UNLIMITED) -> AbstractContextManager[None]:
        return self.engine.session(self.stats, self.speculation, prefill_budget=prefill_budget)

    def finish(self, answers: Sequence[Request], options: Options) -> None:
        """Run one prompt's requests to their end. Call it within a session."""
        if options.num_beams > 1:
            self.search_beams(answers, options)
        else:
            self.engine.finish(answers)

    def search_beams(self, answers: Sequence[Request], options: Options) -> None:
        """Finish one prompt's requests with its best beams. Call it within a session."""
        deadline = Deadline(self.engine, options.max_time)
        search_beams(self.engine, answers, options, deadline, tokenizer=self.requests.tokenizer)
