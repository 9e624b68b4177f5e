"""A method's arguments from files, from the command line, or made up."""

import argparse
import json
import math
import os
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from etwgpu.cli import common
from etwgpu.errors import FormatError, InputError
from etwgpu.ir import sym
from etwgpu.ir.dtype import FLOATS, DType
from etwgpu.ir.graph import TensorType
from etwgpu.ir.signature import Parameter, Signature
from etwgpu.runtime.methods import arguments

HELP = """An INPUT is FILE.npy or a number, for the next argument; NAME=FILE.npy or NAME=NUMBER, for the
argument of that name; or FILE.npz or FILE.safetensors, for the arguments that its keys name."""
MAX_MADE_UP_BYTES = 4 << 30
_SAFETENSORS = {"BOOL": "bool", "C64": "complex64", "BF16": "uint16"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("int", "uint", "float")
    for bits in (8, 16, 32, 64)
}
_DAMAGE = (
    ValueError,
    LookupError,
    TypeError,
    EOFError,
    RuntimeError,
    OverflowError,
    SyntaxError,
    MemoryError,
)


def options(parser: argparse.ArgumentParser, made_up: bool = False) -> None:
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="see above; random if left out" if made_up else "see above"
    )
    if made_up:
        about = "the shape of a random input, like x=8x3x224x224 (default: as at export)"
        parser.add_argument("--shape", action="append", default=[], metavar="NAME=SHAPE", help=about)
    parser.description = f"{parser.description}\n\n{HELP}"


def call(
    signature: Signature, words: list[str], shapes: list[str] | None = None
) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword arguments. With `shapes`, missing ones are made up."""
    wanted = {p.name: p for p in signature.inputs if isinstance(p.type, TensorType | sym.Sym)}
    given = _assign([pair for word in words for pair in _parse(word, wanted)], list(wanted))
    if missing := [name for name in wanted if name not in given]:
        if shapes is None:
            raise InputError(f"There is no input for {', '.join(missing)}. Pass {missing[0]}=FILE.npy.")
        given = _make_up(wanted, given, shapes)
    elif shapes:
        raise InputError("--shape is for random inputs, but every input was given.")
    leaves = (_fitted(given[p.name], p) if p.name in wanted else p.type for p in signature.inputs)
    named = arguments.nest(signature.arguments, leaves)
    return [named.pop(key) for key in list(named)[: signature.positional]], named


def _parse(word: str, wanted: dict[str, Parameter]) -> list[tuple[str | None, Any]]:
    name, text = word.split("=", 1) if "=" in word and not os.path.isfile(word) else ("", word)
    try:
        return [(name or None, json.loads(text))]
    except (ValueError, RecursionError):
        arrays = read(Path(text))
    if name and len(arrays) != 1 and name not in arrays:
        raise InputError(f"{text} holds {', '.join(arrays)}, so it cannot stand for {name} alone.")
    if name or (len(arrays) == 1 and not arrays.keys() & wanted.keys()):
        return [(name or None, arrays.get(name, next(iter(arrays.values()))))]
    # numpy.savez names its positional arguments so.
    return [
        (None if key.startswith("arr_") and key not in wanted else key, array)
        for key, array in arrays.items()
    ]


def _assign(pairs: list[tuple[str | None, Any]], names: list[str]) -> dict[str, Any]:
    free = [name for name in names if name not in {key for key, _ in pairs}]
    given: dict[str, Any] = {}
    for key, value in pairs:
        name = key or (free.pop(0) if free else None)
        if name not in names or name in given:
            problem = f"got {name} twice" if name in given else f"got {name or 'more than that'}"
            raise InputError(f"This method takes {', '.join(names) or 'no inputs'}, but {problem}.")
        given[name] = value
    return given


def read(path: Path) -> dict[str, Any]:
    """The arrays of a file, which is known by its first bytes."""
    try:
        with path.open("rb") as file:
            magic = file.read(9)
        if magic[8:] == b"{" and not magic.startswith((b"\x93NUMPY", b"PK\x03\x04")):
            return {name: _array(**tensor) for name, tensor in safetensors.deserialize(path.read_bytes())}
        if not magic.startswith((b"\x93NUMPY", b"PK")):
            raise FormatError(f"Cannot read {path}: it is not a .npy, .npz or .safetensors file.")
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": np.array(loaded)}
        with loaded:
            return dict(loaded)
    except OSError as error:
        raise FormatError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (
        *_DAMAGE,
        zipfile.BadZipFile,
        zlib.error,
        tokenize.TokenError,
        safetensors.SafetensorError,
    ) as error:
        raise FormatError(
            f"Cannot read {path}: it is damaged, or holds no plain arrays ({error})."
        ) from error


def _array(dtype: str, shape: list[int], data: bytes) -> Any:
    array = np.frombuffer(data, _SAFETENSORS[dtype]).reshape(shape)
    return arguments.to_numpy(array, DType.bfloat16) if dtype == "BF16" else array


def _fitted(value: Any, parameter: Parameter) -> Any:
    if not isinstance(parameter.type, TensorType):
        return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    if isinstance(value, np.ndarray):
        return value.astype(value.dtype.newbyteorder("="), copy=False)
    try:
        with np.errstate(all="raise"):
            return np.array(value).astype(_host_type(parameter.type.dtype), casting="same_kind")
    except (TypeError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"{parameter.name}: {value!r} does not convert to {parameter.type.dtype}."
        ) from error


def _host_type(dtype: DType) -> Any:
    return np.float32 if dtype is DType.bfloat16 else dtype.numpy


def _make_up(wanted: dict[str, Parameter], given: dict[str, Any], shapes: list[str]) -> dict[str, Any]:
    chosen = {name: list(np.shape(value)) or [value] for name, value in given.items()}
    for word in shapes:
        name, _, text = word.rpartition("=")
        sizes = text.replace(",", "x").split("x")
        name = name or next(iter(wanted))
        if name not in wanted or not all(size.isdecimal() for size in sizes):
            raise InputError(f"--shape {word}: expected NAME=SHAPE like {next(iter(wanted))}=2x16.")
        chosen[name] = list(map(int, sizes))
    declared = {name: getattr(p.type, "shape", [p.type]) for name, p in wanted.items()}
    pairs = [(sym.as_atom(size), got) for name in chosen for size, got in zip(declared[name], chosen[name])]
    symbols = {atom.name: got for atom, got in pairs if atom and atom.op == "symbol" and type(got) is int}
    random = np.random.default_rng(0)
    made: dict[str, Any] = {}
    for name in (name for name in wanted if name not in given):
        shape = chosen.get(name) or [sym.evaluate(size, symbols) for size in declared[name]]
        kind = wanted[name].type
        if not isinstance(kind, TensorType):
            made[name] = shape[0]
        elif (
            math.prod(max(size, 1) for size in shape) * kind.dtype.itemsize > MAX_MADE_UP_BYTES
            or min(shape, default=0) < 0
        ):
            raise InputError(f"{name}: cannot make up an input of shape {shape}. Choose one with --shape.")
        else:
            # Ones are valid as ids, as masks and as divisors.
            values = (
                random.standard_normal(shape, np.float32) if kind.dtype in FLOATS else np.ones(shape, bool)
            )
            made[name] = np.asarray(values, _host_type(kind.dtype))
    common.note("Made-up inputs: " + ", ".join(f"{n} {list(np.shape(x)) or x}" for n, x in made.items()))
    return given | made
