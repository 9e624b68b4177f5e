"""Runs a .pte once, and prints or saves its results."""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from etwgpu.cli import common, inputs
from etwgpu.errors import InputError
from etwgpu.serialization.files import replacing
from etwgpu.testing.comparison import leaves

SUFFIXES = (".npy", ".npz", ".safetensors")
# Larger results are summarized.
SHOWN = 1000


def arguments(parser: argparse.ArgumentParser) -> None:
    common.program_options(parser)
    inputs.options(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="save the results: " + ", ".join(SUFFIXES)
    )
    parser.add_argument("--only", action="append", metavar="NAME", help="compute only this result")


def run(args: argparse.Namespace) -> None:
    if args.output and args.output.suffix not in SUFFIXES:
        raise InputError(f"--output {args.output}: the name must end in one of {', '.join(SUFFIXES)}.")
    with common.open_program(args) as program:
        method = program.method(args.method)
        values = leaves(method.run(*inputs.call(method.signature, args.inputs), outputs=args.only))
        stats = program.stats
        paths = [path or "0" for path in method.signature.results.paths()]
    names = [
        p for key in dict.fromkeys(args.only or ()) for p in paths if f"{p}.".startswith(f"{key}.")
    ] or paths
    results = {name: np.asarray(value) for name, value in zip(names, values) if value is not None}
    if args.output:
        _save(args.output, results)
    lines = []
    for name, array in results.items():
        lines.append(f"{name}: {array.dtype}{list(array.shape)}")
        lines += (
            [] if args.output else [np.array2string(array, precision=5, threshold=100, max_line_width=100)]
        )
    if args.output:
        lines.append(f"Saved to {args.output}")
    if stats.cpu_ops:
        lines.append(f"These ops ran on the CPU: {', '.join(stats.cpu_ops)}")
    described = {
        name: {"dtype": x.dtype.name, "shape": x.shape, "values": x.tolist() if x.size <= SHOWN else None}
        for name, x in results.items()
    }
    common.emit(args, {"results": described, **vars(stats)}, *lines)


def _save(path: Path, results: dict[str, Any]) -> None:
    if path.suffix == ".npy" and len(results) != 1:
        raise InputError(
            f"A .npy holds one array, but the results are {', '.join(results)}. Use .npz or --only."
        )
    with replacing(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(results.values())))
        elif path.suffix == ".npz":
            # numpy.savez would take a result called "file" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in results.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
        else:
            try:
                file.write(safetensors.numpy.save(results))
            except safetensors.SafetensorError as error:
                raise InputError(
                    f"A .safetensors file cannot hold these results ({error}). Use .npz."
                ) from error
