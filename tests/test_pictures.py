"""Pictures through Python, the command and the server, against transformers with the same processor."""

import base64
import functools
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from nxd_generation import NeuronModelForImageTextToText, deep_think
from nxd_generation.cli.arguments import parse_arguments
from nxd_generation.client.text_client import TextClient
from nxd_generation.server import admission
from nxd_generation.text.chat.messages import read_messages
from tests.chats import published_template
from tests.pictures.drawn import asking, data_url, header_only, hosting, noise, saved, url_part
from tests.processors import PROCESSOR_OF, save_checkpoint
from tests.servers import in_thread, wait_until
from tests.test_front_ends import FrontEnds
from tests.tiny import compile_model, neuron_config, tiny_model, tiny_tokenizer

FIRST, SECOND = noise(12, 8), noise(10, 14, seed=1)
SHAPES = {"sequence_length": 256, "max_num_images": 3}


def shown(*pictures, text="What is it?"):
    """In transformers' form."""
    return asking(*({"type": "image", "image": picture} for picture in pictures), text=text)


def sent(*pictures, text="What is it?"):
    return asking(*map(url_part, pictures), text=text)


def transformers_answer(source, processor, messages, images_kwargs=None, **options):
    """The prompt's tokens, and the answer's."""
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    pictures = [part["image"] for message in messages for part in message["content"] if "image" in part]
    keywords = {"images_kwargs": dict(images_kwargs or {}), "add_special_tokens": False}
    inputs = processor(text=[text], images=[pictures] if pictures else None, **keywords).convert_to_tensors("pt")
    source.model.rope_deltas = None  # Qwen keeps the last prompt's
    prompt = inputs["input_ids"][0].tolist()
    return prompt, source.generate(**inputs, **options)[0, len(prompt) :].tolist()


class Seeing(FrontEnds):
    compile_flags = ("--backend", "eager", "--sequence_length", "256", "--max_num_images", "3")

    def expected(self, messages, **images_kwargs):
        prompt, answer = transformers_answer(self.source, self.model.processor, messages, images_kwargs)
        return prompt, self.model.tokenizer.decode(answer)

    def said(self, messages, **options):
        return self.model.chat(messages, **options)["message"]["content"]

    def refusal(self, messages, path="/v1/chat/completions", **fields):
        status, text = self.server.raw(path, {"messages": messages} | fields)
        assert status == 400, text
        return json.loads(text)["error"]["message"]

    def file(self, picture, name="a picture.png"):
        (self.folder / name).write_bytes(saved(picture))
        return self.folder / name


@pytest.fixture(scope="module")
def of_family(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        source = save_checkpoint(folder, family)
        config = neuron_config(**SHAPES, vision_buckets=[64] if family == "qwen2_vl" else None)
        model = NeuronModelForImageTextToText.from_pretrained(folder, neuron_config=config, backend="eager")
        _ = model.processor  # it copies the chat template when it is first read, and a test may patch that
        return Seeing(folder, source, None, model)

    return make


@pytest.fixture(scope="module")
def seeing(of_family):
    front_ends = of_family("idefics3")
    with in_thread(front_ends.model, max_body_bytes=5000, max_image_bytes=50_000) as front_ends.server:
        yield front_ends


@pytest.mark.parametrize("family", PROCESSOR_OF)
def test_a_chat_gets_transformers_answer_however_the_pictures_are_given(of_family, family):
    ours = of_family(family)
    answers = [ours.expected(shown(*pictures))[1] for pictures in ((), (FIRST, SECOND), (SECOND, FIRST))]
    assert len(set(answers)) == 3
    assert ours.said([{"role": "user", "content": "What is it?"}]) == answers[0]
    assert ours.said(shown(FIRST, ours.file(SECOND))) == answers[1]
    assert ours.said(asking({"type": "image", "path": str(ours.file(SECOND))}, url_part(FIRST))) == answers[2]


@pytest.mark.parametrize(
    ("family", "settings", "refused"),
    [
        ("idefics3", {"do_image_splitting": False}, {"max_pixels": 9}),
        ("idefics3", {"size": {"longest_edge": 18}}, {"size": {"longest_edge": 5000}}),
        ("qwen2_vl", {"size": {"shortest_edge": 16, "longest_edge": 64}}, {"do_image_splitting": False}),
        ("gemma3", {"do_pan_and_scan": False}, {"do_resize": False}),
    ],
)
def test_settings_reach_the_processor_or_are_refused(of_family, family, settings, refused):
    ours = of_family(family)
    assert ours.said(shown(FIRST), mm_processor_kwargs=settings) == ours.expected(shown(FIRST), **settings)[1]
    with pytest.raises(ValueError, match="mm_processor_kwargs"):
        ours.said(shown(FIRST), mm_processor_kwargs=refused)


@pytest.mark.parametrize("size", [(300, 200), (600, 3), (3, 2)])
def test_qwens_pictures_are_scaled_to_fit_the_largest_bucket(of_family, size):
    assert of_family("qwen2_vl").said(shown(noise(*size)), mm_processor_kwargs={"min_pixels": 256})


@pytest.mark.parametrize(
    ("family", "token"),
    [
        ("idefics3", "<image>"),
        ("gemma3", "<start_of_image>"),
        ("gemma3", "<image_soft_token>"),
        ("qwen2_vl", "<|image_pad|>"),
        ("qwen2_vl", "<|video_pad|>"),
    ],
)
def test_a_text_cannot_take_a_pictures_place(of_family, family, token):
    halves = [{"type": "text", "text": half} for half in (token[:3], token[3:])]
    with pytest.raises(ValueError, match=f"spell `{re.escape(token)}`"):
        of_family(family).said(asking(*halves, url_part(FIRST)))


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl"])
def test_a_template_for_text_shows_pictures_too(of_family, family):
    template = "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}assistant: "
    ours = of_family(family)
    assert ours.said(shown(FIRST), chat_template=template) == ours.expected(shown(FIRST))[1]


@pytest.mark.templates
@pytest.mark.parametrize(
    ("family", "name"),
    [("idefics3", "idefics3"), ("idefics3", "smolvlm"), ("gemma3", "gemma3")]
    + [("qwen2_vl", name) for name in ("qwen2_5_vl", "qwen3_vl", "qwen3_5_nothink")],
)
def test_a_familys_own_template_shows_a_whole_conversation(of_family, monkeypatch, family, name):
    model = of_family(family).model
    monkeypatch.setattr(model.tokenizer, "chat_template", published_template(name))
    plain = {"system": "Be brief.", "assistant": "A cat."}
    strings = {role: {"role": role, "content": text} for role, text in plain.items()}
    parts = {role: {"role": role, "content": [{"type": "text", "text": text}]} for role, text in plain.items()}
    ours, theirs = ([each["system"], *shown(FIRST), each["assistant"], *shown(SECOND)] for each in (strings, parts))
    text = model.tokenizer.apply_chat_template(theirs, tokenize=False, add_generation_prompt=True)
    expected = model.processor(text=[text], images=[[FIRST, SECOND]], add_special_tokens=False)["input_ids"][0]
    requests = TextClient(model, {}).requests
    assert requests.tokenize(read_messages(ours, is_local=True), requests.options(True), 999).tokens == expected


def test_the_server_gives_transformers_answer_on_every_route(seeing):
    server = seeing.server
    prompt, expected = seeing.expected(shown(FIRST, SECOND))
    reply = server.chat(sent(FIRST, SECOND), n=2, logprobs=True, extra_body={"top_k": 1})
    assert [choice.message.content for choice in reply.choices] == [expected] * 2
    assert (reply.usage.prompt_tokens, len(reply.choices[1].logprobs.content)) == (len(prompt), 6)
    chunks = server.chat(sent(FIRST, SECOND), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    parts = [{"type": "input_image", "image_url": data_url(each), "detail": "auto"} for each in (FIRST, SECOND)]
    items = [{"role": "user", "content": [*parts, {"type": "input_text", "text": "What is it?"}]}]
    assert server.client.responses.create(model="tiny", input=items).output_text == expected
    assert json.loads(server.raw("/tokenize", {"messages": sent(FIRST, SECOND)})[1])["tokens"] == prompt
    assert expected in server.raw("/invocations", {"messages": sent(FIRST, SECOND)})[1]


def test_the_server_reuses_a_prefix_only_for_the_same_picture(seeing):
    def cached(picture):
        reply = seeing.server.chat(sent(picture), extra_body={"cache_salt": "own"})
        assert reply.choices[0].message.content == seeing.expected(shown(picture))[1]
        return reply.usage.prompt_tokens_details.cached_tokens, reply.usage.prompt_tokens

    cached(FIRST)
    assert cached(noise(12, 8, seed=2))[0] < 10
    reused, length = cached(FIRST)
    assert reused == length - 1


def test_pictures_go_with_schemas_and_tools(seeing, monkeypatch):
    config = transformers.GenerationConfig(eos_token_id=0)
    monkeypatch.setattr(seeing.model, "generation_config", config)
    schema = {"enum": ["cat", "dog"]}
    assert json.loads(seeing.said(shown(FIRST), json_schema=schema)) in schema["enum"]
    items = [
        {"role": "user", "content": "a"},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "1",
            "output": [{"type": "input_image", "image_url": data_url(FIRST)}],
        },
    ]
    options = {"chat_template": "chatml_tools", "mm_processor_kwargs": {"do_image_splitting": False}}
    with in_thread(seeing.model, options) as server:
        assert server.client.responses.create(model="tiny", input=items, max_output_tokens=1).usage.output_tokens == 1
        body = {"messages": sent(FIRST), "tools": [{"type": "function", "function": {"name": "look"}}]}
        text = seeing.model.tokenizer.decode(json.loads(server.raw("/tokenize", body)[1])["tokens"])
        assert '"look"' in text and text.count("<image>") == 9


@pytest.mark.parametrize(
    ("messages", "fields", "said"),
    [
        (sent(FIRST, b"SECRET"), {}, "`messages.0.content.1` is not a picture"),
        (sent(__file__), {}, "never read"),
        (sent(f"file://{__file__}"), {}, "never read"),
        (asking({"type": "image", "path": __file__}), {}, "only text and image_url"),
        (sent("http://127.0.0.1:0/SECRET"), {}, "allowed_media_domains"),
        (sent(FIRST), {"allowed_media_domains": ["127.0.0.1"]}, "start the server with"),
        (asking(url_part(FIRST, detail="fine")), {}, "`detail`"),
        ([{"role": "system", "content": [url_part(FIRST)]}], {}, "user's message"),
        (sent(text="<image>"), {}, "there is no picture"),
        ([{"role": "user", "content": "a", "images": [data_url(FIRST)]}], {}, "`messages.0.images` is not supported"),
        (asking(url_part(FIRST) | {"max_pixels": 9}), {}, "`max_pixels`, but all pictures are scaled alike"),
        # Nothing is decoded for these, or they would be called damaged.
        (sent(*[header_only(9, 9)] * 4), {}, "`max_num_images` is 3"),
        (sent(*[header_only(8300, 8300)] * 3), {}, "pixels in all"),
        (sent(header_only(9, 9)), {"mm_processor_kwargs": {"size": {"longest_edge": 400}}}, "its pictures take"),
        (sent(header_only(9, 9)), {"truncate_prompt_tokens": 30}, "`truncate_prompt_tokens` would cut a picture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_server_refuses_by_name_and_quotes_no_picture(seeing, messages, fields, said):
    message = seeing.refusal(messages, **fields)
    assert said in message and not re.search("SECRET|U0VDUkVU|iVBOR", message)


@pytest.mark.parametrize(("side", "spare"), [("left", len("user: ") - 1), ("right", len("What is it?assistant: ") - 1)])
def test_only_text_is_truncated(seeing, side, spare):
    prompt, _ = seeing.expected(shown(FIRST))
    fields = {"truncation_side": side, "truncate_prompt_tokens": len(prompt) - spare}
    tokens = json.loads(seeing.server.raw("/tokenize", {"messages": sent(FIRST)} | fields)[1])["tokens"]
    assert tokens == (prompt[spare:] if side == "left" else prompt[:-spare])
    fields["truncate_prompt_tokens"] -= 1
    assert "would cut a picture" in seeing.refusal(sent(FIRST), **fields)


def test_only_pictures_that_fit_are_counted(seeing):
    settings = {"size": {"longest_edge": 400}}
    assert "its pictures take" in seeing.refusal(sent(FIRST), "/tokenize", mm_processor_kwargs=settings)


@pytest.mark.parametrize(("family", "count"), [("idefics3", 2), ("qwen2_vl", 3)])
def test_a_prompt_that_is_too_long_names_settings_only_if_it_fits_with_them(of_family, family, count):
    ours = of_family(family)
    pictures = [noise(32, 32)] * count
    with pytest.raises(ValueError, match="its pictures take") as refusal:
        ours.said(shown(*pictures, text="1" * 190))
    settings = json.loads(re.search("{.*}", str(refusal.value))[0])
    assert ours.said(shown(*pictures, text="1" * 190), mm_processor_kwargs=settings)
    with pytest.raises(ValueError, match=r"less text\.$"):
        ours.said(shown(*pictures, text="1" * 229))


def test_transformers_parts_take_base64_as_bytes_and_a_detail(of_family):
    ours = of_family("qwen2_vl")
    assert ours.said(asking({"type": "image", "base64": base64.b64encode(saved(FIRST))})) == ours.said(shown(FIRST))
    with pytest.raises(ValueError, match="too long for a path. If it is base64"):
        ours.said(shown(base64.b64encode(saved(noise(64, 64))).decode()))
    thin = noise(2000, 10)
    for part in ({"type": "image", "image": thin}, url_part(thin)):
        assert ours.said(asking(part | {"detail": "low"})) == ours.said(shown(thin.resize((512, 3), reducing_gap=2)))


def test_low_detail_scales_a_picture_down(seeing):
    large = noise(8, 4).resize((1024, 512))
    small = large.copy()
    small.thumbnail((512, 512))
    assert seeing.said(asking(url_part(large, detail="low"))) == seeing.expected(shown(small))[1]


def test_a_body_has_further_room_for_pictures_alone(seeing):
    assert seeing.server.chat(sent(noise(60, 60))).choices
    for messages in (sent(noise(150, 150)), sent(FIRST, text="a" * 5000)):
        assert seeing.server.raw("/v1/chat/completions", {"messages": messages})[0] == 413


def test_the_queue_holds_only_so_many_pictures(seeing, monkeypatch):
    monkeypatch.setattr(admission, "MAX_HELD_PICTURE_BYTES", 1)
    worker = seeing.server.worker
    with ThreadPoolExecutor() as pool:
        with mock.patch.object(worker, "submit") as held:
            first = pool.submit(seeing.server.chat, sent(FIRST))
            wait_until(lambda: held.called)
            refused = seeing.server.raw("/v1/chat/completions", {"messages": sent(SECOND)})
            counted = [seeing.server.raw("/tokenize", {"messages": each})[0] for each in (sent(SECOND), sent())]
        worker.submit(*held.call_args.args)
        assert first.result().choices and refused[0] == 429 and counted == [429, 200]
    wait_until(lambda: seeing.server.raw("/v1/chat/completions", {"messages": sent(SECOND)})[0] == 200)


def test_a_listed_host_is_fetched_from_and_holds_up_no_other_request(seeing, monkeypatch):
    may_answer = threading.Event()
    pages = {"/a": lambda handler: may_answer.wait(120) and handler.reply(200, saved(FIRST))}
    with (
        hosting(pages) as (url, asked),
        in_thread(seeing.model, {"allowed_media_domains": ["127.0.0.1"]}) as server,
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(server.chat, sent(f"{url}/a"))
        wait_until(lambda: asked)
        assert server.chat(sent(SECOND)).choices and not waiting.done()
        monkeypatch.setattr(admission, "MAX_HELD_PICTURE_BYTES", 1)  # which a body that waits counts against
        assert server.raw("/v1/chat/completions", {"messages": sent(SECOND)})[0] == 429
        may_answer.set()
        assert waiting.result().choices[0].message.content == seeing.expected(shown(FIRST))[1]


def test_hosts_can_be_listed_in_vllms_spelling_and_before_the_model():
    args = parse_arguments(["serve", "--allowed-media-domains", "localhost", "127.0.0.1", "model"])
    assert (args.allowed_media_domains, args.model) == (["localhost", "127.0.0.1"], "model")


def test_several_files_after_one_flag_are_explained(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["generate", "model", "--image", "1.png", "2.png"])
    assert "Each picture needs its own --image" in capsys.readouterr().err


def test_a_model_for_text_refuses_pictures_by_name():
    model = compile_model(tiny_model())
    model.tokenizer = tiny_tokenizer()
    with pytest.raises(ValueError, match="`messages.0.content.0` is a picture, and this model takes only text"):
        model.chat(shown(FIRST))
    with pytest.raises(ValueError, match="`mm_processor_kwargs` is for pictures"):
        model.chat(shown(), mm_processor_kwargs={"max_pixels": 9})


def test_generate_and_think_take_files(seeing):
    flags = ["--image", seeing.file(FIRST, "1.png"), "--image", seeing.file(SECOND, "2.png"), "-p", "What is it?"]
    _, answer = transformers_answer(seeing.source, seeing.model.processor, shown(FIRST, SECOND))
    assert seeing.command("generate", *flags)[:2] == (0, seeing.model.tokenizer.decode(answer) + "\n")
    assert "2 traces" in seeing.command("think", *flags, "--budget", 2, "--max_new_tokens", 2)[1]
    options = {"mode": "offline", "budget": 1, "top_k": 1, "max_new_tokens": 6}
    assert deep_think(seeing.model, seeing.model.tokenizer, shown(FIRST, SECOND), **options).traces[0].tokens == answer
    assert "`--image` (gone.png) cannot be read" in seeing.command("generate", "--image", "gone.png", "-p", "a")[2]
    assert "needs a chat template" in seeing.command("generate", *flags, "--raw")[2]


def test_a_conversation_takes_pictures_on_its_way_and_reuses_them(seeing):
    lines = f"What is it?\n/image gone.png\n/image '{seeing.file(SECOND)}'\nAnd this?\n"
    status, out, err = seeing.command("chat", "--image", seeing.file(FIRST, "1.png"), stdin=lines)
    prompt, first = seeing.expected(shown(FIRST))
    history = [*shown(FIRST), {"role": "assistant", "content": [{"type": "text", "text": first}]}]
    assert (status, out.split()) == (0, [first, seeing.expected(history + shown(SECOND, text="And this?"))[1]])
    assert "(gone.png) cannot be read" in err and int(re.findall(r"(\d+) of them reused", err)[-1]) >= len(prompt)

    lines = f"/image {seeing.file(FIRST)}\na\n" * 4
    _, out, err = seeing.command("chat", "--mm_processor_kwargs", '{"do_image_splitting": false}', stdin=lines)
    assert len(out.split()) == 4 and "oldest 1 turn(s), to fit the limits on pictures" in err

    _, out, err = seeing.command("chat", stdin=f"/image {seeing.file(FIRST)}\n<image>\nWhat is it?\n")
    assert out.split() == [seeing.expected(shown())[1]] and "its pictures are no longer attached" in err


def test_a_rows_picture_may_be_in_a_column_beside_its_prompt(seeing):
    first, second = seeing.file(FIRST, "1.png"), seeing.file(SECOND, "2.png")
    path = seeing.folder / "rows.csv"
    path.write_text(f"prompt,Image path\nWhat is it?,{first}\nWhat is it?,\n")
    answers = [json.loads(line)["text"] for line in seeing.command("generate", "--input", path)[1].splitlines()]
    assert answers == [seeing.expected(shown(FIRST))[1], seeing.expected(shown())[1]]

    path = path.with_suffix(".jsonl")
    path.write_text(json.dumps({"prompt": "What is it?", "images": [str(second), str(first)]}))
    assert (
        json.loads(seeing.command("generate", "--input", path)[1])["text"] == seeing.expected(shown(SECOND, FIRST))[1]
    )
    path.write_text(json.dumps({"messages": shown(), "image": str(first)}))
    assert "`image` goes with a `prompt`" in seeing.command("generate", "--input", path)[2]


def test_a_file_of_prompts_has_pictures_in_both_formats(seeing):
    def results(*rows):
        path = seeing.folder / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        _, out, err = seeing.command("generate", "--input", path)
        return list(map(json.loads, out.splitlines())) or err

    def request(picture):
        return {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": sent(picture)}}

    expected = [seeing.expected(shown(picture))[1] for picture in (FIRST, SECOND)]
    own = results({"messages": shown(str(seeing.file(FIRST)))}, {"messages": sent(SECOND)})
    assert [row["text"] for row in own] == expected
    assert results(request(FIRST))[0]["response"]["body"]["choices"][0]["message"]["content"] == expected[0]
    assert re.search("line 1: .* never read", results(request(str(seeing.file(FIRST)))))


WITHOUT_PILLOW = """
import sys
sys.modules["PIL"] = None
from nxd_generation.cli.main import main
words = ["generate", sys.argv[1], "--backend", "eager", "-p", "What is it?"]
assert (main(words), main([*words, "--image", "a.png"])) == (0, 2)
"""


@pytest.mark.slow
@pytest.mark.any_stack
def test_only_pictures_need_pillow(seeing):
    done = subprocess.run([sys.executable, "-c", WITHOUT_PILLOW, seeing.folder], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, seeing.expected(shown())[1]), done.stderr
    assert "nxd-generation[images]" in done.stderr


def drawn(shape, colour):
    picture = Image.new("RGB", (640, 480), "white")
    getattr(ImageDraw.Draw(picture), shape)((200, 120, 440, 360), fill=colour)
    return picture


@pytest.mark.checkpoint
def test_smolvlm_gives_the_openai_client_transformers_greedy_tokens():
    name, one_tile = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
    source = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name)
    config = NeuronModelForImageTextToText.get_neuron_config(name, batch_size=1, sequence_length=256)
    model = NeuronModelForImageTextToText.from_pretrained(name, neuron_config=config, backend="cpu")
    question = "What colour is the shape?"
    with in_thread(model) as server:
        for shape, colour in (("ellipse", "red"), ("rectangle", "blue")):
            picture = drawn(shape, colour)
            expected = transformers_answer(
                source, processor, shown(picture, text=question), one_tile, max_new_tokens=12
            )
            fields = {"mm_processor_kwargs": one_tile, "return_token_ids": True}
            reply = server.chat(sent(picture, text=question), max_tokens=12, extra_body=fields)
            assert (reply.prompt_token_ids, reply.choices[0].token_ids) == expected
            assert colour in reply.choices[0].message.content.lower()
