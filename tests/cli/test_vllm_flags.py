"""`vllm serve`'s command lines, and flags from the environment."""

import re
import shlex
from pathlib import Path

import pytest

from nxd_generation.cli.arguments import parse_arguments
from nxd_generation.cli.commands.serve import make_worker
from nxd_generation.cli.vllm_flags import ALIASES, FLAGS, apply_vllm_flags


def serve(line):
    args = parse_arguments(["serve", *shlex.split(line)])
    apply_vllm_flags(args)
    ignored = ("always_on", "speculative_config", "override_generation_config", "paths")
    return {name: value for name, value in vars(args).items() if name not in ignored}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-model-len 4K --max_num_seqs 3 -tp 2", "--sequence_length 4096 --batch_size 3 --num_cores 2"),
        ("--max_model_len auto --dtype auto --enable-auto-tool-choice", ""),
        ("--dtype half --no-enable-prefix-caching", "--torch_dtype float16 --no-prefix_reuse"),
        ("--max-num-batched-tokens 2k --disable-log-requests", "--prefill_budget 2000 --request_log none"),
        ("""--default-chat-template-kwargs '{"a": 1}'""", """--chat_template_kwargs '{"a": 1}'"""),
        ("""--override-generation-config '{"top_p": 0.5}'""", "--top_p 0.5"),
        ("""--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""", "--prompt_lookup_num_tokens 3"),
        (
            """--speculative-config '{"model": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2}'""",
            "--prompt_lookup_num_tokens 3",
        ),
        (
            """--speculative-config '{"model": "d", "num_speculative_tokens": 3}'""",
            "--draft_model d --speculation_length 4",
        ),
        (
            """--speculative-config '{"method": "eagle3", "model": "head", "num_speculative_tokens": 2}'""",
            "--draft_model head --speculation_length 3",
        ),
    ],
)
def test_vllms_flags_are_ours(theirs, ours):
    assert serve(f"model {theirs}") == serve(f"model {ours}")


def test_vllms_own_defaults_sample(checkpoint):
    worker = make_worker(
        parse_arguments(["serve", str(checkpoint), "--backend", "eager", "--generation-config", "vllm"])
    )
    worker.start()
    worker.settled.wait()
    worker.stop()
    options = worker.preparer.text_requests.options(is_chat=True)
    assert (options.is_sampled, options.temperature, options.top_k) == (True, 1, 0)


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("--gpu-memory-utilization 0.9", "--max_num_seqs"),
        ("--trust-remote-code", "leave it out"),
        ("--pipeline_parallel_size=2", "--tensor_parallel_size"),
        ("--compilation-config.level 3", "--backend eager"),
        ("--max-model-lenn 3", "Did you mean `--max_model_len`"),
        ("""--speculative-config '{"method": "eagle3"}'""", "the `method` ngram"),
        ("--tool-call-parser pythonic", "must be one of auto, none, hermes"),
    ],
)
def test_the_others_are_refused_with_the_cure(command, checkpoint, flags, cure):
    status, _, error = command("serve", checkpoint, *shlex.split(flags))
    assert status == 2 and cure in error


def test_the_model_may_follow_a_name_or_a_key_and_never_becomes_one(monkeypatch, command):
    assert serve("--api_key k model") == serve("model --api-key k")
    assert serve("--served_model_name a model --api_key k") == serve("model --served_model_name a --api_key k")
    assert serve("model --served-model-name a b")["served_model_name"] == ["a", "b"]
    monkeypatch.setenv("NXD_SERVE_MODEL", "other")
    for flags, words in (("--api-key k hidden", "Give MODEL before"), ("--api-keys hidden", "Did you mean")):
        status, _, error = command("serve", *flags.split())
        assert status == 2 and words in error and "hidden" not in error


def test_vllms_variable_for_the_key_guards_the_server(monkeypatch, checkpoint):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    monkeypatch.setenv("NXD_SERVE_TRUST_REMOTE_CODE", "false")
    assert make_worker(parse_arguments(["serve", str(checkpoint)])).settings.api_key == "k"


def test_flags_outrank_variables_and_sagemakers_count_only_without_a_model(monkeypatch, command):
    variables = {"PORT": "1", "PREFIX_REUSE": "false", "BATCH_BUCKETS": "1 2", "API_KEY": "-a key", "MODEL": "saved"}
    for name, value in variables.items():
        monkeypatch.setenv(f"NXD_SERVE_{name}", value)
    monkeypatch.setenv("SM_ON_PORT", "2")
    args = serve("")
    assert [args[name.lower()] for name in variables] == [2, False, [1, 2], ["-a key"], "saved"]
    assert (serve("model")["port"], serve("model")["model"], serve("--port 3")["port"]) == (1, "model", 3)
    monkeypatch.setenv("NXD_SERVE_API_KYE", "hidden")
    status, _, error = command("serve")
    assert status == 2 and "NXD_SERVE_API_KYE. Did you mean `--api_key`" in error and "hidden" not in error


def test_the_docs_list_every_one():
    page = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    listed = {name.replace("-", "_") for name in re.findall(r"`--?([\w-]+)", page)}
    assert {flag.name for flag in (*ALIASES, *FLAGS)} <= listed
