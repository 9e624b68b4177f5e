"""etwgpu beside ONNX Runtime's WebGPU provider and PyTorch CUDA, from host input to host output."""

import importlib
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, product
from typing import Any, NamedTuple

from benchmarks import common
from benchmarks.files import TRANSFORMERS, File, prepare
from benchmarks.runners import RUNNERS, TOLERANCE, measure, start

MODELS = {
    "mobilenetv2": "MobileNetV2 b1",
    "resnet50": "ResNet-50 b1",
    "resnet50-b32": "ResNet-50 b32",
    "vit": "ViT-B/16 b1",
    "minilm": "MiniLM-L6 1x128",
    "bert": "BERT-base 8x512",
    "whisper": "Whisper-tiny encoder",
}
TITLES = {
    "etwgpu": "etwgpu",
    "ort": "ORT WebGPU",
    "ort-capture": "ORT captured",
    "ort-fused": "ORT fused, captured",
    "torch": "PyTorch CUDA",
}
PEERS = {"vs ORT": ("ort", "ort-capture", "ort-fused"), "vs PyTorch": ("torch",)}
PRELOAD = {"torch": ("timm", "transformers.models.whisper.modeling_whisper")}

# By runner: "ms" and "error", or "failed" with the reason.
Row = dict[str, dict[str, Any]]


def best_ms(row: Row, *runners: str) -> float:
    """The least time among those of `runners` that ran, or NaN."""
    return min((row[name]["ms"] for name in runners if "ms" in row.get(name, {})), default=math.nan)


def cell(result: dict[str, Any], precision: str) -> str:
    if "ms" not in result:
        return "failed" if result else "-"
    warning = "" if result["error"] <= TOLERANCE[precision] else f" (error {result['error']:.0e})"
    return f"{result['ms']:.2f}{warning}"


def show(precision: str, rows: dict[str, Row], runners: list[str]) -> None:
    def figure(value: float, form: str) -> str:
        return "-" if math.isnan(value) else form.format(value)

    ratios = {
        title: [best_ms(row, *names) / best_ms(row, "etwgpu") for row in rows.values()]
        for title, names in PEERS.items()
        if set(names) & set(runners)
    }
    lines = [
        [
            MODELS[model],
            *(cell(row.get(name, {}), precision) for name in runners),
            *(figure(column[index], "{:.2f}x") for column in ratios.values()),
            figure(row.get("etwgpu", {}).get("error", math.nan), "{:.0e}"),
        ]
        for index, (model, row) in enumerate(rows.items())
    ]
    means = [math.exp(statistics.fmean(map(math.log, column))) for column in ratios.values()]
    lines.append(["Geometric mean", *[""] * len(runners), *(figure(mean, "{:.2f}x") for mean in means), ""])
    print()
    common.print_table([f"{precision}, ms", *(TITLES[name] for name in runners), *ratios, "Our error"], lines)


class Run(NamedTuple):
    """One cell. The rows of a batch load at the same time, each in the processes of its lane."""

    precision: str
    model: str
    runner: str
    lane: int
    batch: int
    small: bool

    @property
    def place(self) -> tuple[str, int]:
        return self.runner, self.lane

    @property
    def files(self) -> tuple[File, File]:
        kind = RUNNERS[self.runner][0]
        program = File(self.model, kind, "f32" if kind == "pt" else self.precision, self.small)
        return program, File(self.model, "npz", small=self.small)


def run_batch(
    runs: list[Run], workers: dict[tuple[str, int], common.Worker], calls: int
) -> Iterator[tuple[Run, dict[str, Any]]]:
    """Loads all the runs side by side, then times them one after another."""
    with ThreadPoolExecutor(len(runs)) as pool:
        loads = [
            pool.submit(workers[run.place], start, run.runner, *(f.path for f in run.files), run.precision)
            for run in runs
        ]
    for run, load in zip(runs, loads):
        try:
            load.result()
            yield run, workers[run.place](measure, calls)
        except Exception as error:
            yield run, {"failed": f"{type(error).__name__}: {error}"[:400]}


def preload(*modules: str) -> None:
    for module in modules:
        importlib.import_module(module)


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    options.add_argument("--precisions", nargs="+", choices=TOLERANCE, default=list(TOLERANCE))
    options.add_argument("--calls", type=int, help="timed calls (default: 30, or 2 with --small)")
    options.add_argument("--jobs", type=int, help="processes for the exports (default: one a core)")
    options.add_argument("--together", type=int, help="rows loaded at once (default: one for four cores)")
    options.add_argument("--timeout", type=float, default=600, help="seconds after which a run has failed")
    options.add_argument("--prepare", action="store_true", help="only fill the cache of exported files")
    args = options.parse_args()
    calls = args.calls or (2 if args.small else 30)

    began = time.perf_counter()
    rows = list(product(args.precisions, args.models))
    lanes = min(args.together or max((os.cpu_count() or 1) // 4, 1), len(rows))
    runs = [
        Run(precision, model, runner, index % lanes, index // lanes, args.small)
        for index, (precision, model) in enumerate(rows)
        for runner in args.runners
        if runner != "ort-fused" or model in TRANSFORMERS
    ]
    places = () if args.prepare else {run.place for run in runs}
    workers = {place: common.Worker(args.timeout) for place in places}
    for (runner, _), worker in workers.items():
        worker.pool.submit(preload, *PRELOAD.get(runner, ()))
    prepare((file for run in runs for file in run.files), args.jobs)
    if args.prepare:
        return
    for worker in workers.values():
        worker(preload)  # so that nothing else runs while a clock does
    common.note(f"files ready after {time.perf_counter() - began:.0f} s")

    results: dict[str, dict[str, Row]] = {precision: {} for precision in args.precisions}
    for _, batch in groupby(runs, lambda run: run.batch):
        for run, result in run_batch(list(batch), workers, calls):
            results[run.precision].setdefault(run.model, {})[run.runner] = result
            detail = result.get("failed") or f"{result['ms']:.2f} ms, error {result['error']:.0e}"
            common.note(
                f"[{time.perf_counter() - began:3.0f} s] {run.precision} {run.model} {run.runner}: {detail}"
            )

    adapter = common.adapter_name()
    common.save({"adapter": adapter, "calls": calls, "small": args.small, "results": results}, args.json)
    print(f"{adapter}; median of {calls} calls. Ratios are the peer's best time over ours.")
    for precision, rows in results.items():
        show(precision, rows, args.runners)
    ours = [(row["etwgpu"], p) for p, rows in results.items() for row in rows.values() if "etwgpu" in row]
    sys.exit(not all(result.get("error", math.inf) <= TOLERANCE[p] for result, p in ours))
