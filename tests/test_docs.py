"""Runs the `python` blocks of the manual. Those of one page share a namespace and a folder."""

import contextlib
import re
import runpy
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch

from etwgpu import cli, custom, ops

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}
# A `console` block shows commands after a prompt, with what they print. Ours run too.
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# It is slow on a software driver, so a small local model stands in for it.
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
            code = block[2]
            if HUB_MODEL in code:
                code = code.replace(HUB_MODEL, request.getfixturevalue("chatty")[0].as_posix())
            exec(compile(padding + code, PAGES[page], "exec"), vars(module))
        for command in re.findall(r"^\$ etwgpu (.*)", block[2], re.MULTILINE):
            assert cli.main(command.split()) == 0, command
    for name, test in vars(module).items():
        if name.startswith("test_"):
            test(*map(request.getfixturevalue, test.__code__.co_varnames[: test.__code__.co_argcount]))


def test_no_python_hides_behind_another_fence():
    fences = {fence for text in TEXTS.values() for fence in re.findall(r"^ *```(\S+)", text, re.MULTILINE)}
    assert fences <= {"python", "console", "sh", "js", "text", "wgsl", "yaml"}


def anchors(path):
    """Those that GitHub gives the headings."""
    text = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_to_a_heading_in_it(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", TEXTS[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / (file or PAGES[page].name)
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_nothing_says_to_install_the_project_by_its_name():
    sources = [*PAGES.values(), *ROOT.glob("etwgpu/**/*.py"), *ROOT.glob("examples/**/*.py")]
    by_name = re.compile(r"pip install [\"']?etwgpu")
    assert [path.name for path in sources if by_name.search(path.read_text(encoding="utf-8"))] == []


def test_the_readme_lists_every_page():
    assert [
        page for page in PAGES if page != "README.md" and f"(docs/{page})" not in TEXTS["README.md"]
    ] == []


def test_the_op_table_is_that_of_the_registry():
    # A user's op stays in the registry until the process ends, but the table lists only ours.
    custom.formula("tests::unlisted")(lambda x: x)
    assert runpy.run_path(ROOT / "scripts" / "op-table")["table"]() in TEXTS["ops.md"], (
        "Run scripts/op-table."
    )
    assert all(
        f"`{name.split('.')[1]}" in TEXTS["ops.md"] for name in ops.names() - ops.CUSTOM if "." in name
    )


def test_the_page_of_ops_names_each_core_aten_op_that_has_no_lowering():
    names = [
        name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::"
    ]
    overloads = [(op, overload or "default") for op, _, overload in names]
    # The dispatcher does not list the ops on sizes, which only TorchScript registers.
    overloads += [(op, "default") for op in ("sym_numel", "sym_storage_offset", "sym_is_contiguous")]
    core = [
        (op, overload)
        for op, overload in overloads
        if torch.Tag.core in getattr(getattr(torch.ops.aten, op), overload).tags
    ]
    # A view reaches a backend as its copying twin.
    missing = {
        f"{op}.{overload}".removesuffix(".default")
        for op, overload in core
        if not {f"aten.{op}.{overload}", f"aten.{op}_copy.{overload}"} & ops.names()
    }
    stated = re.search(r"every Core ATen op except (.*?)\. Export", TEXTS["ops.md"], re.DOTALL)[1]
    assert len(core) > 180 and missing <= set(re.findall("`(.*?)`", stated))
