"""Times each dispatch of a .pte by the GPU's own clock, and sets it against the device's ceilings."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from etwgpu import profiler
from etwgpu.cli import common, inputs
from etwgpu.serialization.files import replacing


def arguments(parser: argparse.ArgumentParser) -> None:
    common.program_options(parser)
    inputs.options(parser, made_up=True)
    parser.add_argument(
        "--calls", type=common.positive, default=10, help="calls to take medians of (default: 10)"
    )
    parser.add_argument(
        "--top", type=common.positive, default=20, help="the slowest dispatches to list (default: 20)"
    )
    parser.add_argument("--all", action="store_true", help="list every dispatch, in running order")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write JSON that ui.perfetto.dev opens")


def run(args: argparse.Namespace) -> None:
    with common.open_program(args) as program:
        call = inputs.call(program.method(args.method).signature, args.inputs, args.shape)
        ceilings = profiler.ceilings(program.device)
        found = profiler.profile(program, *call, method=args.method, calls=args.calls)
    if args.trace:
        with replacing(args.trace) as file:
            file.write(json.dumps(found.trace()).encode())

    def figures(kernels: list[profiler.Kernel]) -> list[str]:
        seconds = sum(kernel.seconds for kernel in kernels)
        cells = [f"{seconds * 1e6:.1f}", f"{seconds / found.gpu_seconds:.1%}" if found.gpu_seconds else "-"]
        for work, ceiling in (("traffic", ceilings.bytes_per_second), ("flops", ceilings.flops_per_second)):
            rate = sum(getattr(kernel, work) for kernel in kernels) / seconds if seconds else 0
            cells.append(f"{rate / 1e9:,.1f} {rate / ceiling:4.0%}" if rate else "-")
        return cells

    kinds: dict[str, list[profiler.Kernel]] = {}
    for kernel in found.kernels:
        kinds.setdefault(kernel.label, []).append(kernel)
    totals = sorted(kinds.items(), key=lambda kind: -sum(kernel.seconds for kernel in kind[1]))
    listed = list(enumerate(found.kernels))
    listed = listed if args.all else sorted(listed, key=lambda entry: -entry[1].seconds)[: args.top]
    header = ["µs", "Share", "GB/s, of top", "GFLOP/s, of top", "Kernel"]
    by_kind: list[list[Any]] = [
        ["Count", *header],
        *([len(group), *figures(group), label] for label, group in totals),
    ]
    each: list[list[Any]] = [["#", *header, "Groups", "Module", "Ops"]]
    each += [[i, *figures([k]), k.label, k.groups, _short(k.modules, 1), _short(k.ops, 5)] for i, k in listed]
    common.emit(
        args,
        {**asdict(found), "gpu_seconds": found.gpu_seconds, "ceilings": asdict(ceilings)},
        f"{found.device}; its measured top is {ceilings.bytes_per_second / 1e9:,.0f} GB/s "
        f"and {ceilings.flops_per_second / 1e9:,.0f} GFLOP/s",
        f"A call takes {found.call_seconds * 1e3:.3f} ms: "
        f"{found.host_seconds * 1e3:.3f} ms on the host until the "
        f"submit, and {found.gpu_seconds * 1e3:.3f} ms in {len(found.kernels)} dispatches, each timed alone",
        *([f"These ops ran on the CPU: {', '.join(found.cpu_ops)}"] if found.cpu_ops else []),
        "",
        common.table(by_kind, ">>>>>"),
        "",
        common.table(each, ">>>>><>"),
    )


def _short(names: list[str], most: int) -> str:
    shown = [name.split(".")[1] if name.startswith("aten.") else name for name in names]
    if len(shown) > most:
        shown[most:] = [f"+{len(names) - most}"]
    return " ".join(shown)
