"""What every benchmark needs: a clock, an error measure, processes and printing."""

import argparse
import importlib
import json
import math
import multiprocessing
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Array = np.ndarray[Any, Any]
Call = Callable[[Array], Array]

# A GPU device does not survive fork.
SPAWN = multiprocessing.get_context("spawn")


def parser(doc: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=doc)
    options.add_argument("--small", action="store_true", help="tiny sizes, to check the benchmark itself")
    options.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return options


def add_cache_options(options: argparse.ArgumentParser) -> None:
    options.add_argument("--prepare", action="store_true", help="only fill the cache of exported files")
    options.add_argument("--jobs", type=int, help="exports at once (default: as cores and memory allow)")


def save(results: object, path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(results, indent=1) + "\n")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def reason(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def figure(value: float, form: str) -> str:
    return "-" if math.isnan(value) else form.format(value)


def elapsed_ms(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def warm_up(call: Callable[[], object], ms: float) -> None:
    spent = 0.0
    while spent < ms:
        spent += elapsed_ms(call)


def median_ms(call: Callable[[], object], calls: int = 30) -> float:
    """The median time of `call`, after a warm-up long enough for an idle GPU to raise its clocks."""
    call()
    warm_up(call, 400)
    return statistics.median(elapsed_ms(call) for _ in range(calls))


def turn_ms(call: Callable[[], object], calls: int) -> float:
    """The median time of `call` on a GPU that was just busy. A short one is repeated more often."""
    call()
    warm_up(call, 20)
    times = [elapsed_ms(call) for _ in range(calls)]
    while sum(times) < 30:
        times.append(elapsed_ms(call))
    return statistics.median(times)


def load_reference(path: Path) -> tuple[list[Array], Array]:
    """The inputs, and the output in f32 eager."""
    with np.load(path) as arrays:
        *inputs, output = arrays.values()
    return inputs, output


def relative_error(got: Any, want: Any) -> float:
    """The L2 norm of the difference over that of `want`."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    if got.shape != want.shape:
        raise ValueError(f"the result has shape {got.shape}, not {want.shape}")
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def verified(got: Any, want: Any, tolerance: float = 1e-4) -> float:
    """The error, if it is within `tolerance`. A time counts only if the answer is right."""
    if not (error := relative_error(got, want)) <= tolerance:
        raise RuntimeError(f"the result is wrong: its relative error is {error:.1e}")
    return error


@cache
def adapter_name() -> str:
    """Asked in another process, so that a driver which crashes cannot take the results with it."""
    try:
        return in_new_process(_device_name)
    except Exception as error:
        return f"An unknown adapter ({reason(error)})"


def _device_name() -> str:
    from etwgpu.runtime.gpu.device import get_device

    return get_device().name


def report(header: Sequence[str], rows: Sequence[Sequence[str]], path: Path | None) -> None:
    """Prints the adapter and a table, and saves both."""
    print(f"\n{adapter_name()}\n")
    print_table(header, rows)
    save({"adapter": adapter_name(), "rows": [dict(zip(header, row)) for row in rows]}, path)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints Markdown, with the first column to the left and the figures to the right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    for first, *rest in (header, rule, *rows):
        cells = [first.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(rest, widths[1:]))]
        print("| " + " | ".join(cells) + " |")


class Worker:
    """Runs functions in a process of its own, which is replaced if it crashes or hangs."""

    def __init__(self, timeout: float = 600) -> None:
        self.timeout = timeout
        self._start()

    def _start(self) -> None:
        self.pool = ProcessPoolExecutor(1, SPAWN)
        self.pid = self.pool.submit(os.getpid)

    def preload(self, *modules: str) -> None:
        """Starts to import these, and does not wait."""
        self.pool.submit(_import, modules)

    def __call__(self, function: Callable[..., T], *args: object) -> T:
        try:
            return self.pool.submit(function, *args).result(self.timeout)
        except Exception as error:
            # After any failure, since a runtime that lost its device fails from then on, and may never exit.
            if not isinstance(error, BrokenExecutor):
                os.kill(self.pid.result(), signal.SIGTERM)
            self.pool.shutdown()
            self._start()
            raise


def _import(modules: Sequence[str]) -> None:
    for module in modules:
        importlib.import_module(module)


def in_new_process(function: Callable[..., T], *args: object) -> T:
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *args).result()
