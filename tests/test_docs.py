"""Runs the examples in the README and the docs, and holds their tables against the code."""

import io
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from nxd_generation import NeuronModelForCausalLM, NxDNeuronConfig
from nxd_generation.api.bodies import ChatBody, CompletionBody, parse
from nxd_generation.cli import answering
from nxd_generation.cli.arguments import parse_arguments
from nxd_generation.cli.commands.serve import make_worker
from nxd_generation.cli.main import main
from nxd_generation.engine.engine import Engine
from nxd_generation.graphs.table import GRAPH_TYPES
from nxd_generation.modeling.families import ENCODER_DECODERS, FAMILIES, MULTIMODAL
from nxd_generation.modeling.state import SlotState
from nxd_generation.modeling.vision.configs import WITH_TOWER
from nxd_generation.requests.options import SPECS
from tests import tiny, vision_models
from tests.speech.recordings import SENTENCE, speak

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page, language):
    lines = "".join(blocks(page, language)).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("nxd-generation ")]


@pytest.mark.checkpoint
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") or commands(p, "sh")], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hello.wav").write_bytes(speak(SENTENCE))
    exec("".join(blocks(page, "python")), {})
    for arguments in commands(page, "sh"):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Say hi.\n"))
        assert main(arguments) == 0, arguments


def test_commands_that_need_a_chip_or_minutes_parse():
    """Those are the ones in `bash` blocks."""
    for page in PAGES:
        for arguments in commands(page, "bash"):
            assert parse_arguments(arguments).command == arguments[0]


def test_the_support_table_lists_the_families_that_are_tested():
    rows = re.findall(r"^\| [^|`]+ \| (`.*?) \|", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    listed = set(re.findall(r"`(\w+)`", " ".join(rows))) - {"model_type"}
    assert listed == {*FAMILIES, *MULTIMODAL, *WITH_TOWER, *ENCODER_DECODERS}
    assert set(FAMILIES) == set(tiny.FAMILIES) and set(WITH_TOWER) == set(vision_models.FAMILIES)


def test_the_architecture_page_names_every_package_graph_and_kind_of_state():
    def kinds(base):
        own = [each for each in base.__subclasses__() if each.__module__.startswith("nxd_generation")]
        return {kind.__name__ for kind in own if not kind.__subclasses__()}.union(*map(kinds, own))

    source = ROOT / "src/nxd_generation"
    page = (ROOT / "docs/architecture.md").read_text()
    names = {path.parent.name for path in source.glob("*/__init__.py")}
    names |= {graph.__name__ for graph in GRAPH_TYPES} | kinds(SlotState)
    assert [name for name in names if f"`{name}`" not in page] == []
    files = re.findall(r"`([\w/]+\.(?:py|h|cpp))`", page)
    assert [name for name in files if not (any(source.rglob(name)) or (ROOT / name).exists())] == []


def test_the_manual_workflow_passes_flags_that_exist():
    workflow = (ROOT / ".github/workflows/neuron-compile.yml").read_text()
    command = re.sub(r"\$\{\{.*?\}\}", "inf2", workflow[workflow.index("nxd-generation check") :])
    assert parse_arguments(command.split()[1:]).compile


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_option_is_named():
    pages = ("generate.md", "speculation.md", "deepconf.md", "encoder-decoder.md", "tools.md", "adapters.md")
    text = "".join((ROOT / "docs" / name).read_text() for name in pages)
    assert [name for name in SPECS if not re.search(rf"`{name}[`=]", text)] == []


MODEL_LENGTH = 8192  # above every default


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """It samples, so that top-k applies. Its dtype is no default, and it sets no length or filter."""
    folder = tmp_path_factory.mktemp("checkpoint")
    model = tiny.build_model(max_position_embeddings=MODEL_LENGTH).half()
    model.generation_config.do_sample = True
    model.save_pretrained(folder)
    tiny.tiny_tokenizer().save_pretrained(folder)
    return folder


def stated_defaults(heading):
    """One column of the table in concepts.md, by setting."""
    lines = re.findall(r"^\| (.*) \|$", (ROOT / "docs/concepts.md").read_text(), re.MULTILINE)
    header, *rows = [line.split(" | ") for line in lines]
    (column,) = [index for index, cell in enumerate(header) if f"`{heading}`" in cell]
    return {row[0].strip("`"): row[column] for row in rows}


def real_defaults(config, request, follows_model=True):
    """The same, in the table's words."""
    yes_or_no = {True: "yes", False: "no"}
    length = config.sequence_length
    return {
        "batch_size": str(config.batch_size),
        "sequence_length": f"the model's, up to {length}" if follows_model else str(length),
        "torch_dtype": {torch.float16: "the checkpoint's", torch.bfloat16: "bfloat16"}[config.torch_dtype],
        "on_device_sampling": yes_or_no[config.on_device_sampling],
        "token_masks": yes_or_no[config.token_masks],
        "prompt_scoring": yes_or_no[config.prompt_scoring],
        "max_new_tokens": str(request.max_length - request.params.prompt_length),
        "top_k": str(request.params.top_k),
        "prefix_reuse": yes_or_no[request.prefix_reuse],
    }


class Reached(BaseException):
    """Ends a call that need not go on."""


def first_request(call):
    """What `call` gives the engine first."""
    with mock.patch.object(Engine, "add", side_effect=Reached) as add, pytest.raises(Reached):
        call()
    return add.call_args.args[0]


@pytest.fixture
def loaded_config():
    """A function that gives the config with which a command has loaded its model."""
    with mock.patch.object(answering, "load_model", wraps=answering.load_model) as load_model:
        yield lambda: load_model.call_args.args[2]


@pytest.mark.parametrize("heading", ["NxDNeuronConfig()", "get_neuron_config"])
def test_the_table_has_the_defaults_of_python(checkpoint, heading):
    follows_model = heading == "get_neuron_config"
    config = NeuronModelForCausalLM.get_neuron_config(checkpoint) if follows_model else NxDNeuronConfig()
    model = NeuronModelForCausalLM.from_pretrained(checkpoint, config, "eager")
    request = first_request(lambda: model.generate(torch.tensor([[5, 6]])))
    assert stated_defaults(heading) == real_defaults(config, request, follows_model)


@pytest.mark.parametrize("name", ["generate", "chat", "think"])
def test_the_table_has_the_defaults_of_the_commands(checkpoint, loaded_config, monkeypatch, name):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Say hi.\n"))
    request = first_request(lambda: main([name, str(checkpoint), "--backend", "eager"]))
    assert stated_defaults(name) == real_defaults(loaded_config(), request)


def test_the_table_has_the_defaults_of_the_server(checkpoint, loaded_config):
    worker = make_worker(parse_arguments(["serve", str(checkpoint), "--backend", "eager"]))
    worker.start()
    worker.settled.wait()
    worker.stop()
    assert worker.failure is None
    (completion,) = worker.preparer.prepare(parse(CompletionBody, {"prompt": "hi"})).requests
    (chat,) = worker.preparer.prepare(parse(ChatBody, {"messages": [{"role": "user", "content": "hi"}]})).requests

    real = real_defaults(loaded_config(), completion)
    real["max_new_tokens"] += " for a completion, the rest of the slot for a chat"
    assert stated_defaults("serve") == real
    assert chat.max_length == loaded_config().sequence_length
