"""Checks that a .pte gives the right results. The exit code is 1 if it does not.

  etwgpu compare model.pt2 model.pte      against PyTorch, with each dynamic size at its bounds too
  etwgpu compare model.golden model.pte   against saved goldens, without torch
  etwgpu compare model.bpte               against the cases of a bundled program, without torch

A .pt2 is a pickle, and loading it runs code. Use only one that you trust."""

import argparse
import logging
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from etwgpu import cli, testing
from etwgpu.cli import common, inputs
from etwgpu.errors import FormatError, InputError
from etwgpu.testing import goldens
from etwgpu.testing.comparison import Comparison
from etwgpu.testing.tolerance import Tolerance


def arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", type=Path, help="a .pt2 from torch.export.save, saved goldens, or a .bpte")
    add("program", type=Path, nargs="?", help="a .pte file")
    add("--inputs", nargs="+", metavar="INPUT", help="as for `etwgpu run`, instead of the .pt2's example")
    add("--method", metavar="NAME", help="the method that the .pt2 became (default: forward)")
    add("--report", type=Path, metavar="FILE", help="the HTML report (default for a .pt2: NAME-report.html)")
    add(
        "--save-goldens",
        type=Path,
        metavar="FILE",
        help="keep the .pt2's cases, to replay them without torch",
    )
    add("--rtol", type=float, help="the relative tolerance of each element")
    add("--atol", type=float, help="the absolute tolerance of each element")
    add(
        "--max-error",
        type=float,
        metavar="E",
        help="judge by relative L2 error instead, as for quantized files",
    )
    add("--no-cpu", action="store_true", help="fail if any op runs on the CPU")
    common.data_option(parser)
    common.device_option(parser)


def run(args: argparse.Namespace) -> int:
    tolerance = Tolerance(args.rtol, args.atol, args.max_error)
    report = args.report
    # Only the name makes it a pickle: a file that is passed as goldens must never be loaded as one.
    if args.reference.suffix == ".pt2":
        found = _against_eager(args, tolerance)
        report = report or Path(f"{args.program.stem}-report.html")
    elif args.inputs or args.method or args.save_goldens:
        raise InputError("--inputs, --method and --save-goldens need a .pt2 as the reference.")
    else:
        found = goldens.replay(args.reference, args.program, tolerance, device=args.device, data=args.data)
    if report:
        found.save_report(report, f"{(args.program or args.reference).name} against {args.reference.name}")
    ok = found.ok and not (args.no_cpu and found.cpu_ops)
    data = {"ok": ok, "culprit": found.culprit and asdict(found.culprit), **asdict(found), "report": report}
    lines = [str(found), f"The report is {report}"] if report else [str(found)]
    common.emit(args, data, *lines)
    return 0 if ok else cli.FAILED


def _against_eager(args: argparse.Namespace, tolerance: Tolerance) -> Comparison:
    if args.program is None:
        raise InputError(f"Name the .pte to compare with {args.reference}.")
    compare = testing.compare
    with common.open_program(args) as program:
        exported = _load(args.reference)
        example, kwargs = exported.example_inputs or ((), {})
        if args.inputs or exported.example_inputs is None:
            signature = program.method(args.method).signature
            example, kwargs = _as_torch(inputs.call(signature, args.inputs or []))
        options = {"method": args.method, "save_goldens": args.save_goldens, **asdict(tolerance)}
        return compare(exported, program, example, kwargs, by_layer=True, progress=common.progress, **options)


def _load(path: Path) -> Any:
    import torch

    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise FormatError(f"Cannot read {path}: it is not a file from torch.export.save.")
    # It logs a traceback before it raises.
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    try:
        return torch.export.load(path)
    except Exception as error:
        raise FormatError(f"Cannot read {path}: torch.export.load says: {error}") from error


def _as_torch(call: Any) -> Any:
    import torch
    from torch.utils import _pytree as pytree

    return pytree.tree_map_only(np.ndarray, torch.tensor, call)
