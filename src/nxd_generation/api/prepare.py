"""From a request's body to the engine's requests. It needs no loaded model, and never runs on the engine's thread."""

import dataclasses
from typing import Any, NamedTuple

from ..client.speculation import check_fuzzy
from ..compat import explicit_options
from ..engine.request import Request
from ..engine.speculation import Speculation
from ..requests.options import Options
from ..requests.text import TextRequests
from .bodies import Body, ChatBody
from .errors import refusing

COMPLETION_TOKENS = 16  # OpenAI's default


class Prepared(NamedTuple):
    requests: list[Request]  # `n` for each prompt
    options: Options
    picture_bytes: int = 0  # that the requests hold until they are finished


def api_defaults(generation_config: Any) -> dict[str, Any]:
    """transformers would fall back on a top-k of 50, which no client of this API expects."""
    return {"top_k": explicit_options(generation_config).get("top_k", 0)}


class Preparer:
    def __init__(self, text_requests: TextRequests, speculation: Speculation | None = None) -> None:
        self.text_requests = text_requests
        self.capabilities = text_requests.builder.capabilities
        self._speculation = speculation or Speculation()

    def num_samples(self, body: Body) -> int:
        """For each prompt."""
        return body.options.values.get("num_return_sequences", self.text_requests.base_options.num_return_sequences)

    def prepare(self, body: Body) -> Prepared:
        with refusing(body.prompt_field, body.options.spelling):
            options = self._options(body)
            is_echo_scored = body.echoes and options.wants_logprobs
            is_scored = is_echo_scored or body.prompt_logprobs is not None
            num_top = max(options.top_logprobs if is_echo_scored else 0, body.prompt_logprobs or 0)
            prompts = [
                dataclasses.replace(self.text_requests.encode(prompt, options), is_scored=is_scored, num_top=num_top)
                for prompt in body.all_prompts
            ]
            default_new_tokens = self.capabilities.capacity if isinstance(body, ChatBody) else COMPLETION_TOKENS
            picture_bytes = sum(prompt.image_inputs["pixel_values"].nbytes for prompt in prompts if prompt.image_inputs)
            return Prepared(self.text_requests.build(prompts, options, default_new_tokens), options, picture_bytes)

    def _options(self, body: Body) -> Options:
        given = body.options.values
        options = self.text_requests.options(isinstance(body, ChatBody), given)
        if options.num_beams > 1:
            raise ValueError(
                "`num_beams` does not work in a server or in OpenAI's batch format, where a search would hold up all "
                "others. Sample several answers with `n`."
            )
        check_fuzzy(self._speculation, options)
        # Here the checkpoint's and the command's `stop_strings` are a default for OpenAI's `stop`.
        stop = options.stop if "stop" in given else options.stop + options.stop_strings
        return dataclasses.replace(options, stop=stop, stop_strings=())
