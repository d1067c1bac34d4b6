"""One turn of a conversation, for `model.chat`."""

import uuid
from collections.abc import Mapping
from typing import Any

from ..text.chat.messages import read_messages
from ..text.chat.template import check_template
from .text_client import TextClient

_NOT_IN_A_MESSAGE = ("num_return_sequences", "output_logprobs", "top_logprobs", "output_confidences")


def take_turn(model: Any, messages: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    if model.tokenizer is None:
        raise ValueError("`chat` needs a tokenizer: set `model.tokenizer`.")
    client = TextClient(model, keywords, warns=True)
    options = client.requests.settings_for(is_chat=True)
    for name in filter(options.is_on, _NOT_IN_A_MESSAGE):
        raise ValueError(f"`{name}` has no place in the one message that `chat` gives. Use generate() for it.")
    if options.chat_template is not None:
        check_template(model.tokenizer, options.chat_template)

    prompt = client.requests.encode(read_messages(messages, is_local=True), options)
    (request,) = client.requests.build([prompt], options, client.engine.runner.capabilities.capacity)
    with client.session():
        client.finish([request], options)
    reader = client.requests.reader(request, options, key=uuid.uuid4().hex)
    message = reader.message(reader.push(request.output_tokens, request.finish_reason))
    return {"message": message, "finish_reason": reader.openai_reason(request.finish_reason)}
