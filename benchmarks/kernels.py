"""A large linear layer and attention by the GPU's own clock, on each driver and beside CUDA."""

import sys
from typing import Any, NamedTuple

import numpy as np

from benchmarks import common, drivers, sizes
from benchmarks.files import QUANTIZED, File, prepare
from benchmarks.runners import TOLERANCE, reaches_cuda

# "seconds" and "error", or "failed" with the reason.
Result = dict[str, Any]


class Case(NamedTuple):
    title: str
    model: str
    # The type of its inputs and result, then any quantization.
    precision: str

    def file(self, small: bool) -> File:
        return File(self.model, "pte", self.precision, small, "operators")


CASES = {
    "f16": Case("Linear 4096, f16", "linear", "f16"),
    "int4": Case("Linear 4096, int4 weights", "linear", "f16-int4"),
    "int8": Case("Linear 4096, int8", "linear", "f32-int8"),
    "bert": Case("Attention 8x512, 12 heads", "attention-bert", "f16"),
    "whisper": Case("Attention 1x1500, 6 heads", "attention-whisper", "f16"),
}
TITLES = {"wgpu": "wgpu", "dawn": "Dawn", "cuda": "CUDA"}


def all_files(small: bool, cases: tuple[str, ...] = tuple(CASES)) -> list[File]:
    programs = [CASES[name].file(small) for name in cases]
    return [*programs, *(file.reference for file in programs)]


def ours(file: File, driver: str) -> Result:
    import etwgpu
    from etwgpu import profiler

    drivers.use(driver)
    inputs, y = common.load_reference(file.reference.path)
    precision, _, quantize = file.precision.partition("-")
    if precision == "f16":
        inputs = [x.astype(np.float16) for x in inputs]
    if quantize:
        y = np.load(file.path.with_name(QUANTIZED))
    with etwgpu.load(file.path) as program:
        # In int8 too: a single layer differs from eager only where an input rounds the other way.
        error = common.verified(program(*inputs), y, TOLERANCE["f16"])
        profile = profiler.profile(program, inputs, calls=2 if file.small else 9)
    if profile.cpu_ops:
        raise RuntimeError(f"ops ran on the CPU: {profile.cpu_ops}")
    for kernel in profile.kernels:
        common.note(f"  {driver}, {kernel.label}: {kernel.seconds * 1e6:.1f} µs")
    result = {
        "seconds": profile.gpu_seconds,
        "error": error,
        "dispatches": [[kernel.label, kernel.seconds] for kernel in profile.kernels],
    }
    if quantize == "int8":
        products = [kernel for kernel in profile.kernels if kernel.label.startswith("matmul")]
        result["product_seconds"] = sum(kernel.seconds for kernel in products)
    return result


def measure(file: File, runner: str) -> Result:
    if runner != "cuda":
        return ours(file, runner)
    from benchmarks import cuda_kernels

    return cuda_kernels.measure(file)


def rate(result: Result, key: str, flops: int) -> str:
    if "failed" in result:
        return "failed"
    return f"{flops / result[key] / 1e12:.4g}" if result[key] else "-"


def lines(case: Case, row: dict[str, Result], small: bool) -> list[list[str]]:
    flops = sizes.flops(case.model, small)
    whole = [
        case.title,
        *(rate(result, "seconds", flops) for result in row.values()),
        *(f"{result['seconds'] * 1e6:.1f}" if "seconds" in result else "-" for result in row.values()),
        *(f"{result['error']:.0e}" if "error" in result else "-" for result in row.values()),
    ]
    if not case.precision.endswith("int8"):
        return [whole]
    product = [
        "Its product alone",
        *(rate(result, "product_seconds", flops) for result in row.values()),
        *(
            f"{result['product_seconds'] * 1e6:.1f}" if "seconds" in result else "-"
            for result in row.values()
        ),
        *[""] * len(row),
    ]
    return [whole, product]


def show(adapter: str, results: dict[str, dict[str, Result]], small: bool) -> None:
    titles = [TITLES[runner] for runner in next(iter(results.values()))]
    print(f"\n{adapter}; all the dispatches of a program{', at small sizes' if small else ''}.")
    print("Our errors are against eager in f32, with the same quantization.")
    if "CUDA" in titles:
        print("CUDA's are against the unquantized model. It has f16 weights in the int4 row.")
    print()
    header = ["TFLOP/s", *titles, *(f"{name} µs" for name in titles), *(f"{name} error" for name in titles)]
    rows = [line for name, row in results.items() for line in lines(CASES[name], row, small)]
    common.print_table(header, rows)
    for name, row in results.items():
        for runner, result in row.items():
            if "failed" in result:
                print(f"\n{CASES[name].title}, {TITLES[runner]}, failed: {result['failed']}")


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    drivers.add_option(options)
    options.add_argument("--no-cuda", action="store_true", help="measure only ours")
    options.add_argument("--timeout", type=float, default=600, help="seconds after which a run has failed")
    common.add_cache_options(options)
    args = options.parse_args()
    files = all_files(args.small, tuple(args.cases))
    if args.prepare:
        sys.exit(not prepare(files, args.jobs))
    workers = {driver: common.Worker(args.timeout) for driver in drivers.installed(args.drivers)}
    if not args.no_cuda:
        workers["cuda"] = common.Worker(args.timeout)
        workers["cuda"].preload("benchmarks.cuda_kernels")
    prepare(files, args.jobs)
    if "cuda" in workers and not reaches_cuda(workers["cuda"]):
        del workers["cuda"]

    results: dict[str, dict[str, Result]] = {name: {} for name in args.cases}
    for name, row in results.items():
        common.note(CASES[name].title)
        for runner, worker in workers.items():
            try:
                row[runner] = worker(measure, CASES[name].file(args.small), runner)
            except Exception as error:
                row[runner] = {"failed": common.reason(error)}
    adapter = common.adapter_name()
    common.save({"adapter": adapter, "small": args.small, "results": results}, args.json)
    show(adapter, results, args.small)
    sys.exit(any("failed" in row[runner] for row in results.values() for runner in row if runner != "cuda"))


if __name__ == "__main__":
    main()
