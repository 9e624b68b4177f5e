"""Writes a .pte whose methods are one delegate each. The weights follow later, in any order and in parts."""

import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from etwgpu.ir import sym
from etwgpu.ir.graph import Graph, TensorType
from etwgpu.ir.signature import Parameter, Signature, Tree
from etwgpu.serialization import blob, checks, pte

ALIGNMENT = 128
# ExecuTorch's extended header: its name, its size, the program's, and the start and size of the segments.
_HEADER = struct.Struct("<4sI3Q")
_LEAF: dict[str, Any] = {"type": None, "context": None, "children_spec": []}


class Delegated(NamedTuple):
    """A method that takes tensors, and gives one of this type."""

    graph: Graph
    result: TensorType


class Layout:
    """Where everything lies in the file. `constants` are methods that give a number, or a list of them."""

    def __init__(self, methods: Mapping[str, Delegated], constants: Mapping[str, int | list[int]]) -> None:
        blobs = [blob.write(blob.Blob(graph, _signature(graph))) for graph, _ in methods.values()]
        weights = {c.key: checks.nbytes(c.type) for graph, _ in methods.values() for c in graph.constants}
        # The first segment is for constants outside the delegates, of which there are none.
        segments = []
        end = 0
        for size in (0, *map(len, blobs), *weights.values()):
            segments.append({"offset": _aligned(end), "size": size})
            end = _aligned(end) + size
        root = {
            "methods": [
                *(_delegating(name, method, 1 + n) for n, (name, method) in enumerate(methods.items())),
                *(_constant(name, value) for name, value in constants.items()),
            ],
            "inline_constants": [],
            "inline_blobs": [],
            "segments": segments,
            "constants": {"segment": 0, "offsets": [0]},
            "named": [{"key": key, "segment": n} for n, key in enumerate(weights, 1 + len(blobs))],
        }
        program = pte.SCHEMA.encode(root, keep_empty=True)
        length = len(program) + _HEADER.size
        base = _aligned(length)
        (root_offset,) = struct.unpack_from("<I", program)
        header = _HEADER.pack(b"eh00", _HEADER.size, length, base, end)
        start = struct.pack("<I", root_offset + _HEADER.size) + program[4:8] + header + program[8:]
        offsets = [base + segment["offset"] for segment in segments[1:]]
        self._known = [(0, start), *zip(offsets, blobs)]
        self.offsets = dict(zip(weights, offsets[len(blobs) :], strict=True))
        self.nbytes = base + end

    def begin(self, file: BinaryIO) -> None:
        """Writes all but the weights, which belong at their `offsets`."""
        for offset, content in self._known:
            file.seek(offset)
            file.write(content)
        file.truncate(self.nbytes)


def _aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def _signature(graph: Graph) -> Signature:
    names = tuple(spec.name for spec in graph.inputs)
    inputs = tuple(Parameter(spec.name, spec.type) for spec in graph.inputs)
    return Signature(Tree("dict", (Tree(),) * len(names), names), len(names), inputs, Tree())


def _delegating(name: str, method: Delegated, segment: int) -> dict[str, Any]:
    kinds = [spec.type for spec in method.graph.inputs if isinstance(spec.type, TensorType)]
    count = len(kinds)
    values = []
    arena = 0
    for kind in (*kinds, method.result):
        bound = TensorType(kind.dtype, tuple(map(sym.high, kind.shape)))
        tensor = {
            "kind": "Tensor",
            "dtype": kind.dtype.value,
            "sizes": bound.shape,
            "dim_order": range(len(kind.shape)),
            "place": {"arena": 1, "low": arena},
            "dynamism": int(bound != kind),
        }
        values.append(tensor)
        arena = _aligned(arena + checks.nbytes(bound))
    call = _nested("tuple", [_nested("tuple", [_LEAF] * count), _nested("dict", []) | {"context": "[]"}])
    method_table = _method(name, values, count, call, _LEAF)
    method_table["chains"][0]["instructions"] = [
        {"action": {"kind": "Delegated", "index": 0, "args": range(count + 1)}}
    ]
    delegate = {"backend": blob.BACKEND_ID, "blob": {"in_segment": True, "index": segment}, "specs": []}
    return method_table | {"delegates": [delegate], "arenas": [0, arena]}


def _constant(name: str, value: int | list[int]) -> dict[str, Any]:
    numbers = value if isinstance(value, list) else [value]
    result = _nested("list", [_LEAF] * len(value)) if isinstance(value, list) else _LEAF
    return _method(name, [{"kind": "Int", "value": number} for number in numbers], 0, None, result)


def _method(name: str, values: Sequence[Any], inputs: int, call: Any, result: Any) -> dict[str, Any]:
    """The first `inputs` of its values are the arguments, and the others the results."""
    return {
        "name": name,
        "nesting": {"inputs": json.dumps([1, call]) if call else "", "outputs": json.dumps([1, result])},
        "values": [{"value": value} for value in values],
        "inputs": range(inputs),
        "outputs": range(inputs, len(values)),
        "chains": [{"inputs": [], "outputs": [], "instructions": []}],
        "operators": [],
        "delegates": [],
        "arenas": [0],
    }


def _nested(kind: str, children: Sequence[Any]) -> dict[str, Any]:
    """A node of torch's `treespec_dumps`."""
    return {"type": f"builtins.{kind}", "context": "null", "children_spec": children}
