"""Calls with their expected results, in a file that replays without torch.

The file is safetensors. Its tensor `manifest` is JSON text that lists the cases.
"""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

import etwgpu
from etwgpu.errors import FormatError, InputError
from etwgpu.serialization import bundle
from etwgpu.serialization.files import replacing
from etwgpu.testing.comparison import Comparison, as_value, describe, judge, named_leaves, observed
from etwgpu.testing.tolerance import Tolerance, Value

VERSION = 1
Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Case:
    """With `kwargs` None, `args` is ExecuTorch's flat list, and so are the results."""

    method: str | None
    args: Sequence[Any]
    kwargs: Mapping[str, Any] | None
    expected: Mapping[str, Value]


def assert_matches_goldens(
    goldens: Location,
    program: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_error: float | None = None,
    allow_cpu: bool = False,
    **loading: Any,
) -> None:
    """Raise AssertionError unless the .pte `program` gives the results in `goldens`.

    `goldens` is a file from `save_goldens`, or a .bpte, which brings its own program. `loading` goes to
    `etwgpu.load`, and the other arguments are those of `assert_matches_eager`.
    """
    replay(goldens, program, Tolerance(rtol, atol, max_error), **loading).require(allow_cpu)


def replay(goldens: Location, source: Any, tolerance: Tolerance, **loading: Any) -> Comparison:
    try:
        with open(goldens, "rb") as file:
            bundled, cases = read(file.read())
    except (OSError, FormatError) as error:
        raise FormatError(f"Cannot read {goldens}: {getattr(error, 'strerror', None) or error}.") from error
    source = bundled if source is None else source
    if source is None:
        raise InputError(f"Name the .pte to compare with {goldens}.")
    found = Comparison()
    with etwgpu.load(source, **{"lazy": True, **loading}) as program:
        for number, case in enumerate(cases, 1):
            method = program.method(case.method)
            name = describe(number, (case.args, case.kwargs or {}))
            if case.kwargs is None:
                actual = observed(method.run_flat(case.args), ())
            else:
                actual = observed(method.run(case.args, case.kwargs), (case.args, case.kwargs))
            found.add(
                name, judge(name, list(actual.values()), case.expected, tolerance), program.stats.cpu_ops
            )
    return found


def save(path: Location, cases: Sequence[Case]) -> None:
    tensors: dict[str, Any] = {}

    def store(value: Value) -> dict[str, Any]:
        if not value.dtype:
            return {"plain": value.data}
        key = str(len(tensors))
        is_complex = value.data.dtype.kind == "c"
        parts = np.stack([value.data.real, value.data.imag]) if is_complex else value.data
        tensors[key] = np.array(parts, order="C")
        return {"tensor": key, "dtype": value.dtype, "noise": value.noise}

    def nested(tree: Any) -> dict[str, Any]:
        if isinstance(tree, Mapping):
            return {"dict": [[key, nested(part)] for key, part in tree.items()]}
        if isinstance(tree, list | tuple):
            return {"list": [nested(part) for part in tree]}
        parts = list(named_leaves(tree))
        return nested([leaf for _, leaf in parts]) if parts[0][0] else store(as_value(tree))

    listed = [
        {
            "method": case.method,
            "call": nested([case.args, case.kwargs]),
            "expected": {name: store(value) for name, value in case.expected.items()},
        }
        for case in cases
    ]
    tensors["manifest"] = np.frombuffer(json.dumps({"version": VERSION, "cases": listed}).encode(), np.uint8)
    with replacing(path) as file:
        file.write(safetensors.numpy.save(tensors))


def read(data: bytes) -> tuple[bytes | None, list[Case]]:
    """The .pte, if the file holds one, and the cases."""
    source, cases = _bundled(data) if data[4:8] == bundle.IDENTIFIER else (None, _saved(data))
    if not cases:
        raise FormatError("it holds no case")
    return source, cases


def _bundled(data: bytes) -> tuple[bytes, list[Case]]:
    source, cases = bundle.read(memoryview(data))
    return bytes(source), [
        Case(
            method,
            [np.array(value) if dtype else value for value, dtype in inputs],
            None,
            {f"result {i}": Value(*item) for i, item in enumerate(outputs)},
        )
        for method, inputs, outputs in cases
    ]


def _saved(data: bytes) -> list[Case]:
    def fetch(entry: Mapping[str, Any]) -> Value:
        if "plain" in entry:
            if not isinstance(entry["plain"], int | float | str | None):
                raise ValueError
            return Value(entry["plain"])
        # Each tensor serves once, so that a small file cannot ask for many copies.
        array = np.array(tensors.pop(entry["tensor"]))
        dtype = str(entry["dtype"])
        noise = float(entry["noise"])
        if dtype.startswith("complex"):
            real, imaginary = array
            array = np.stack([real, imaginary], -1).view(dtype)[..., 0]
        if not 0 <= noise < math.inf or array.dtype.name != dtype.replace("bfloat16", "float32"):
            raise ValueError
        return Value(array, dtype, noise)

    def nested(entry: Mapping[str, Any]) -> Any:
        if "dict" in entry:
            return {key: nested(part) for key, part in entry["dict"]}
        return [nested(part) for part in entry["list"]] if "list" in entry else fetch(entry).data

    def case(entry: Mapping[str, Any]) -> Case:
        args, kwargs = nested(entry["call"])
        if not isinstance(args, list) or not isinstance(entry["method"], str | None):
            raise ValueError
        return Case(entry["method"], args, dict(kwargs), {k: fetch(v) for k, v in entry["expected"].items()})

    try:
        tensors = safetensors.numpy.load(data)
        manifest = json.loads(tensors["manifest"].tobytes())
        if manifest["version"] > VERSION:
            raise FormatError(f"it has version {manifest['version']}; upgrade etwgpu to read it")
        return [case(entry) for entry in manifest["cases"]]
    except (safetensors.SafetensorError, *_MALFORMED) as error:
        raise FormatError("it is damaged, or is neither saved goldens nor a .bpte") from error


_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
