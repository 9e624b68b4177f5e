"""Exported models and reference outputs, made in parallel and kept in a cache folder."""

import hashlib
import os
import shutil
import traceback
import warnings
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.common import SPAWN, note

ROOT = Path(__file__).parent.parent
CACHE = Path(os.environ.get("ETWGPU_BENCH_CACHE", ROOT / "build" / "benchmarks"))
TRANSFORMERS = ("vit", "minilm", "bert", "whisper")
# Beside a transformer's ONNX file: the same, rewritten with ONNX Runtime's own attention operators.
FUSED = "fused.onnx"
EXPORTER = ("backend", "partitioner", "serialization")


@cache
def digest(kind: str) -> str:
    """Changes with the code that makes a file of this kind."""
    sources = [Path(__file__), Path(__file__).with_name("models.py")]
    if kind in ("pte", "dynamic"):
        sources += [path for part in EXPORTER for path in sorted((ROOT / "etwgpu" / part).rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@dataclass(frozen=True)
class File:
    """A model as `pte`, `dynamic` (a .pte too), `onnx` or `pt` (eager).

    `npz` holds its input and reference output, and `live` its peak of live tensors in bytes.
    """

    model: str
    kind: str
    precision: str = "f32"
    small: bool = False

    @property
    def path(self) -> Path:
        folder = f"{self.model}-{self.precision}-{self.kind}"
        if self.small:
            folder += "-small"
        return CACHE / folder / f"{digest(self.kind)}.{self.kind}"


def write(file: File, path: Path) -> None:
    import torch

    from benchmarks import models

    torch.set_num_threads(2)
    # ONNX Runtime keeps every node on the GPU only with Hugging Face's plain attention.
    model, x = models.build(file.model, file.small, "eager" if file.kind == "onnx" else "sdpa")
    if file.kind == "npz":
        np.savez(path, x=x.numpy(), y=model(x).numpy())
    elif file.kind == "pt":
        torch.save(model, path)
    elif file.kind == "live":
        path.write_text(str(models.live_bytes(model, x)))
    elif file.kind in ("pte", "dynamic"):
        import etwgpu

        shapes = [models.dynamic_shape(file.model)] if file.kind == "dynamic" else None
        # torch.export takes a dimension of one for a constant.
        example = torch.cat([x, x]) if shapes and len(x) == 1 else x
        etwgpu.export(model, (example,), dynamic_shapes=shapes, precision=file.precision).save(path)
    else:
        model = models.Half(model).eval() if file.precision == "f16" else model
        program = torch.onnx.export(model, (x,), input_names=["x"], verbose=False)
        program.save(path, external_data=False)
        if file.model in TRANSFORMERS:
            from onnxscript.rewriter.ort_fusions import optimize_for_ort

            with suppress(Exception):  # a missing file fails the one runner that needs it
                optimize_for_ort(program.model)
                program.save(path.with_name(FUSED), external_data=False)


def make(file: File, path: Path) -> None:
    warnings.simplefilter("ignore")
    shutil.rmtree(path.parent, ignore_errors=True)
    path.parent.mkdir(parents=True)
    partial = path.with_stem("partial")
    try:
        write(file, partial)
        partial.replace(path)
    except Exception:
        note(f"could not make {path.parent.name}:\n{traceback.format_exc(limit=-4)[-1500:]}")


def prepare(files: Iterable[File], jobs: int | None = None) -> None:
    """Makes the missing files. One that fails stays missing, and fails only the runs that need it."""
    missing = [file for file in dict.fromkeys(files) if not file.path.exists()]
    if not missing:
        return
    note(f"making {len(missing)} files in {CACHE}")
    # Or each process starts a thread for every core.
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    missing.sort(key=lambda file: file.kind not in ("pte", "dynamic", "onnx"))  # the slow ones first
    with ProcessPoolExecutor(min(len(missing), jobs or os.cpu_count() or 1), SPAWN) as pool:
        for job in [pool.submit(make, file, file.path) for file in missing]:
            with suppress(Exception):
                job.result()
