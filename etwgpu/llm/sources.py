"""Finds or makes the .pte of a language model. A folder holds it, with the tokenizer's files."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from etwgpu.cache import cache_dir
from etwgpu.errors import Error, ExportError, needing_torch

FILE = "model.pte"
DEFAULT_CONTEXT = 2048
# Raise it when an export of the same model should replace those in users' caches.
RECIPE = 2


def transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise Error("Generating text needs a tokenizer: pip install tokenizers transformers") from error
    return transformers


def pretrained(kind: Any, source: str, what: str, **options: Any) -> Any:
    """No code that comes with a model is run."""
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:
        raise Error(f"Cannot load {what} from {source}: {error}") from error


def exported(
    source: str, quantize: str | None, precision: str, context: int | None, say: Callable[[str], None]
) -> Path:
    """The cached export of a hub id or a local folder."""
    local = Path(source).is_dir()
    files = sorted(
        (f.name, f.stat().st_size, f.stat().st_mtime_ns)
        for f in Path(source).glob("*")
        if local and f.is_file()
    )
    key = repr((os.path.abspath(source) if local else source, files, quantize, precision, context, RECIPE))
    if (root := cache_dir()) is None:
        root = Path(tempfile.mkdtemp(prefix="etwgpu-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
    folder = root / "models" / hashlib.sha256(key.encode()).hexdigest()[:24]
    if not (folder / FILE).exists():
        _export(source, folder, quantize, precision, context, say)
    return folder / FILE


def _export(
    source: str,
    folder: Path,
    quantize: str | None,
    precision: str,
    context: int | None,
    say: Callable[[str], None],
) -> None:
    library = transformers()
    config = pretrained(library.AutoConfig, source, "a model")
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or DEFAULT_CONTEXT
    if context is not None and not 4 <= context <= limit:
        raise ExportError(f"context is {context}, but this model takes 4 to {limit}.")
    huggingface = needing_torch("etwgpu.llm.huggingface", "Exporting a language model")
    huggingface.refuse_unsupported(config)
    tokenizer = pretrained(library.AutoTokenizer, source, "a tokenizer")
    say(f"Reading {source}")
    model = pretrained(library.AutoModelForCausalLM, source, "a causal language model", dtype="float32")
    say(f"Exporting it to {folder}. This takes a few minutes, and only once")
    file = huggingface.export(model, context or min(limit, DEFAULT_CONTEXT), quantize, precision)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tokenizer.save_pretrained(folder)
        model.generation_config.to_json_file(folder / "generation_config.json")
    except OSError as error:
        raise Error(f"Cannot write {folder}: {error.strerror}. ETWGPU_CACHE names another place.") from error
    # It comes last and whole, so a folder that has it is complete.
    file.save(folder / FILE)
