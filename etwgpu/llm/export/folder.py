"""Exports a checkpoint. All that can be refused is refused before the first weight is written."""

import importlib.util
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from etwgpu.errors import ExportError
from etwgpu.ir import graph_edits
from etwgpu.llm import layout
from etwgpu.llm.export import naming
from etwgpu.llm.export.checkpoint import Checkpoint, Pretrained
from etwgpu.llm.export.parts import record_parts
from etwgpu.llm.export.weights import Weights
from etwgpu.llm.recipe import Recipe
from etwgpu.serialization import checks, pte_writer


def export(
    recipe: Recipe, folder: Path, say: Callable[[str], None], check_size: Callable[[int], None]
) -> None:
    """Fills an empty folder. `check_size` may refuse the bytes of the weights and the cache."""
    say(f"Reading {recipe.source}")
    checkpoint = _open(recipe.source)
    parts = record_parts(checkpoint, _context(checkpoint.config, recipe.context), recipe.precision, say)

    found, keys = naming.with_ties(checkpoint.weights(parts.model), parts.model)
    weights = Weights(found, recipe.source, recipe.quantize, parts.vocabulary)
    methods = {
        name: method._replace(graph=weights.bind(graph_edits.with_keys(method.graph, keys), parts.data))
        for name, method in parts.methods.items()
    }

    tokenizer = checkpoint.tokenizer()
    own_end = None if tokenizer is None else tokenizer.eos_token_id
    ends = sorted({*checkpoint.end_tokens(), *layout.token_list(own_end)})
    constants = parts.constants | ({layout.END_TOKENS: ends} if ends else {})
    places = pte_writer.Layout(methods, constants)
    _check_disk(folder, places.nbytes)
    check_size(places.nbytes + sum(checks.nbytes(state.type) for state in methods["forward"].graph.states))

    say(f"Exporting {places.nbytes / 1e6:,.0f} MB")
    if tokenizer is not None:
        (parts.processor or tokenizer).save_pretrained(folder)
        _join_merges(folder / layout.TOKENIZER)
    for name, settings in parts.settings.items():
        (folder / name).write_text(json.dumps(settings))
    (folder / layout.GENERATION_CONFIG).write_text(json.dumps({"eos_token_id": ends}))
    with (folder / layout.PROGRAM).open("wb") as file:
        places.begin(file)
        for key, content in parts.data.items():
            if key in places.offsets:
                file.seek(places.offsets[key])
                file.write(content)
        weights.write(file, places.offsets)


def _open(source: str) -> Checkpoint:
    if not layout.is_gguf(source):
        return Pretrained(source)
    if not importlib.util.find_spec("gguf"):
        raise ExportError("Reading a GGUF file needs the package of that name: pip install gguf")
    from etwgpu.llm.export.gguf_files.checkpoint import GgufCheckpoint

    return GgufCheckpoint(source)


def _context(config: Any, wanted: int | None) -> int:
    # Some say that they have no limit with -1.
    text = config.get_text_config(decoder=True)
    limit = max(getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", 0), 0)
    if wanted is None:
        return min(limit or layout.DEFAULT_CONTEXT, layout.DEFAULT_CONTEXT)
    if wanted < 4 or wanted > (limit or wanted):
        raise ExportError(
            f"context is {wanted}, but this model takes 4 {f'to {limit}' if limit else 'or more'}."
        )
    return wanted


def _join_merges(path: Path) -> None:
    """`tokenizers` reads a merge twice as fast as one text, if that is not ambiguous."""
    description = json.loads(path.read_bytes()) if path.exists() else {}
    merges = description.get("model", {}).get("merges")
    if merges and not any(" " in left + right or left.startswith("#version") for left, right in merges):
        description["model"]["merges"] = [" ".join(pair) for pair in merges]
        path.write_text(json.dumps(description, ensure_ascii=False), "utf-8")


def _check_disk(folder: Path, nbytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < nbytes:
        raise ExportError(
            f"The export takes {nbytes / 1e6:,.0f} MB, but {folder.parent} has only {free / 1e6:,.0f} MB "
            "free: make room, quantize it, or choose another place."
        )
