"""Python, the command and the server share one option table, one request builder and one engine."""

import contextlib
import functools
import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from nxd_generation import NeuronModelForCausalLM, deep_think
from nxd_generation.cli.main import main
from nxd_generation.requests.options import SPECS, TEXT_OPTIONS, Scope
from nxd_generation.text.detokenizer import Detokenizer
from tests.servers import in_thread, wait_until
from tests.tiny import answers, build_model, compile_model, pad, reference, run, tiny_tokenizer

TEXTS = ["abc, then more of it", "x", "abc, then something else"]
COMPILE_FLAGS = ["--backend", "cpu", "--batch_size", "4", "--sequence_length", "96"]
POISON = 7  # a token whose embedding is NaN, and which no greedy row chooses by itself


class FrontEnds:
    """One model behind all three."""

    compile_flags = COMPILE_FLAGS

    def __init__(self, folder, source, server, model):
        self.folder, self.source, self.server, self.model = folder, source, server, model

    def command(self, *words, stdin=""):
        """Its status, output and error output."""
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch("nxd_generation.cli.answering.load_model", return_value=self.model),
            mock.patch.object(sys, "stdin", io.StringIO(stdin)),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            status = main([words[0], str(self.folder), *map(str, words[1:]), *self.compile_flags])
        return status, out.getvalue(), err.getvalue()

    def from_python(self, texts, options):
        return answers(self.model, [tiny_tokenizer().encode(text) for text in texts], **options)

    def results(self, texts, options):
        path = self.folder / "prompts.jsonl"
        path.write_text("".join(json.dumps(each) + "\n" for each in texts))
        status, out, err = self.command("generate", "--raw", "--input", path, *as_flags(options))
        assert status == 0, err
        return [json.loads(line) for line in out.splitlines()]

    def from_file(self, texts, options):
        return [result["token_ids"] for result in self.results(texts, options | {"output_logprobs": True})]

    def choices(self, texts, options):
        status, text = self.server.raw("/v1/completions", {"prompt": texts, "output_logprobs": True} | options)
        assert status == 200, text
        return json.loads(text)["choices"]

    def from_http(self, texts, options):
        return [[token_ids()[name] for name in each["logprobs"]["tokens"]] for each in self.choices(texts, options)]


@functools.cache
def token_ids():
    return {Detokenizer(tiny_tokenizer()).name(token): token for token in range(len(tiny_tokenizer()))}


def as_flags(options):
    flags = []
    for name, value in options.items():
        if isinstance(value, bool) and name != "early_stopping":
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list) and name.endswith(("_tokens", "_token_id", "_token_ids")):
            flags += [f"--{name}", *value]
        else:
            flags.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
    return flags


@pytest.fixture(scope="module")
def front_ends(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("checkpoint"), build_model(tie_word_embeddings=False)
    source.generation_config.update(eos_token_id=0, max_new_tokens=10)
    source.get_input_embeddings().weight[POISON] = torch.nan
    source.get_output_embeddings().weight[POISON] = 0
    source.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    config = NeuronModelForCausalLM.get_neuron_config(folder, batch_size=4, sequence_length=96, prefill_buckets=[8])
    model = NeuronModelForCausalLM.from_pretrained(folder, config, "cpu")
    with in_thread(model, prefill_budget=8) as server:
        yield FrontEnds(folder, source, server, model)


SAMPLED = {"do_sample": True, "seed": 3, "top_k": 0, "temperature": 1.5}
SCHEMA = {"type": "array", "items": {"type": "integer"}, "maxItems": 2}
LETTERS = {"logit_bias": {str(token): 30 for token in tiny_tokenizer().convert_tokens_to_ids(list("wxyz"))}}
EARLY_EOS = {"eos_token_id": list(range(100, 160))}
MANY = list(range(8, 200))
CONFIDENCE = {"enable_conf": True, "window_size": 2}
# Each is a base, and options that must change its tokens.
CASES = [
    ({}, {"max_new_tokens": 3}),
    ({}, {"max_length": 25}),
    ({}, EARLY_EOS),
    (EARLY_EOS, {"min_new_tokens": 8}),
    (EARLY_EOS, {"min_length": 28}),
    (EARLY_EOS, {"ignore_eos": True}),
    ({"eos_token_id": [9]}, {"exponential_decay_length_penalty": [0, 3.0]}),
    ({}, {"max_time": 0}),
    (LETTERS, {"stop": "y"}),
    (LETTERS, {"stop_strings": "y"}),
    ({}, LETTERS),
    ({}, {"json_schema": SCHEMA}),
    ({}, {"response_format": {"type": "json_object"}}),
    ({}, {"guided_regex": "[0-9]{3}"}),
    ({}, {"guided_choice": "yes"}),
    ({}, {"guided_grammar": 'root ::= "a" [0-9]'}),
    ({}, {"allowed_token_ids": MANY[:9]}),
    (LETTERS, {"bad_words": "y"}),
    ({}, {"stop_token_ids": EARLY_EOS["eos_token_id"]}),
    ({}, SAMPLED),
    (SAMPLED, {"num_return_sequences": 2}),
    (SAMPLED, {"top_p": 0.5}),
    (SAMPLED, {"min_p": 0.3}),
    (SAMPLED, {"typical_p": 0.3}),
    (SAMPLED, {"epsilon_cutoff": 0.05}),
    (SAMPLED, {"eta_cutoff": 0.9}),
    pytest.param(SAMPLED, {"top_h": 0.3}, marks=pytest.mark.transformers5),
    (LETTERS, {"repetition_penalty": 3.0}),
    (LETTERS, {"presence_penalty": 40.0}),
    (LETTERS, {"frequency_penalty": 9.0}),
    (LETTERS, {"no_repeat_ngram_size": 1}),
    (LETTERS, {"encoder_no_repeat_ngram_size": 1}),
    ({}, {"encoder_repetition_penalty": 9.0}),
    ({}, {"sequence_bias": [[[9], 30.0]]}),
    ({}, {"bad_words_ids": [[token] for token in MANY]}),
    ({}, {"suppress_tokens": MANY}),
    ({}, {"begin_suppress_tokens": MANY}),
    ({}, {"forced_bos_token_id": 9}),
    ({}, {"forced_eos_token_id": [9]}),
    ({}, {"guidance_scale": 3.0}),
    ({"guidance_scale": 3.0}, {"negative_prompt_ids": [[20, 21, 22]]}),
    ({}, CONFIDENCE | {"threshold": 99.0}),
    (CONFIDENCE | {"threshold": 1.0}, {"confidence_measure": "candidates", "threshold": 99.0}),
    ({}, CONFIDENCE | {"deepconf_warmup_confidences": [1.0, 99.0], "deepconf_variant": "low"}),
    ({}, CONFIDENCE | {"deepconf_warmup_confidences": [1.0, 99.0], "deepconf_eta": 0.2}),
]


@pytest.mark.parametrize(("base", "options"), CASES, ids=lambda options: "+".join(options))
def test_the_same_prompts_and_options_give_the_same_tokens_everywhere(front_ends, base, options):
    expected = front_ends.from_python(TEXTS, base | options)
    assert expected != front_ends.from_python(TEXTS, base)
    if "max_time" in options:  # how far a row gets in no time depends on when its turn comes
        for ask in (front_ends.from_file, front_ends.from_http):
            assert ask(TEXTS[1:2], options) == expected[1:2]
        return
    assert front_ends.from_file(TEXTS, base | options) == expected
    assert front_ends.from_http(TEXTS, base | options) == expected


def test_those_cases_cover_the_table():
    covered = {name for case in CASES for name in getattr(case, "values", case)[1]}
    beams = {"num_beams", "length_penalty", "early_stopping"}
    drafts = {"block_verification", "fsd_threshold", "fsd_div_type"}
    change_no_token = {"output_logprobs", "top_logprobs", "output_confidences", "renormalize_logits", "cache_salt"}
    tested_below_or_elsewhere = (
        beams | drafts | change_no_token | {"chat_turn", "remove_invalid_values", "adapter_names"}
    )
    per_request = {name for name, spec in SPECS.items() if spec.scope is Scope.REQUEST} - set(TEXT_OPTIONS)
    assert per_request - covered == tested_below_or_elsewhere


def test_scores_are_the_same_everywhere(front_ends):
    options = {"top_logprobs": 3, "output_confidences": True}
    output = run(front_ends.model, [tiny_tokenizer().encode(TEXTS[0])], **options)
    (result,), (choice,) = front_ends.results(TEXTS[:1], options), front_ends.choices(TEXTS[:1], options)
    best = [pytest.approx(step, abs=1e-4) for step in output.top_logprobs[0].tolist()]
    assert [[logprob for _, logprob in step] for step in result["top_logprobs"]] == best
    assert [sorted(step.values(), reverse=True) for step in choice["logprobs"]["top_logprobs"]] == best
    assert result["confidences"] == pytest.approx(output.confidences[0].tolist(), abs=1e-4) == choice["confidences"]
    _, out, _ = front_ends.command("generate", "--raw", "-p", TEXTS[0], *as_flags(options))
    assert json.loads(out)["token_ids"] == result["token_ids"] == output.answers[0]


def test_beams_work_from_a_file_and_a_server_refuses_them_by_name(front_ends):
    options = {"num_beams": 3, "length_penalty": 0.5, "early_stopping": True}
    expected = reference(front_ends.source, [tiny_tokenizer().encode(text) for text in TEXTS], **options)
    assert [result["text"] for result in front_ends.results(TEXTS, options)] == tiny_tokenizer().batch_decode(
        expected, skip_special_tokens=True
    )
    status, text = front_ends.server.raw("/v1/completions", {"prompt": "a"} | options)
    assert status == 400 and "`num_beams` does not work in a server" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 1.5}, "`top_p` must be a finite number from 0 to 1"),
        ({"logit_bias": {"999": 1}}, "`logit_bias` holds the id 999"),
        ({"top_logprobs": 21}, "`top_logprobs` must be an integer from 0 to 20"),
        ({"json_schema": SCHEMA, "ignore_eos": True}, "`ignore_eos` cannot be used with `json_schema`"),
        ({"window_size": 3}, "`window_size` needs `enable_conf=True`"),
    ],
)
def test_a_mistake_gets_the_same_words_everywhere(front_ends, options, message):
    with pytest.raises(ValueError, match=message):
        front_ends.from_python(TEXTS, options)
    status, _, err = front_ends.command("generate", "-p", "a", *as_flags(options))
    assert status == 2 and message in err
    status, text = front_ends.server.raw("/v1/completions", {"prompt": "a"} | options)
    assert status == 400 and message in json.loads(text)["error"]["message"]


@pytest.mark.parametrize(
    "defaults",
    [{"guidance_scale": 3.0}, {"max_new_tokens": 4}, {"max_length": 26}, {"max_time": 0.0}, {"disable_compile": True}],
    ids=str,
)
def test_a_checkpoints_defaults_hold_everywhere(front_ends, monkeypatch, defaults):
    config = transformers.GenerationConfig(**{"eos_token_id": 0} | defaults)
    monkeypatch.setattr(front_ends.model, "generation_config", config)
    options = {} if defaults.keys() & {"max_length", "max_new_tokens"} else {"max_new_tokens": 9}
    monkeypatch.setattr(front_ends.source, "generation_config", config)
    expected = reference(front_ends.source, [tiny_tokenizer().encode(TEXTS[1])], **options)
    with in_thread(front_ends.model) as server:
        monkeypatch.setattr(front_ends, "server", server)
        for ask in (front_ends.from_python, front_ends.from_file, front_ends.from_http):
            assert ask(TEXTS[1:2], options) == expected


@pytest.mark.parametrize(
    ("defaults", "fields", "lengths"),
    [
        ({"min_new_tokens": 8}, {"max_tokens": 1}, [1, 1]),
        ({"max_length": 8}, {}, [7, 16]),
        ({"max_length": 8}, {"min_tokens": 12}, [12, 16]),
    ],
    ids=str,
)
def test_a_checkpoints_lengths_give_way_to_a_request_and_fit_each_prompt(
    front_ends, monkeypatch, defaults, fields, lengths
):
    monkeypatch.setattr(front_ends.model, "generation_config", transformers.GenerationConfig(**defaults))
    with in_thread(front_ends.model) as server:
        monkeypatch.setattr(front_ends, "server", server)
        assert [len(tokens) for tokens in front_ends.from_http(TEXTS[1:], fields)] == lengths


@pytest.mark.parametrize(
    "options", [{"guidance_scale": 3.0, "negative_prompt_ids": [[20, 21, 22]]}, {"max_time": 0}], ids=str
)
def test_echo_scores_the_whole_prompt_and_changes_no_token(front_ends, options):
    prompt = tiny_tokenizer().encode(TEXTS[0])
    (expected,) = front_ends.from_python(TEXTS[:1], options)
    front_ends.from_python(TEXTS[::-1], {})  # which leaves other tokens in every slot
    (echoed,) = front_ends.from_http(TEXTS[:1], options | {"echo": True})
    assert echoed == prompt + expected or ("max_time" in options and echoed == prompt)


def test_a_minimum_of_no_tokens_may_come_with_a_schema(front_ends):
    options = {"json_schema": SCHEMA}
    assert front_ends.from_http(TEXTS, options | {"min_tokens": 0}) == front_ends.from_python(TEXTS, options)


def test_the_second_turn_of_a_chat_prefills_only_what_is_new(front_ends):
    flags = as_flags(LETTERS | {"max_new_tokens": 5})
    front_ends.model.engine.forget_slots()
    _, out, err = front_ends.command("chat", *flags, stdin="hello there\nmore\n")
    first = tiny_tokenizer().encode(f"u:hello there;a:{out.splitlines()[0]}")
    assert f"{len(first) + len(';u:more;a:')} prompt tokens, {len(first) - 1} of them reused" in err
    assert front_ends.command("chat", *flags, "--no-prefix_reuse", stdin="hello there\nmore\n")[1] == out


def test_a_chat_turn_ends_at_the_tokenizers_eos_too_everywhere(tmp_path):
    source, messages = build_model(), [{"role": "user", "content": "hi"}]
    source.generation_config.update(eos_token_id=0, max_new_tokens=10)
    (whole,) = reference(source, [tiny_tokenizer().encode("u:hi;a:")])
    source.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    model = compile_model(source, sequence_length=96)
    model.tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model.tokenizer.eos_token = model.tokenizer.convert_ids_to_tokens(whole[3])
    with in_thread(model) as server:
        reply = server.chat(messages)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (4, "stop")
        assert server.complete("u:hi;a:").usage.completion_tokens == len(whole) > 4
    assert "4 new tokens" in FrontEnds(tmp_path, source, None, model).command("chat", stdin="hi\n")[2]
    (trace,) = deep_think(model, model.tokenizer, messages, mode="offline", budget=1, top_k=1).traces
    assert trace.tokens == whole[:4]


MIXED = [{}, SAMPLED, {"guidance_scale": 2.0}, {"json_schema": SCHEMA}, LETTERS | {"repetition_penalty": 2.0}]
some_texts = st.lists(st.sampled_from([*TEXTS, "abc, then more of it, and a further turn"]), min_size=1, max_size=3)
some_options = st.integers(0, len(MIXED) - 1)


@pytest.mark.slow
def test_calls_from_all_front_ends_with_aborts_and_errors_each_get_their_solo_answer(front_ends):
    model, server = front_ends.model, front_ends.server
    alone = compile_model(front_ends.source, batch_size=2, sequence_length=96)
    alone.tokenizer = tiny_tokenizer()

    @functools.cache
    def solo(text, index):
        return answers(alone, [tiny_tokenizer().encode(text)], **MIXED[index])[0]

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.pool, self.pending = ThreadPoolExecutor(), []

        @rule(texts=some_texts, index=some_options, prefix_reuse=st.booleans())
        def generate(self, texts, index, prefix_reuse):
            ours = front_ends.from_python(texts, MIXED[index] | {"prefix_reuse": prefix_reuse})
            assert ours == [solo(text, index) for text in texts]

        @rule(texts=some_texts, index=some_options)
        def answer_a_file(self, texts, index):
            assert front_ends.from_file(texts, MIXED[index]) == [solo(text, index) for text in texts]

        @rule(texts=some_texts, index=some_options)
        def post_without_waiting(self, texts, index):
            reply = self.pool.submit(front_ends.from_http, texts, MIXED[index])
            self.pending.append((reply, [solo(text, index) for text in texts]))

        @rule(text=st.sampled_from(TEXTS))
        def chat(self, text):
            out = front_ends.command("chat", "--output_logprobs", stdin=text + "\n")[1]
            assert json.loads(out)["token_ids"] == solo(f"u:{text};a:", 0)

        @rule(text=st.sampled_from(TEXTS))
        def think(self, text):
            options = SAMPLED | {"mode": "offline", "budget": 5, "max_new_tokens": 6, "logit_bias": {POISON: -100}}
            ours, expected = (deep_think(each, tiny_tokenizer(), text, **options) for each in (model, alone))
            assert [trace.tokens for trace in ours.traces] == [trace.tokens for trace in expected.traces]

        @rule(texts=some_texts)
        def score(self, texts):
            inputs = pad([tiny_tokenizer().encode(text) for text in texts])
            torch.testing.assert_close(model.score(**inputs), alone.score(**inputs), atol=1e-4, rtol=0)

        @rule(text=st.sampled_from(TEXTS))
        def search_beams(self, text):
            prompts = [tiny_tokenizer().encode(text)]
            assert answers(model, prompts, num_beams=2) == answers(alone, prompts, num_beams=2)

        @rule(text=st.sampled_from(TEXTS))
        def leave_in_mid_stream(self, text):
            body = {"prompt": text, "max_tokens": 60, "ignore_eos": True, "stream": True}
            with contextlib.closing(server.open("/v1/completions", body)) as connection:
                connection.getresponse().readline()

        @rule(texts=some_texts, steps=st.integers(0, 3))
        def interrupt(self, texts, steps):
            remaining = iter(range(steps))

            def criterion(input_ids, scores):
                if next(remaining, None) is None:
                    raise KeyboardInterrupt
                return False

            with pytest.raises(KeyboardInterrupt):
                front_ends.from_python(texts, {"stopping_criteria": [criterion], "prefix_reuse": True})

        @rule(text=st.sampled_from(TEXTS), over_http=st.booleans())
        def fail_with_nan(self, text, over_http):
            options = {"logit_bias": {str(POISON): 100}}
            if over_http:
                assert server.raw("/v1/completions", {"prompt": text} | options)[0] == 500
            else:
                with pytest.raises(RuntimeError, match="NaN"):
                    front_ends.from_python([text], options)

        @invariant()
        def replies_that_have_come_are_right(self):
            for reply, expected in self.pending:
                assert not reply.done() or reply.result() == expected

        def teardown(self):
            self.pool.shutdown()
            self.replies_that_have_come_are_right()
            wait_until(lambda: server.metric("slots_free") == 4)

    before = server.metric("reused_positions_total")
    run_state_machine_as_test(Machine, settings=settings(max_examples=15, stateful_step_count=20))
    assert server.metric("reused_positions_total") > before
