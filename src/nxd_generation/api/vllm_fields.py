"""vLLM's fields that are not options here under the same name."""

import json
from typing import Any

# In `structured_outputs`, and the option.
_STRUCTURED = {"json": "json_schema", "regex": "guided_regex", "choice": "guided_choice", "grammar": "guided_grammar"}
_FIXED_LAYOUT = "JSON here has at most one space between its parts"

# Name: the values that ask for nothing, besides null, and what to do instead.
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "use_beam_search": ((False,), "sample several answers with `n`"),
    "priority": ((0,), "requests are served in order of arrival"),
    "spaces_between_special_tokens": ((True,), "the text is always the tokens' own, so leave it out"),
    "logprob_token_ids": (([],), "ask for `top_logprobs`"),
    "prompt_embeds": ((), "pass `inputs_embeds` to generate() in Python"),
    "logits_processors": (([],), "use `logit_bias`, `bad_words` or a constraint"),
    "guided_decoding_backend": (("auto", "guidance"), "llguidance is the only one"),
    "guided_whitespace_pattern": ((), _FIXED_LAYOUT),
    "structural_tag": ((), "use `tools` with `strict`, or a grammar"),
    "repetition_detection": ((), "use `no_repeat_ngram_size` or a penalty"),
    "watermarking": ((False,), "start the server with --watermarking_config"),
    "return_prompt_text": ((False,), "use /tokenize and /detokenize"),
    "return_token_offsets": ((False,), "a completion's `logprobs` have `text_offset`"),
    "stream_interval": ((1,), "a stream has a chunk for each step"),
    "vllm_xargs": (({},), "give each option as a field of its own"),
    "kv_transfer_params": ((), "prefill and decode run in one server"),
    "media_io_kwargs": (({},), "a picture with transparency is always laid over white, and videos are not read"),
}


def read_schema(field: str, schema: Any) -> Any:
    """vLLM also takes a schema as a string."""
    if not isinstance(schema, str):
        return schema
    try:
        return json.loads(schema)
    except (ValueError, RecursionError):
        raise ValueError(f"`{field}` must be a JSON schema.") from None


def read_structured_outputs(value: Any) -> list[tuple[str, Any, str]]:
    """Each option that it stands for, with its value and its field."""
    if not isinstance(value, dict):
        raise ValueError(f"`structured_outputs` must be an object with one of {', '.join(_STRUCTURED)} or json_object.")
    options = []
    for key, given in value.items():
        field = f"structured_outputs.{key:.80}"
        if given is None or given is False:
            continue
        if key == "json_object":
            options.append(("json_schema", {"type": "object"}, field))
        elif key in _STRUCTURED:
            options.append((_STRUCTURED[key], read_schema(field, given) if key == "json" else given, field))
        else:
            cure = _FIXED_LAYOUT if "whitespace" in key else "say it in the schema or the grammar"
            raise ValueError(f"`{field}` is not supported: {cure}.")
    return options
