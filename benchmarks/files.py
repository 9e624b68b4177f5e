"""Exported models and reference outputs, made in parallel and kept in a cache folder."""

import gc
import hashlib
import importlib
import itertools
import os
import shutil
import sys
import time
import traceback
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.common import SPAWN, note, reason

ROOT = Path(__file__).parent.parent
CACHE = Path(os.environ.get("ETWGPU_BENCH_CACHE", ROOT / "build" / "benchmarks"))
TRANSFORMERS = ("vit", "minilm", "bert", "whisper")
# Beside a transformer's ONNX file: the same, rewritten with ONNX Runtime's own attention operators.
FUSED = "fused.onnx"
# Beside a quantized .pte: the output of the same quantized model in eager.
QUANTIZED = "quantized.npy"
EXPORTER = (
    "exporter.py",
    "llm/huggingface.py",
    "llm/export/**/*.py",
    "backend/**/*.py",
    "partitioner/*.py",
    "serialization/*.py",
)


@cache
def digest(recipe: str, kind: str) -> str:
    """Changes with the code that makes a file of this kind."""
    sources = [Path(__file__).with_name(f"{name}.py") for name in (recipe, "models", "exports")]
    if kind in ("pte", "dynamic"):
        sources += [path for pattern in EXPORTER for path in sorted((ROOT / "etwgpu").glob(pattern))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@dataclass(frozen=True)
class File:
    """A model as `pte`, `dynamic` (a .pte too), `onnx` or `pt` (eager).

    `npz` holds its inputs and then its output in f32 eager, and `live` its peak of live tensors in bytes.
    `recipe` names the module of this package whose `write(file, path)` makes it.
    """

    model: str
    kind: str
    precision: str = "f32"
    small: bool = False
    recipe: str = "exports"

    @property
    def path(self) -> Path:
        folder = f"{self.model}-{self.precision}-{self.kind}"
        if self.small:
            folder += "-small"
        return CACHE / self.recipe / folder / f"{digest(self.recipe, self.kind)}.{self.kind}"

    @property
    def reference(self) -> "File":
        return File(self.model, "npz", small=self.small, recipe=self.recipe)

    @property
    def is_large(self) -> bool:
        return self.recipe == "llama" and not self.small


def turn(file: File) -> int:
    """The longest jobs start first. So do the single operators, which can then be timed meanwhile."""
    if file.is_large or file.precision == "int8" or file.recipe == "operators":
        return 0
    return 1 if file.kind in ("pte", "dynamic", "onnx") else 2


def default_jobs(files: Sequence[File]) -> int:
    """One for each core, as far as the memory goes."""
    memory = 16e9 if sys.platform == "win32" else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    needs = sorted((10e9 if file.is_large else 3e9 for file in files), reverse=True)
    fitting = sum(total <= 0.8 * memory for total in itertools.accumulate(needs))
    return max(min(fitting, os.cpu_count() or 1), 1)


def start_process() -> None:
    # Or each process starts a thread for every core.
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    warnings.simplefilter("ignore")
    # Importing and tracing make millions of objects that live on, and the collector would keep walking them.
    gc.set_threshold(200_000, 20, 50)


def make(file: File, path: Path) -> None:
    from filelock import FileLock

    folder = path.parent
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Another command may be making the same file.
    with FileLock(f"{folder}.lock"):
        if path.exists():
            return
        began = time.perf_counter()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        partial = path.with_stem("partial")
        try:
            write(file, partial)
            partial.replace(path)
            note(f"made {folder.name} in {time.perf_counter() - began:.0f} s")
        except Exception:
            note(f"could not make {folder.name}:\n{traceback.format_exc(limit=-4)[-1500:]}")
    gc.collect()


def write(file: File, path: Path) -> None:
    import torch

    torch.set_num_threads(min(4 if turn(file) == 0 else 2, os.cpu_count() or 1))
    with torch.no_grad():
        importlib.import_module(f"benchmarks.{file.recipe}").write(file, path)


def prepare(files: Iterable[File], jobs: int | None = None) -> bool:
    """Makes the missing files, and says whether all are there. One that fails only stays missing."""
    missing = sorted((file for file in dict.fromkeys(files) if not file.path.exists()), key=turn)
    if not missing:
        return True
    note(f"making {len(missing)} files in {CACHE}")
    with ProcessPoolExecutor(min(len(missing), jobs or default_jobs(missing)), SPAWN, start_process) as pool:
        for file, job in [(file, pool.submit(make, file, file.path)) for file in missing]:
            if error := job.exception():
                note(f"could not make {file.path.parent.name}: {reason(error)}")
    return all(file.path.exists() for file in missing)
