"""Runs the `python` blocks of the manual. Those of one page share a namespace and a folder."""

import contextlib
import re
import runpy
import shutil
import sys
import types
from pathlib import Path

import pytest

from etwgpu import cli, ops

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
# A `console` block shows commands after a prompt, with what they print. Ours run too.
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def files(export, tmp_path_factory):
    """What the page on exporting writes, and other pages load."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("files")):
        exec("\n".join(block[2] for block in BLOCK.finditer(TEXTS["export.md"])), {"__name__": __name__})
    return folder


@pytest.mark.parametrize("page", [name for name, text in TEXTS.items() if "```python\n" in text])
def test_the_examples_run(page, files, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "page"))
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for block in BLOCK.finditer(TEXTS[page]):
        if block[1] == "python":
            padding = "\n" * TEXTS[page].count("\n", 0, block.start(2))
            exec(compile(padding + block[2], PAGES[page], "exec"), vars(module))
        for command in re.findall(r"^\$ etwgpu (.*)", block[2], re.MULTILINE):
            assert cli.main(command.split()) == 0, command
    for name, test in vars(module).items():
        if name.startswith("test_"):
            test(*map(request.getfixturevalue, test.__code__.co_varnames[: test.__code__.co_argcount]))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", TEXTS[page], flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [
        page for page in PAGES if page != "README.md" and f"(docs/{page})" not in TEXTS["README.md"]
    ] == []


def test_the_op_table_is_that_of_the_registry():
    assert runpy.run_path(ROOT / "scripts" / "op-table")["table"]() in TEXTS["ops.md"], (
        "Run scripts/op-table."
    )
    assert all(f"`{name.split('.')[1]}" in TEXTS["ops.md"] for name in ops.names() if "." in name)
