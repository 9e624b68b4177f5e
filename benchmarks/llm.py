"""Llama 3.2 1B's shape in int4, at 512 tokens of context, beside ONNX Runtime's WebGPU provider."""

import importlib
import itertools
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.files import CACHE
from benchmarks.runners import TOLERANCE, ort_device, ort_session

FILES = ("eager.npy", "f32-1024.pte", "f32-8192.pte", "f16-1024.pte", "f32.onnx", "f16.onnx")
Figures = dict[str, float]


def ours(path: Path, ids: np.ndarray, calls: int) -> Figures:
    import etwgpu
    from etwgpu import profiler
    from etwgpu.llm.decoder import Decoder, Sampling

    count = ids.shape[1] - 1
    expected = np.load(path.with_name("eager.npy"))
    calls_ = (ids[:, :count], np.arange(count)), (ids[:, count:], np.array([count]))
    with etwgpu.load(path) as program:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        error = max(
            common.relative_error(program(*call)[0], logits) for call, logits in zip(calls_, expected)
        )
        prefill, decode = (common.median_ms(lambda c=call: program(*c), calls) for call in calls_)
        stats = program.stats
        plan = program.method().sole_executable.plan
        if stats.cpu_ops:
            raise RuntimeError(f"ops ran on the CPU: {stats.cpu_ops}")
        weights = path.stat().st_size
        cache = sum(buffer.nbytes for buffer in plan.buffers if buffer.kind == "state")
        decoder = Decoder(program)
        rates = []
        for sampling in (Sampling(), Sampling(0.8, 50, 0.9, 0)):
            for _ in range(
                1 + calls // 3
            ):  # Only the last counts. The GPU needs the others to raise its clocks.
                moments = [time.perf_counter() for _ in decoder.generate(ids[0], sampling, 2 * calls + 1)]
            rates.append(1 / np.median([b - a for a, b in itertools.pairwise(moments)]))
        limit = profiler.ceilings(program.device).bytes_per_second / weights
    return {
        "prefill": count * 1e3 / prefill,
        "decode": 1e3 / decode,
        "greedy": rates[0],
        "sampled": rates[1],
        "error": error,
        "share": 1e3 / decode / limit,
        "dispatches": stats.dispatches,
        "gpu": stats.gpu_bytes / (weights + cache),
        "host": peak / weights,
    }


def peer(path: Path, ids: np.ndarray, calls: int) -> Figures:
    """The cache stays on the GPU. Decode takes the better of plain calls and graph capture."""
    session, captured = ort_session(path), ort_session(path, capture=True)
    import onnxruntime as ort

    count = ids.shape[1] - 1
    expected = np.load(path.with_name("eager.npy"))
    dtype = path.stem.replace("f", "float")
    memory = ort_device().memory_info(ort.OrtDeviceMemoryType.DEFAULT)

    def on_gpu(shape: Any, dtype: Any) -> Any:
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, np.dtype(dtype), memory_info=memory)

    def feed(start: int, stop: int) -> dict[str, np.ndarray]:
        given = {"ids": ids[:, start:stop], "last": [stop - 1], "total": stop}
        return {name: np.array(value, np.int32) for name, value in given.items()}

    caches = {cache.name: on_gpu(cache.shape, dtype) for cache in session.get_inputs()[3:]}
    plain, replayed = session.io_binding(), captured.io_binding()
    plain.bind_output("logits")
    for binding, (name, cache) in itertools.product((plain, replayed), caches.items()):
        binding.bind_ortvalue_input(name, cache)
        binding.bind_ortvalue_output(f"new_{name}", cache)

    def call(start: int, stop: int) -> np.ndarray:
        for name, value in feed(start, stop).items():
            plain.bind_cpu_input(name, value)
        plain.bind_output("logits")
        session.run_with_iobinding(plain)
        return plain.get_outputs()[0].numpy()[0, 0]

    host = feed(count, count + 1) | {"logits": np.zeros((1, 1, expected.shape[1]), dtype)}
    here = [ort.OrtValue.ortvalue_from_numpy(array) for array in host.values()]
    there = [on_gpu(array.shape, array.dtype) for array in host.values()]
    for name, value in zip(host, there):
        (replayed.bind_ortvalue_output if name == "logits" else replayed.bind_ortvalue_input)(name, value)

    def replay() -> np.ndarray:
        ort.copy_tensors(here[:3], there[:3])
        captured.run_with_iobinding(replayed)
        ort.copy_tensors(there[3:], here[3:])
        return host["logits"][0, 0]

    runs = lambda: call(0, count), lambda: call(count, count + 1), replay
    prefill, *decodes = (common.median_ms(run, calls) for run in runs)
    error = max(common.relative_error(run(), logits) for run, logits in zip(runs, expected[[0, 1, 1]]))
    return {"prefill": count * 1e3 / prefill, "decode": 1e3 / min(decodes), "error": error}


COLUMNS = {
    "prefill": ("Prefill", "{:,.0f}"),
    "decode": ("Decode", "{:,.0f}"),
    "greedy": ("Greedy loop", "{:,.0f}"),
    "sampled": ("Sampling loop", "{:,.0f}"),
    "share": ("Of bandwidth limit", "{:.0%}"),
    "dispatches": ("Dispatches", "{}"),
    "gpu": ("GPU memory", "{:.2f}x"),
    "host": ("Host peak", "{:.2f}x"),
    "error": ("Error", "{:.0e}"),
}


def _llama(function: str, *args: Any) -> Any:
    """Only other processes import torch. A child starts from its parent's peak of memory."""
    return getattr(importlib.import_module("benchmarks.llama"), function)(*args)


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--prepare", action="store_true", help="only fill the cache of exported files")
    options.add_argument("--jobs", type=int, default=1, help="exports at once, at about 10 GB each")
    args = options.parse_args()
    folder = CACHE / ("llama-small" if args.small else "llama")
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(args.jobs, common.SPAWN, max_tasks_per_child=1) as pool:
        jobs = [
            pool.submit(_llama, "write", folder / n, args.small) for n in FILES if not (folder / n).exists()
        ]
        ids, *_ = (job.result() for job in [pool.submit(_llama, "prompt", args.small), *jobs])
    rows = []
    right = True
    for path in () if args.prepare else (folder / name for name in FILES[1:]):
        precision, _, context = path.stem.partition("-")
        try:
            figures = common.in_new_process(ours if context else peer, path, ids, 2 if args.small else 30)
        except Exception as error:
            common.note(f"{path.name} failed: {error}")
            figures = {}
        common.note(f"{path.name}: " + ", ".join(f"{k} {v:.4g}" for k, v in figures.items()))
        right &= not context or figures.get("error", np.inf) <= TOLERANCE[precision]
        title = f"etwgpu {precision}, cache {context}" if context else f"ORT WebGPU {precision}"
        rows.append(
            [title, *(form.format(figures[k]) if k in figures else "-" for k, (_, form) in COLUMNS.items())]
        )
    if rows:
        common.report(["Tokens/s", *(title for title, _ in COLUMNS.values())], rows, args.json)
    sys.exit(not right)


if __name__ == "__main__":
    main()
