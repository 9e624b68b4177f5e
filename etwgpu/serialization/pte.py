"""ExecuTorch's containers: the .pte program and the .ptd data file. Tensor data is never copied."""

import mmap
import os
import struct
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from etwgpu.errors import FormatError
from etwgpu.ir.graph import Ref, TensorType
from etwgpu.serialization import checks
from etwgpu.serialization.flatbuffer import Schema

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

# Only the order and the types of fields matter; trailing ones that we do not need are left off.
SCHEMA = Schema("""
file_identifier "ET12"; root_type Program;
table Program {
  version: uint; methods: [Method]; inline_constants: [Bytes]; inline_blobs: [Bytes];
  segments: [Segment]; constants: Pieces; initial_values: [Pieces]; named: [Named];
}
table Bytes { data: [ubyte]; }
table Segment { offset: ulong; size: ulong; }
table Pieces { segment: uint; offsets: [ulong]; }
table Named { key: string; segment: uint; }
table Method {
  name: string; nesting: Nesting; values: [Slot]; inputs: [int]; outputs: [int]; chains: [Chain];
  operators: [Operator]; delegates: [Delegate]; arenas: [long];
}
table Nesting { inputs: string; outputs: string; }
table Slot { value: Value; }
union Value { Null, Int, Bool, Double, Tensor, String, Ints, Doubles, Bools, Tensors, MaybeTensors }
table Null {}
table Int { value: long; }
table Bool { value: bool; }
table Double { value: double; }
table String { value: string; }
table Ints { ids: [long]; }
table Doubles { value: [double]; }
table Bools { value: [bool]; }
table Tensors { ids: [int]; }
table MaybeTensors { ids: [int]; }
table Tensor {
  dtype: byte; storage_offset: int; sizes: [int]; dim_order: [ubyte]; requires_grad: bool; data: uint;
  place: Place; layout: byte; dynamism: byte; extra: Extra;
}
table Place { arena: uint; low: uint; high: uint; }
table Extra { initial_values: ulong; name: string; external: bool; }
table Operator { name: string; overload: string; }
table Delegate { backend: string; blob: BlobPlace; specs: [Spec]; }
table Spec { key: string; }
table BlobPlace { in_segment: bool; index: uint; }
table Chain { inputs: [int]; outputs: [int]; instructions: [Instruction]; }
table Instruction { action: Action; }
union Action { Kernel, Delegated, Move, Jump, Free }
table Kernel { index: int; args: [int]; }
table Delegated { index: int; args: [int]; }
table Move { source: int; target: int; }
table Jump { condition: int; target: int; }
table Free { value: int; }
""")
_PTD = Schema("""
file_identifier "FT01"; root_type Data;
table Data { version: uint; segments: [Segment]; named: [Named]; }
table Segment { offset: ulong; size: ulong; }
table Named { key: string; segment: uint; }
""")


@dataclass(frozen=True)
class TensorSlot:
    """A tensor slot of a method. If it is `dynamic`, the sizes of its type are upper bounds.

    `key` names its data or initial value, laid out by `dim_order`. `place` is where ExecuTorch's own
    runtime would keep it, which is all that ties a static view to its base.
    """

    type: TensorType
    dynamic: bool
    dim_order: tuple[int, ...]
    key: str
    name: str
    place: tuple[int, int, int] | None


@dataclass(frozen=True)
class KernelCall:
    """`op` is like `aten.add.out`. The slots of its arguments are followed by those of its results."""

    op: str
    args: list[int]


@dataclass(frozen=True)
class DelegateCall:
    backend: str
    blob: memoryview
    args: list[int]


@dataclass(frozen=True)
class Move:
    source: int
    target: int


@dataclass(frozen=True)
class JumpUnless:
    condition: int
    target: int


Instruction: TypeAlias = KernelCall | DelegateCall | Move | JumpUnless | None


@dataclass
class MethodCode:
    """A slot holds a TensorSlot, a plain value, or a list with Refs to other slots."""

    name: str
    slots: list[Any]
    inputs: list[int]
    outputs: list[int]
    instructions: list[Instruction]
    input_nesting: str
    output_nesting: str


@dataclass
class File:
    """`data` holds the named data, and the tensors of methods under the keys that their slots give."""

    methods: dict[str, MethodCode] = field(default_factory=dict)
    data: dict[str, memoryview] = field(default_factory=dict)


def view(source: Source) -> memoryview:
    """The bytes of `source`; a path is mapped into memory."""
    if isinstance(source, bytes | bytearray | memoryview):
        return memoryview(source if isinstance(source, bytes) else bytes(source))
    if not isinstance(source, str | os.PathLike):
        raise FormatError(f"it is a {type(source).__name__}; pass a path or bytes")
    try:
        with open(source, "rb") as file:
            empty = os.fstat(file.fileno()).st_size == 0
            return memoryview(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError) as error:
        raise FormatError(getattr(error, "strerror", None) or str(error)) from error


def read_data(data: memoryview) -> dict[str, memoryview]:
    """The named data of a .ptd."""
    checks.require(bytes(data[4:12]) == b"FT01FH01", "it is not an ExecuTorch data file (.ptd)")
    start, length, base = struct.unpack("<3Q", checks.span(data, 16, 24, "the header"))
    root = _PTD.decode(checks.span(data, 0, start + length, "the index"))
    return _named(root, _segments(root, data, base))


def read(data: memoryview) -> File:
    if data[4:8] != SCHEMA.identifier:
        hint = (
            "; it is a zip archive, such as a .pt2: lower it with etwgpu.export"
            if bytes(data[:2]) == b"PK"
            else ""
        )
        hint = "; it is a .ptd: pass it as data=" if data[4:8] == _PTD.identifier else hint
        raise FormatError("it is not an ExecuTorch program (.pte)" + hint)
    length = len(data)
    base = 0
    if bytes(data[8:12]) == b"eh00":
        length, base = struct.unpack("<2Q", checks.span(data, 16, 16, "the header"))
    root = SCHEMA.decode(checks.span(data, 0, length, "the program"))
    reader = _Reader(root, _segments(root, data, base))
    methods = {method.name: reader.method(method) for method in root.methods}
    checks.require(methods, "it has no methods")
    return File(methods, reader.data)


def _segments(root: Any, data: memoryview, base: int) -> list[memoryview]:
    return [
        checks.span(data, base + s.offset, s.size, "a segment") if s.size else data[:0] for s in root.segments
    ]


def _named(root: Any, segments: list[memoryview]) -> dict[str, memoryview]:
    return {named.key: checks.item(segments, named.segment, "segment") for named in root.named}


class _Reader:
    def __init__(self, root: Any, segments: list[memoryview]) -> None:
        self.root = root
        self.segments = segments
        self.data = _named(root, segments)

    def method(self, method: Any) -> MethodCode:
        values = [slot.value for slot in method.values]
        checks.require(
            len(method.chains) == 1, f"method {method.name!r} has {len(method.chains)} chains, not 1"
        )
        actions = [instruction.action for instruction in method.chains[0].instructions]

        def slots(ids: list[int]) -> list[int]:
            for id in ids:
                checks.item(values, id, "value")
            return ids

        def instruction(action: Any) -> Instruction:
            match action.kind:
                case "Kernel":
                    op = checks.item(method.operators, action.index, "operator")
                    name = f"{op.name.replace('::', '.')}.{op.overload or 'default'}"
                    return KernelCall(name, slots(action.args))
                case "Delegated":
                    delegate = checks.item(method.delegates, action.index, "delegate")
                    return DelegateCall(delegate.backend, self.blob(delegate.blob), slots(action.args))
                case "Move":
                    return Move(*slots([action.source, action.target]))
                case "Jump":
                    checks.item(range(len(actions) + 1), action.target, "instruction")
                    return JumpUnless(slots([action.condition])[0], action.target)
            return None

        return MethodCode(
            method.name,
            [self.slot(value, values) for value in values],
            slots(method.inputs),
            slots(method.outputs),
            [instruction(action) for action in actions],
            *((method.nesting.inputs, method.nesting.outputs) if method.nesting else ("", "")),
        )

    def blob(self, place: Any) -> memoryview:
        checks.require(place, "a delegate has no data")
        blobs = self.segments if place.in_segment else [blob.data for blob in self.root.inline_blobs]
        return checks.item(blobs, place.index, "delegate data")

    def slot(self, value: Any, values: list[Any]) -> Any:
        if value.kind == "Tensor":
            return self.tensor(value)
        if not hasattr(value, "ids"):
            return getattr(value, "value", None)
        ids = [None if id == -1 and value.kind == "MaybeTensors" else id for id in value.ids]
        nested = any(hasattr(checks.item(values, id, "value"), "ids") for id in ids if id is not None)
        checks.require(not nested, "a list holds a list")
        return [None if id is None else Ref(id) for id in ids]

    def tensor(self, tensor: Any) -> TensorSlot:
        kind = checks.tensor(tensor.dtype, tensor.sizes)
        extra = tensor.extra
        key = ""
        order = tuple(tensor.dim_order) or tuple(range(len(kind.shape)))
        if extra and extra.external:
            key = extra.name
        elif tensor.data:
            checks.stored(kind)
            checks.require(sorted(order) == list(range(len(kind.shape))), "a tensor's dim order is invalid")
            group = (extra.initial_values if extra else 0) if tensor.place else None
            key = f"pte/{group}/{tensor.data}/{checks.nbytes(kind)}"
            try:
                self.data[key] = self.contents(group, tensor.data, checks.nbytes(kind))
            except FormatError:
                if group is None or not extra:
                    raise
                # The emitter gives a named buffer the index of a constant that has the same bytes.
                self.data[key] = self.contents(None, tensor.data, checks.nbytes(kind))
        place = tensor.place and (tensor.place.arena, tensor.place.high, tensor.place.low)
        return TensorSlot(kind, tensor.dynamism != 0, order, key, extra.name if extra else "", place)

    def contents(self, group: int | None, index: int, length: int) -> memoryview:
        """The data of a constant, or with a `group`, the initial value of a mutable tensor."""
        root = self.root
        pieces = root.constants if group is None else checks.item(root.initial_values, group, "data group")
        if not pieces or not pieces.offsets:
            return checks.span(
                checks.item(root.inline_constants, index, "constant").data, 0, length, "a tensor"
            )
        segment = checks.item(self.segments, pieces.segment, "segment")
        return checks.span(segment, checks.item(pieces.offsets, index, "constant"), length, "a tensor")


# Other names of these classes, which programs may use.
Method = MethodCode
Tensor = TensorSlot
