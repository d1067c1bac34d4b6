"""Runs the examples in the README and the docs."""

import io
import re
import shlex
import sys
from pathlib import Path

import pytest

from nxd_generation.cli.arguments import parse_arguments
from nxd_generation.cli.main import main
from nxd_generation.modeling.families import FAMILIES, MULTIMODAL
from tests import tiny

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
    exec("".join(blocks(page, "python")), {})
    for arguments in commands(page, "sh"):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Say hi.\n"))
        assert main(arguments) == 0, arguments


def test_commands_that_need_a_chip_or_minutes_parse():
    """Those are the ones in `bash` blocks."""
    for page in PAGES:
        for arguments in commands(page, "bash"):
            assert parse_arguments(arguments).command == arguments[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_support_table_lists_the_families_that_are_tested():
    rows = re.findall(r"^\| [^|`]+ \| (`.*?) \|", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) - {"model_type"} == {*FAMILIES, *MULTIMODAL}
    assert set(FAMILIES) == set(tiny.FAMILIES)


def test_the_manual_workflow_passes_flags_that_exist():
    workflow = (ROOT / ".github/workflows/neuron-compile.yml").read_text()
    command = re.sub(r"\$\{\{.*?\}\}", "inf2", workflow[workflow.index("nxd-generation check") :])
    assert parse_arguments(command.split()[1:]).compile
