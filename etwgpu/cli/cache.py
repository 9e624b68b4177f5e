"""Lists the language models that were exported into the cache, or removes them.

etwgpu cache
etwgpu cache clear HuggingFaceTB/SmolLM2-135M-Instruct"""

import argparse
import shutil

from etwgpu.cache import cache_dir
from etwgpu.cli import common
from etwgpu.errors import InputError
from etwgpu.llm import sources
from etwgpu.llm.recipe import Recipe

_FIELDS = ("source", "quantize", "precision", "context")


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    parser.add_argument("model", nargs="?", help="only the exports of this model (default: all)")


def run(args: argparse.Namespace) -> None:
    entries = sources.entries()
    if args.model:
        entries = [entry for entry in entries if entry.origin.get("source") == Recipe(args.model).source]
        if not entries:
            raise InputError(f"The cache has no export of {args.model}. `etwgpu cache` lists what it has.")
    data = [entry.origin | {"folder": str(entry.folder), "bytes": entry.nbytes} for entry in entries]
    total = f"{len(entries)} exports, {common.size(sum(entry.nbytes for entry in entries))}"
    if args.action == "clear":
        for entry in entries:
            shutil.rmtree(entry.folder)
        common.emit(args, data, f"Removed {total}.")
        return
    rows = [[*(e.origin.get(field) or "-" for field in _FIELDS), common.size(e.nbytes)] for e in entries]
    table = [common.table([[*_FIELDS, "size"], *rows], "<<<>>")] if rows else []
    common.emit(args, data, *table, f"{total}, in {cache_dir()}." if cache_dir() else "The cache is off.")
