"""Times whole calls of a .pte, from host input to host output."""

import argparse
import time
from collections.abc import Callable

import numpy as np

from etwgpu.cli import common, inputs

# An idle GPU takes about this long to raise its clocks.
WARM_UP_MS = 200


def arguments(parser: argparse.ArgumentParser) -> None:
    common.program_options(parser)
    inputs.options(parser, made_up=True)
    parser.add_argument("--calls", type=common.positive, default=30, help="timed calls (default: 30)")


def run(args: argparse.Namespace) -> None:
    began = time.perf_counter()
    with common.open_program(args) as program:
        opened = (time.perf_counter() - began) * 1e3
        method = program.method(args.method)
        given = inputs.call(method.signature, args.inputs, args.shape)
        call = lambda: method.run(*given)
        first = opened + _ms(call)
        warm = 0.0
        while warm < WARM_UP_MS:
            warm += _ms(call)
        times = [_ms(call) for _ in common.progress(range(args.calls), "calls")]
        stats = program.stats
    least, median, slow, most = np.percentile(times, [0, 50, 90, 100]).tolist()
    figures = {"median_ms": median, "min_ms": least, "p90_ms": slow, "max_ms": most, "first_result_ms": first}
    rows = [
        ("Adapter", program.device.name),
        ("Load and first call", f"{first:.0f} ms"),
        (
            f"Median of {args.calls} calls",
            f"{median:.3f} ms (least {least:.3f}, 90% under {slow:.3f}, most {most:.3f})",
        ),
        ("Dispatches", stats.dispatches),
        ("GPU memory", common.size(stats.gpu_bytes)),
        ("Ops on the CPU", ", ".join(stats.cpu_ops) or "none"),
    ]
    data = {"device": program.device.name, "calls": args.calls, **figures, **vars(stats)}
    common.emit(args, data, common.table(rows))


def _ms(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1e3
