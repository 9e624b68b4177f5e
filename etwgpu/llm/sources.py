"""Finds or makes the folder of an exported language model."""

import atexit
import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from etwgpu import collector
from etwgpu.cache import cache_dir
from etwgpu.errors import Error, needing_torch
from etwgpu.llm import layout
from etwgpu.llm.recipe import Recipe
from etwgpu.llm.tokenizer import pretrained as pretrained
from etwgpu.llm.tokenizer import transformers as transformers

FILE = layout.PROGRAM
DEFAULT_CONTEXT = layout.DEFAULT_CONTEXT
# Raise it when an export of the same model should replace those in users' caches.
RECIPE = 4


class Entry(NamedTuple):
    """A folder in the cache. `origin` has the fields of its `Recipe`, unless it is old or unfinished."""

    folder: Path
    origin: dict[str, Any]
    nbytes: int


def exported(
    source: str,
    quantize: str | None,
    precision: str,
    context: int | None,
    say: Callable[[str], None],
    check_size: Callable[[int], None] = lambda nbytes: None,
) -> Path:
    """The cached export of a hub id, a local folder or a GGUF file."""
    recipe = Recipe(source, quantize, precision, context)
    if (root := cache_dir()) is None:
        root = Path(tempfile.mkdtemp(prefix="etwgpu-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
    key = repr((recipe, recipe.fingerprint(), RECIPE))
    folder = root / "models" / hashlib.sha256(key.encode()).hexdigest()[:24]
    if not (folder / FILE).exists():
        export(recipe, folder, say, check_size)
        for entry in entries():
            if entry.origin == asdict(recipe) and entry.folder != folder:
                shutil.rmtree(entry.folder, ignore_errors=True)
    return folder / FILE


def export(
    recipe: Recipe,
    folder: Path,
    say: Callable[[str], None],
    check_size: Callable[[int], None] = lambda nbytes: None,
) -> None:
    with filling(folder) as partial, collector.paused():
        transformers()
        needing_torch("etwgpu.llm.export.folder", "Exporting a language model").export(
            recipe, partial, say, check_size
        )
        (partial / layout.ORIGIN).write_text(json.dumps(asdict(recipe)))
        collector.skip_young_objects()


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files move to `folder` once all are complete. Otherwise nothing is left."""
    try:
        folder = folder.resolve()
        _refuse_to_overwrite(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = (folder if folder.exists() else folder.parent) / f".{os.urandom(8).hex()}.partial"
        partial.mkdir()
        try:
            yield partial
            _move(partial, folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise Error(f"Cannot write {folder}: {error.strerror or error}.") from error


def _refuse_to_overwrite(folder: Path) -> None:
    if not (folder / layout.ORIGIN).exists():
        for name in layout.FILES:
            if (folder / name).exists():
                raise Error(f"{folder} has a {name} that is from no export: choose another folder.")


def _move(partial: Path, folder: Path) -> None:
    if not folder.exists():
        # Another process may have been faster.
        with contextlib.suppress(OSError):
            partial.rename(folder)
            return
    # The program goes first and comes last, so a folder that has it is complete.
    (partial / layout.ORIGIN).replace(folder / layout.ORIGIN)
    for name in layout.FILES:
        (folder / name).unlink(missing_ok=True)
    for name in reversed(layout.FILES):
        if (partial / name).exists():
            (partial / name).replace(folder / name)


def entries() -> list[Entry]:
    """What the cache holds."""
    root = cache_dir()
    found = []
    for folder in sorted((root / "models").glob("*")) if root else ():
        origin = {}
        with contextlib.suppress(OSError, ValueError):
            origin = dict(json.loads((folder / layout.ORIGIN).read_bytes()))
        with contextlib.suppress(OSError):
            found.append(Entry(folder, origin, sum(path.stat().st_size for path in folder.iterdir())))
    return found
