"""Llama 3.2 1B's shape in int4, at 512 tokens of context, beside ONNX Runtime's WebGPU provider."""

import itertools
import math
import resource
import sys
import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import common, drivers
from benchmarks.files import File, prepare
from benchmarks.runners import TOLERANCE, ort_device, ort_session

Figures = dict[str, float]


class Variant(NamedTuple):
    runner: str
    precision: str
    context: int

    def file(self, small: bool) -> File:
        kind = "pte" if self.runner == "etwgpu" else "onnx"
        return File(f"llama-{self.context}", kind, self.precision, small, "llama")


VARIANTS = (
    Variant("etwgpu", "f32", 1024),
    Variant("etwgpu", "f32", 8192),
    Variant("etwgpu", "f16", 1024),
    Variant("ort", "f32", 1024),
    Variant("ort", "f16", 1024),
)


def reference(small: bool) -> File:
    return File("llama", "npz", small=small, recipe="llama")


def all_files(small: bool, variants: tuple[Variant, ...] = VARIANTS) -> list[File]:
    return [*(variant.file(small) for variant in variants), reference(small)]


def ours(file: File, calls: int, driver: str) -> Figures:
    import etwgpu
    from etwgpu import profiler
    from etwgpu.llm.decoder import Decoder, Sampling

    drivers.use(driver)
    (ids,), expected = common.load_reference(reference(file.small).path)
    count = ids.shape[1] - 1
    steps = (ids[:, :count], np.arange(count)), (ids[:, count:], np.array([count]))
    with etwgpu.load(file.path) as program:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        errors = [common.relative_error(program(*step)[0], logits) for step, logits in zip(steps, expected)]
        prefill, decode = (common.median_ms(partial(program, *step), calls) for step in steps)
        stats = program.stats
        plan = program.method().sole_executable.plan
        if stats.cpu_ops:
            raise RuntimeError(f"ops ran on the CPU: {stats.cpu_ops}")
        weights = file.path.stat().st_size
        cache = sum(buffer.nbytes for buffer in plan.buffers if buffer.kind == "state")
        decoder = Decoder(program)
        rates = []
        for sampling in (Sampling(), Sampling(0.8, 50, 0.9, 0)):
            # Only the last counts. The GPU needs the others to raise its clocks.
            for _ in range(1 + calls // 3):
                moments = [time.perf_counter() for _ in decoder.generate(ids[0], sampling, 2 * calls + 1)]
            rates.append(1 / np.median([b - a for a, b in itertools.pairwise(moments)]))
        limit = profiler.ceilings(program.device).bytes_per_second / weights
    return {
        "prefill": count * 1e3 / prefill,
        "decode": 1e3 / decode,
        "greedy": rates[0],
        "sampled": rates[1],
        # Python's max can drop a NaN.
        "error": float(np.max(errors)),
        "share": 1e3 / decode / limit,
        "dispatches": stats.dispatches,
        "gpu": stats.gpu_bytes / (weights + cache),
        "host": peak / weights,
    }


def peer(file: File, calls: int) -> Figures:
    """The cache stays on the GPU. Decode takes the better of plain calls and graph capture."""
    session, captured = ort_session(file.path), ort_session(file.path, capture=True)
    import onnxruntime as ort

    (ids,), expected = common.load_reference(reference(file.small).path)
    count = ids.shape[1] - 1
    dtype = file.precision.replace("f", "float")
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


def measure(variant: Variant, runner: str, small: bool) -> tuple[str, Figures]:
    """A row's title, and its figures unless it failed. Each has a process, for its own peak of memory."""
    calls = 2 if small else 30
    try:
        if runner == "ort":
            title = f"ORT WebGPU {variant.precision}"
            figures = common.in_new_process(peer, variant.file(small), calls)
        else:
            title = f"etwgpu on {runner}, {variant.precision}, cache {variant.context}"
            figures = common.in_new_process(ours, variant.file(small), calls, runner)
    except Exception as error:
        common.note(f"{title} failed: {common.reason(error)}")
        return f"{title}: failed", {}
    common.note(f"{title}: " + ", ".join(f"{name} {value:.4g}" for name, value in figures.items()))
    return title, figures


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--runners", nargs="+", choices=("etwgpu", "ort"), default=["etwgpu", "ort"])
    options.add_argument("--precisions", nargs="+", choices=("f32", "f16"), default=["f32", "f16"])
    drivers.add_option(options)
    common.add_cache_options(options)
    args = options.parse_args()
    variants = tuple(
        each for each in VARIANTS if each.runner in args.runners and each.precision in args.precisions
    )
    ready = prepare(all_files(args.small, variants), args.jobs)
    if args.prepare:
        sys.exit(not ready)
    runners = {"etwgpu": drivers.installed(args.drivers), "ort": ["ort"]}
    rows = []
    right = True
    for variant in variants:
        # The long cache shows what a cache costs, for which one driver will do.
        for runner in runners[variant.runner][: 1 if variant.context > 1024 else None]:
            title, figures = measure(variant, runner, args.small)
            right &= runner == "ort" or figures.get("error", math.inf) <= TOLERANCE[variant.precision]
            cells = [common.figure(figures.get(name, math.nan), form) for name, (_, form) in COLUMNS.items()]
            rows.append([title, *cells])
    common.report(["Tokens/s", *(title for title, _ in COLUMNS.values())], rows, args.json)
    sys.exit(not right)


if __name__ == "__main__":
    main()
