"""etwgpu beside ONNX Runtime's WebGPU provider and PyTorch CUDA, from host input to host output."""

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from benchmarks import common, drivers, runners, summary
from benchmarks.drivers import DRIVERS
from benchmarks.files import TRANSFORMERS, File, prepare
from benchmarks.runners import RUNNERS, TOLERANCE
from benchmarks.summary import ONE_OP, ROWS, Result, Results

T = TypeVar("T")

PEERS = [name for name in RUNNERS if name not in DRIVERS]
# They share a process, and so cuDNN's choices. Graphs load first, since a failed capture replaces it.
CUDA = ("cuda-graph", "torch")
CUDA_MODULES = (
    "benchmarks.cuda",
    "timm",
    "transformers.models.bert.modeling_bert",
    "transformers.models.whisper.modeling_whisper",
)
INT8_MODELS = ("resnet50", "resnet50-b32")


@dataclass(frozen=True)
class Cell:
    precision: str
    model: str
    runner: str
    small: bool

    @property
    def files(self) -> tuple[File, File]:
        kind = RUNNERS[self.runner][0]
        program = File(self.model, kind, "f32" if kind == "pt" else self.precision, self.small)
        return program, program.reference


def applies(precision: str, model: str, runner: str) -> bool:
    if model == ONE_OP:
        return runner in DRIVERS and precision != "int8"
    if precision == "int8":
        return runner in DRIVERS and model in INT8_MODELS
    return runner != "ort-fused" or model in TRANSFORMERS


def layout(
    precisions: Sequence[str], models: Sequence[str], names: Sequence[str], small: bool
) -> list[list[Cell]]:
    """The cells to measure, row by row."""
    rows = [
        [Cell(precision, model, runner, small) for runner in names if applies(precision, model, runner)]
        for precision in dict.fromkeys(precisions)
        for model in dict.fromkeys(models)
    ]
    return [row for row in rows if row]


def all_files(small: bool) -> list[File]:
    rows = layout(list(TOLERANCE), list(ROWS), list(RUNNERS), small)
    return [file for row in rows for cell in row for file in cell.files]


@dataclass
class Measurement:
    """A cell in its process. After a failure it keeps the reason, and does nothing more."""

    cell: Cell
    worker: common.Worker
    times: list[float] = field(default_factory=list)
    failure: str | None = None

    def attempt(self, function: Callable[..., T], *args: object) -> T | None:
        if self.failure is None:
            try:
                return self.worker(function, self.cell.runner, *args)
            except Exception as error:
                self.failure = common.reason(error)
        return None

    def start(self) -> None:
        self.attempt(runners.start, *(file.path for file in self.cell.files), self.cell.precision)

    def take_turn(self, calls: int) -> None:
        if ms := self.attempt(runners.take_turn, calls):
            self.times.append(ms)

    def finish(self) -> Result:
        if errors := self.attempt(runners.finish):
            return {"ms": statistics.median(self.times), "rounds": self.times, **errors}
        return {"failed": self.failure}


def time_row(row: list[Measurement], rounds: int, calls: int) -> None:
    # These time their own kernels as they load, so nothing else may use the GPU meanwhile.
    for name in CUDA:
        for measurement in row:
            if measurement.cell.runner == name:
                measurement.start()
    # An idle GPU takes this long to raise its clocks.
    for measurement in row:
        measurement.attempt(runners.warm_up, 300 / len(row))
    for number in range(rounds):
        # Each round starts with another runner, so that none always follows the same one.
        first = number % len(row)
        for measurement in row[first:] + row[:first]:
            measurement.take_turn(calls)


def measure(
    rows: list[list[Cell]], lanes: list[dict[str, common.Worker]], rounds: int, calls: int
) -> Iterator[tuple[Cell, Result]]:
    """Loads a row in each lane, side by side, then times those rows one after another."""
    for first in range(0, len(rows), len(lanes)):
        batch = [
            [Measurement(cell, lane[cell.runner]) for cell in row] for row, lane in zip(rows[first:], lanes)
        ]
        loading = [each for row in batch for each in row if each.cell.runner not in CUDA]
        with ThreadPoolExecutor(max(len(loading), 1)) as pool:
            list(pool.map(Measurement.start, loading))
        for row in batch:
            time_row(row, rounds, calls)
            for measurement in row:
                yield measurement.cell, measurement.finish()


def start_lanes(names: Sequence[str], count: int, timeout: float) -> list[dict[str, common.Worker]]:
    """Each lane has a process for each runner, but all have the same one for CUDA."""
    shared: dict[str, common.Worker] = {}
    if on_cuda := [name for name in names if name in CUDA]:
        worker = common.Worker(timeout)
        worker.preload(*CUDA_MODULES)
        shared = dict.fromkeys(on_cuda, worker)
    return [
        shared | {name: common.Worker(timeout) for name in names if name not in CUDA} for _ in range(count)
    ]


def without_missing_cuda(names: list[str], lane: dict[str, common.Worker]) -> list[str]:
    on_cuda = [name for name in names if name in CUDA]
    if not on_cuda or runners.reaches_cuda(lane[on_cuda[0]]):
        return names
    return [name for name in names if name not in CUDA]


def default_driver(names: Sequence[str], lane: dict[str, common.Worker]) -> str:
    """Of the drivers measured, the one that a user gets. It is the same for every row."""
    if "dawn" not in names:
        return "wgpu"
    with suppress(Exception):  # its cells will give the reason
        if "wgpu" not in names or lane["dawn"](drivers.has_matrix_units, "dawn"):
            return "dawn"
    return "wgpu"


def arguments() -> argparse.Namespace:
    options = common.parser(__doc__)
    options.add_argument("--models", nargs="+", choices=ROWS, default=list(ROWS))
    options.add_argument("--runners", nargs="+", choices=["etwgpu", *PEERS], default=["etwgpu", *PEERS])
    drivers.add_option(options)
    options.add_argument("--precisions", nargs="+", choices=TOLERANCE, default=list(TOLERANCE))
    options.add_argument("--calls", type=int, help="least timed calls (default: 30, or 2 with --small)")
    options.add_argument("--rounds", type=int, help="turns that share them (default: 5, or 2 with --small)")
    options.add_argument("--together", type=int, help="rows loaded at once (default: one for four cores)")
    options.add_argument("--timeout", type=float, default=600, help="seconds after which a run has failed")
    common.add_cache_options(options)
    args = options.parse_args()
    args.calls = args.calls or (2 if args.small else 30)
    args.rounds = args.rounds or (2 if args.small else 5)
    args.together = args.together or max((os.cpu_count() or 1) // 4, 1)
    return args


def main() -> None:
    args = arguments()
    began = time.perf_counter()
    names = drivers.installed(args.drivers) if "etwgpu" in args.runners else []
    names += [name for name in PEERS if name in args.runners]
    rows = layout(args.precisions, args.models, names, args.small)
    if not rows:
        sys.exit(f"No row has these runners, models and precisions. Int8 has {' and '.join(INT8_MODELS)}.")
    files = [file for row in rows for cell in row for file in cell.files]
    if args.prepare:
        sys.exit(not prepare(files, args.jobs))
    lanes = start_lanes(names, min(args.together, len(rows)), args.timeout)
    prepare(files, args.jobs)
    names = without_missing_cuda(names, lanes[0])
    ours = default_driver(names, lanes[0])
    common.note(f"files ready after {time.perf_counter() - began:.0f} s")

    results: Results = {}
    report = {
        "adapter": common.adapter_name(),
        "ours": ours,
        "calls": args.calls,
        "rounds": args.rounds,
        "small": args.small,
        "results": results,
    }
    rows = layout(args.precisions, args.models, names, args.small)
    for cell, result in measure(rows, lanes, args.rounds, math.ceil(args.calls / args.rounds)):
        results.setdefault(cell.precision, {}).setdefault(cell.model, {})[cell.runner] = result
        detail = result.get("failed") or f"{result['ms']:.3f} ms, error {result['error']:.0e}"
        common.note(
            f"[{time.perf_counter() - began:3.0f} s] {cell.precision} {cell.model} {cell.runner}: {detail}"
        )
        # A run that is cut short leaves what it has, for `python -m benchmarks.summary`.
        common.save(report, args.json)

    summary.show(report)
    right = all(
        summary.is_right(result, precision)
        for precision, table in results.items()
        for row in table.values()
        for runner, result in row.items()
        if runner in DRIVERS
    )
    sys.exit(not right)
