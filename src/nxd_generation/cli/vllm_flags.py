"""The flags of `vllm serve` that are not ours under the same name. docs/vllm.md has the table."""

import argparse
import re
from typing import Any

from .flags import YES_OR_NO, Flag, add_flags, names_of
from .generation_flags import json_or_file

_DTYPES = {"auto": None, "half": "float16", "float": "float32"}
_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_MODEL_METHODS = (None, "draft_model", "eagle3")  # the model's own config says which it is
_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


def _count(text: str) -> int | None:
    """None leaves the choice to us."""
    if text in ("auto", "-1"):
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"give a number such as 4096 or 4K; got {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])


# Each is another name for the flag that its `dest` stands for.
ALIASES = (
    Flag("max_model_len", "", dest="sequence_length", type=_count),
    Flag("max_num_seqs", "", dest="batch_size", type=int),
    Flag("tp", "", alias="-tp", dest="tp_degree", type=int),
    Flag("dtype", "", dest="torch_dtype", type=lambda name: _DTYPES.get(name, name)),
    Flag("download_dir", "", dest="cache_dir"),
    Flag("enable_prefix_caching", "", dest="prefix_reuse", action=YES_OR_NO),
    Flag("max_num_batched_tokens", "", dest="prefill_budget", type=_count),
    Flag("max_num_queued_reqs", "", dest="max_queue", type=int),
    Flag("shutdown_timeout", "", dest="drain_seconds", type=int),
    Flag("default_chat_template_kwargs", "", dest="chat_template_kwargs", type=json_or_file),
    Flag("enable_log_requests", "", dest="always_on", action=YES_OR_NO),  # there it adds the prompts to the log
    *(
        Flag(name, "", dest="request_log", action="store_const", const="none")
        for name in ("disable_log_requests", "disable_uvicorn_access_log")
    ),
    *(
        Flag(name, "", dest="always_on", action="store_true")
        for name in ("enable_chunked_prefill", "enable_request_id_headers", "enable_prompt_tokens_details")
    ),
)
FLAGS = (
    Flag("enable_auto_tool_choice", "it always is", dest="always_on", action="store_true"),
    Flag("enable_lora", "make room for adapters, as --lora_modules and --lora_folder do", action=YES_OR_NO),
    Flag("generation_config", "vllm samples, and sets the checkpoint's defaults aside", choices=("auto", "vllm")),
    Flag("override_generation_config", "defaults for sampling and max_new_tokens", type=json_or_file, metavar="JSON"),
    Flag("speculative_config", "a draft `model` or head, or the `method` ngram", type=json_or_file, metavar="JSON"),
)

_FIXED_MEMORY = "memory is fixed by --max_num_seqs and --max_model_len, and `nxd-generation plan` says what fits"
_REPLICAS = "run several servers, or split the model with --tensor_parallel_size"
_PROXY = "put a proxy in front of the server"
_COMPILED = "all graphs are compiled at the start; --backend eager runs them without that"
# By a pattern for the name, what to do instead.
REFUSED = {
    "gpu_memory_utilization|swap_space|block_size|num_gpu_blocks.*|kv_cache_memory.*|.*offload.*": _FIXED_MEMORY,
    "pipeline_parallel_size|pp|dp|data_parallel.*|enable_expert_parallel|distributed_.*|nnodes": _REPLICAS,
    "ssl_.*|allowed_(origins|methods|headers)|allow_credentials|root_path|middleware|uds": _PROXY,
    "enforce_eager|compilation_config|.*cudagraph.*|max_seq_len_to_capture": _COMPILED,
    "trust_remote_code": "no checkpoint's own code is ever run, so leave it out",
    "tokenizer|tokenizer_mode|tokenizer_revision": "save the tokenizer in the model's folder",
    "max_cpu_loras": "every loaded adapter stays in the host's memory, so leave it out",
    ".*lora.*": "adapters are set by --lora_modules, --lora_folder, --max_loras and --max_lora_rank alone",
    "load_format|config_format": "checkpoints are read from safetensors with a config.json, so leave it out",
    "hf_token": "set HF_TOKEN",
    "hf_overrides|rope_scaling|rope_theta": "change the checkpoint's config.json",
    "device|override_neuron_config|additional_config": "choose --backend, and see the flags for compiling in --help",
    "task|runner|convert": "the checkpoint decides that, and --embeddings adds embeddings",
    "config": "give the flags themselves, or set NXD_SERVE_ variables",
    "async_scheduling": "use --async_mode",
    "max_logprobs": "the limit is always 20",
    "disable_log_stats|uvicorn_log_level|max_log_len|enable_log_outputs": "the one log is set by --request_log",
    "structured_outputs_config|guided_decoding_backend": "llguidance is the only back end for grammars",
    "(tool|reasoning)_parser_plugin": "only the formats of --tool_call_parser and --reasoning_parser are known",
    "no_enable_chunked_prefill": "raise --max_num_batched_tokens to the length of a slot",
    "scheduling_policy": "requests are served in order of arrival",
    "limit_mm_per_prompt": "use --max_num_images",
    "allowed_local_media_path": "the server never reads a client's paths, so send `data:` URLs",
    ".*mm_.*|.*media.*": "pictures are set by --mm_processor_kwargs and --allowed_media_domains alone",
}


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    about = "These work too, as do its names for ours, such as --max_model_len and --max_num_seqs. See docs/vllm.md."
    group = parser.add_argument_group("vLLM's flags", about)
    add_flags(group, ALIASES, hidden=names_of(ALIASES))
    add_flags(group, FLAGS)


def cure_for(flag: str) -> str | None:
    """For one of vLLM's flags that has no meaning here."""
    name = re.split("[=.]", flag)[0].lstrip("-").replace("-", "_")
    return next((cure for pattern, cure in REFUSED.items() if re.fullmatch(pattern, name)), None)


def apply_vllm_flags(args: argparse.Namespace) -> None:
    """Sets our flags from those of vLLM's that stand for several. One of ours that was given wins."""
    values = _sampling_flags(args.override_generation_config) | _draft_flags(args.speculative_config)
    if args.generation_config == "vllm":
        args.unset = [*(args.unset or ()), *_SAMPLING_DEFAULTS]
        values["do_sample"] = True
    for name, value in values.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def _sampling_flags(config: Any) -> dict[str, Any]:
    return {} if config is None else _checked("--override_generation_config", config, _SAMPLING_DEFAULTS)


def _draft_flags(config: Any) -> dict[str, Any]:
    if config is None:
        return {}
    keys = ("method", "model", "num_speculative_tokens", "prompt_lookup_max", "prompt_lookup_min")
    config = _checked("--speculative_config", config, keys)
    if config.get("model") in ("ngram", "[ngram]"):
        config = config | {"method": "ngram"}
    match config:
        case {"method": "ngram", "num_speculative_tokens": int(count)}:
            return {"prompt_lookup_num_tokens": count, "max_matching_ngram_size": config.get("prompt_lookup_max")}
        case {"model": str(model), "num_speculative_tokens": int(count)} if config.get("method") in _MODEL_METHODS:
            return {"draft_model": model, "speculation_length": count + 1}
    raise ValueError(
        "--speculative_config needs `num_speculative_tokens`, and a draft `model` or the `method` ngram. "
        "With a `model`, the `method` may be draft_model or eagle3."
    )


def _checked(flag: str, config: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(config, dict) or config.keys() - keys:
        raise ValueError(f"{flag} must be an object with only these keys: {', '.join(keys)}.")
    return config
