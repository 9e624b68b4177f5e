"""The blob of ExecuTorch's Vulkan and WebGPU backends, as a Graph whose shapes are upper bounds."""

import hashlib
import itertools
import struct
from collections.abc import Sequence
from typing import Any

from etwgpu.ir.dtype import FLOATS, DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, StateSpec, TensorType, WeightSpec
from etwgpu.serialization import checks, kernels
from etwgpu.serialization.blob import Blob
from etwgpu.serialization.flatbuffer import Schema

BACKEND_ID = "VulkanBackend"

_SCHEMA = Schema("""
file_identifier "VK00"; root_type Graph;
table Graph {
  version: string; calls: [Call]; values: [Slot]; inputs: [uint]; outputs: [uint]; constants: [Bytes];
}
table Call { id: uint; name: string; args: [int]; }
table Bytes { offset: ulong; length: ulong; key: string; }
table Slot { value: Value; }
union Value { Null, Int, Double, Bool, Tensor, Ints, Doubles, Bools, Values, String, SymInt }
table Null {}
table Int { value: long; }
table Double { value: double; }
table Bool { value: bool; }
table Tensor {
  dtype: ubyte; shape: [uint]; constant: int; memory: int; storage: ubyte; layout: ubyte;
  outer_dtype: ubyte = 127;
}
table Ints { value: [long]; }
table Doubles { value: [double]; }
table Bools { value: [bool]; }
table Values { ids: [int]; }
table String { value: string; }
table SymInt {}
""")
_DTYPES = [
    DType[name] for name in ("bool", "uint8", "int8", "int32", "float16", "float32", "float64", "int64")
]


def read(data: memoryview, dtypes: Sequence[DType | None]) -> Blob:
    """`dtypes` are those of the call's inputs and outputs in the .pte; the blob may have narrowed them."""
    checks.require(bytes(data[4:8]) == b"VH00", f"a {BACKEND_ID} delegate does not hold a Vulkan graph")
    start, length, data_start, data_length = struct.unpack("<3IQ", checks.span(data, 10, 20, "a header"))
    root = _SCHEMA.decode(checks.span(data, start, length, "a Vulkan graph"))
    checks.require(
        len(dtypes) == len(root.inputs) + len(root.outputs),
        "a Vulkan delegate does not fit its call; one that changes a buffer needs alias_buffer_mutations",
    )
    blob = _Reader(root, checks.span(data, data_start, data_length, "Vulkan weights")).read(dtypes)
    checks.graph(blob.graph)
    return blob


def _outer_dtype(tensor: Any) -> DType:
    return checks.item(_DTYPES, tensor.dtype if tensor.outer_dtype == 127 else tensor.outer_dtype, "dtype")


class _Reader:
    def __init__(self, root: Any, inline: memoryview) -> None:
        self.root = root
        self.inline = inline
        self.values = [slot.value for slot in root.values]
        checks.require(all(self.values), "a value is missing")
        tensors = [value for value in self.values if value.kind == "Tensor"]
        self.half = any(
            _DTYPES.index(DType.float16) == t.dtype and _outer_dtype(t) is DType.float32 for t in tensors
        )
        self.graph = Graph(precision="f16" if self.half else "f32")
        self.blob = Blob(self.graph, bounded=True)
        self.ids = itertools.count(len(self.values))
        # An op may write a value again, so each has a latest version. Prepacking makes an alias.
        self.latest: dict[int, Ref] = {}
        self.aliases: dict[int, int] = {}
        self.written: set[int] = set()
        self.budget = 1 << 22

    def read(self, dtypes: Sequence[DType | None]) -> Blob:
        graph = self.graph
        count = len(self.root.inputs)
        for id, dtype in zip(self.root.inputs, dtypes):
            self.input(id, dtype)
        for call in self.root.calls:
            self.call(call)
        for id, dtype in zip(self.root.outputs, dtypes[count:]):
            result = self.argument(id)
            graph.outputs.append(self.convert(result, _narrow(dtype)) if dtype else result)
        changed = [constant for constant in graph.constants if constant.id in self.written]
        graph.constants = [constant for constant in graph.constants if constant.id not in self.written]
        graph.states = [StateSpec(c.id, str(c.id), c.key, c.type, self.latest[c.id]) for c in changed]
        return self.blob

    def value(self, id: int) -> Any:
        self.budget -= 1
        checks.require(self.budget > 0, "its lists hold more items than a graph can")
        return checks.item(self.values, id, "value")

    def emit(self, op: str, *args: Any, **kwargs: Any) -> Ref:
        self.graph.nodes.append(Node(op, args, kwargs, (id := next(self.ids),)))
        return Ref(id)

    def convert(self, tensor: Any, dtype: DType) -> Ref:
        return self.emit("aten._to_copy.default", tensor, dtype=dtype)

    def input(self, id: int, dtype: DType | None) -> None:
        value = self.value(id)
        kind = TensorType(dtype, (1,)) if dtype else 0
        if value.kind == "Tensor":
            kind = checks.tensor(_narrow(dtype or _outer_dtype(value)).value, value.shape)
        self.graph.inputs.append(InputSpec(id, f"value {id}", kind))
        as_number = dtype and value.kind != "Tensor"
        self.latest[id] = self.emit("aten._local_scalar_dense.default", Ref(id)) if as_number else Ref(id)

    def constant(self, id: int, tensor: Any) -> Ref:
        stored = checks.item(self.root.constants, tensor.constant, "constant")
        kind = checks.tensor(checks.item(_DTYPES, tensor.dtype, "dtype").value, tensor.shape)
        key = stored.key
        if not key and stored.length:
            contents = checks.span(self.inline, stored.offset, stored.length, "a weight")
            self.budget -= len(contents) >> 10
            self.blob.data[key := hashlib.sha256(contents).hexdigest()] = contents
        self.graph.constants.append(WeightSpec(id, key, kind))
        return self.convert(Ref(id), DType.float32) if self.half and kind.dtype is DType.float16 else Ref(id)

    def argument(self, id: int, nested: bool = False) -> Any:
        value = self.value(id)
        id = self.aliases.get(id, id)
        if value.kind == "Values":
            checks.require(not nested, "a list holds a list")
            return [self.argument(item, nested=True) for item in value.ids]
        if value.kind not in ("Tensor", "SymInt"):
            plain = getattr(value, "value", None)
            self.budget -= len(plain) if isinstance(plain, list) else 0
            # The writer stores 1 and 1.0 as one value, so an integer may arrive as a float.
            return (
                int(plain)
                if isinstance(plain, float) and plain.is_integer() and abs(plain) < 2**31
                else plain
            )
        if id not in self.latest and value.kind == "Tensor" and value.constant >= 0:
            self.latest[id] = self.constant(id, value)
        checks.require(id in self.latest, f"value {id} is used before it is defined")
        return self.latest[id]

    def call(self, call: Any) -> None:
        checks.require(call.args, f"a call of {call.name} has no result")
        *given, last = call.args
        op = call.name
        if op.count(".") == 1:
            op = ("aten." if op.startswith(("sym_", "_")) else "llama.") + op
        if op == "et_vk.prepack.default" and given:
            self.argument(given[0])
            self.aliases[last] = self.aliases.get(given[0], given[0])
            return
        results = list(getattr(self.value(last), "ids", [last]))
        kernel = kernels.known(op)
        roles = kernel.roles if kernel and len(kernel.roles) >= len(given) else (".",) * len(given)
        args = []
        kwargs = {}
        for position, (role, id) in enumerate(zip(roles, given)):
            keyword, _, kind = role.rpartition("=")
            later = "t" in roles[:position]
            value = self.dtype(op, given[0], results, keyword, later) if kind == "t" else self.argument(id)
            if kind == "!" and self.value(id).kind == "Tensor":
                results.append(id)
            if keyword:
                kwargs[keyword] = value
            elif kind != "_":
                args.append(value)
        ids = tuple(next(self.ids) for _ in results)
        self.graph.nodes.append(Node(op, tuple(args), kwargs, ids))
        for id, new in zip(results, ids):
            id = self.aliases.get(id, id)
            self.written.update([id] if id in self.latest else [])
            self.latest[id] = Ref(new)

    def dtype(self, op: str, source: int, results: list[int], keyword: str, later: bool) -> DType | None:
        """The blob drops dtype arguments, but the tensors around the op tell what they were."""
        tensors = [self.value(id) for id in (*results, source)]
        kinds = [_outer_dtype(tensor) for tensor in tensors if tensor.kind == "Tensor"]
        if "quantize" in op or "choose_qparams" in op:
            quantized = next((kind for kind in kinds if kind not in FLOATS), DType.int8)
            return None if later and "choose" in op else kinds[0] if later or keyword else quantized
        return kinds[0] if kinds else None


def _narrow(dtype: DType) -> DType:
    return DType.float32 if dtype is DType.float64 else dtype
