"""Our delegate blob: a Graph and its method's Signature, as the flatbuffer of schema.fbs."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from etwgpu.errors import FormatError, Unsupported
from etwgpu.ir import size_table
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, StateSpec, TensorType, WeightSpec
from etwgpu.ir.signature import Omission, Parameter, Signature, Tree
from etwgpu.ir.sym import Size, Sym
from etwgpu.serialization import checks
from etwgpu.serialization.flatbuffer import Schema

BACKEND_ID = "WgpuBackend"
VERSION = 1

_SCHEMA = Schema(Path(__file__).with_name("schema.fbs").read_text(encoding="utf-8"))
_ARITY = {"const": 1, "symbol": 3, "positive": 1, "zero": 1, "where": 3}


@dataclass
class Blob:
    """`buffers` names the constants that are buffers, by id: another method may write to them.

    A stock blob is `bounded`, since its shapes are only upper bounds, and may hold `data` itself.
    """

    graph: Graph
    signature: Signature | None = None
    buffers: dict[int, str] = field(default_factory=dict)
    bounded: bool = False
    data: dict[str, memoryview] = field(default_factory=dict)


def write(blob: Blob) -> bytes:
    return _SCHEMA.encode(_Writer().blob(blob))


def read(data: bytes | memoryview) -> Blob:
    data = memoryview(data)
    if data[4:8] != _SCHEMA.identifier:
        raise FormatError(f"a {BACKEND_ID} delegate does not hold an etwgpu graph")
    version = _SCHEMA.decode(data, "Version").version
    if not 1 <= version <= VERSION:
        raise FormatError(
            f"it has format version {version}, but this etwgpu reads 1 to {VERSION}; upgrade etwgpu"
        )
    root = _SCHEMA.decode(data)
    blob = _Reader(root.sizes).blob(root)
    checks.graph(blob.graph)
    return blob


def read_without_nodes(data: bytes) -> Blob:
    """For a blob that `read` has accepted before."""
    root = _SCHEMA.decode(memoryview(data), skip="nodes")
    return _Reader(root.sizes).blob(root)


class _Writer:
    def __init__(self) -> None:
        self.sizes = size_table.SizeTable()

    def blob(self, blob: Blob) -> dict[str, Any]:
        graph = blob.graph
        fields = {
            "version": VERSION,
            "inputs": [{"id": i.id, "name": i.name, "type": self.argument(i.type)} for i in graph.inputs],
            "constants": [self.stored(c, blob.buffers.get(c.id, "")) for c in graph.constants],
            "states": [self.stored(s, s.name) | {"update": self.argument(s.update)} for s in graph.states],
            "nodes": [self.node(node) for node in graph.nodes],
            "outputs": [self.argument(output) for output in graph.outputs],
            "precision": graph.precision,
            "signature": blob.signature and self.signature(blob.signature),
        }
        # A symbol is known by its row, so its name is dropped.
        rows = [{"op": op, "operands": rest[1:] if op == "symbol" else rest} for op, *rest in self.sizes.rows]
        return fields | {"sizes": rows}

    def tensor(self, tensor: TensorType) -> dict[str, Any]:
        return {"dtype": tensor.dtype.value, "shape": [self.sizes.add(size) for size in tensor.shape]}

    def stored(self, stored: WeightSpec | StateSpec, name: str) -> dict[str, Any]:
        return {"id": stored.id, "name": name, "key": stored.key, "type": self.tensor(stored.type)}

    def argument(self, value: Any) -> dict[str, Any]:
        match value:
            case None:
                return {}
            case bool():
                return {"kind": "boolean", "integer": int(value)}
            case int():
                return {"kind": "integer", "integer": value}
            case float():
                return {"kind": "real", "real": value}
            case str():
                return {"kind": "text", "text": value}
            case DType():
                return {"kind": "dtype", "integer": value.value}
            case Sym():
                return {"kind": "size", "integer": self.sizes.add(value)}
            case Ref():
                return {"kind": "ref", "integer": value.id}
            case TensorType():
                return {"kind": "tensor", "tensor": self.tensor(value)}
        return {"kind": "list", "items": [self.argument(item) for item in value]}

    def node(self, node: Node) -> dict[str, Any]:
        return {
            **vars(node),
            "args": [self.argument(arg) for arg in node.args],
            "kwargs": [{"name": name, "value": self.argument(arg)} for name, arg in node.kwargs.items()],
            "results": [-1 if result is None else result for result in node.results],
        }

    def tree(self, tree: Tree) -> dict[str, Any]:
        keys, children = map(self.argument, tree.keys), map(self.tree, tree.children)
        return {"kind": tree.kind, "keys": list(keys), "children": list(children), "name": tree.name}

    def signature(self, signature: Signature) -> dict[str, Any]:
        return {
            **vars(signature),
            "arguments": self.tree(signature.arguments),
            "inputs": [{"name": p.name, "value": self.argument(p.type)} for p in signature.inputs],
            "results": self.tree(signature.results),
            "omissions": [asdict(omission) for omission in signature.omissions],
            "first_values": [{"position": position, "key": key} for position, key in signature.first_values],
        }


class _Reader:
    def __init__(self, sizes: list[Any]) -> None:
        checks.require(
            len(sizes) <= checks.MAX_SIZES, f"it has more than {checks.MAX_SIZES} size expressions"
        )
        rows: list[size_table.Row] = []
        depths: list[int] = []
        for size in sizes:
            op = size.op
            operands = size.operands
            checks.require(len(operands) == _ARITY.get(op, 2), f"a size's {op} has {len(operands)} operands")
            checks.require(op != "symbol" or operands[0] <= operands[1], "a size has an empty range")
            below = (
                [] if op in ("const", "symbol") else [checks.item(depths, row, "size") for row in operands]
            )
            depths.append(max(below, default=0) + 1)
            checks.require(depths[-1] <= checks.MAX_SIZE_DEPTH, "a size expression is nested too deeply")
            rows.append((op, f"s{len(rows)}", *operands) if op == "symbol" else (op, *operands))
        try:
            self.sizes: list[Size] = size_table.rebuild(rows)
        except Unsupported as error:
            raise FormatError(str(error)) from error

    def blob(self, root: Any) -> Blob:
        graph = Graph(
            [InputSpec(i.id, i.name, self.argument(i.type, declares=True)) for i in root.inputs],
            [WeightSpec(c.id, c.key, self.tensor(c.type)) for c in root.constants],
            [
                StateSpec(s.id, s.name, s.key, self.tensor(s.type), self.argument(s.update))
                for s in root.states
            ],
            [self.node(node) for node in root.nodes],
            [self.argument(output) for output in root.outputs],
            root.precision,
        )
        buffers = {c.id: c.name for c in root.constants if c.name}
        return Blob(graph, root.signature and self.signature(root.signature), buffers)

    def tensor(self, tensor: Any) -> TensorType:
        checks.require(tensor is not None, "a tensor has no type")
        return checks.tensor(tensor.dtype, [checks.item(self.sizes, row, "size") for row in tensor.shape])

    def argument(self, value: Any, declares: bool = False) -> Any:
        match value and value.kind:
            case "boolean":
                return bool(value.integer)
            case "integer" | "real" | "text":
                return getattr(value, value.kind)
            case "dtype":
                return checks.dtype(value.integer)
            case "size":
                return checks.item(self.sizes, value.integer, "size")
            case "ref" | "list" if declares:
                raise FormatError(f"a {value.kind} stands where a type should")
            case "ref":
                return Ref(value.integer)
            case "list":
                return [self.argument(item) for item in value.items]
            case "tensor":
                checks.require(declares, "a type stands where a value should")
                return self.tensor(value.tensor)
        return None

    def node(self, node: Any) -> Node:
        args = tuple(self.argument(arg) for arg in node.args)
        kwargs = {named.name: self.argument(named.value) for named in node.kwargs}
        results = tuple(None if result < 0 else result for result in node.results)
        return Node(node.op, args, kwargs, results, node.module, node.source)

    def tree(self, tree: Any) -> Tree:
        checks.require(tree is not None, "a signature is incomplete")
        keys = tuple(self.argument(key, declares=True) for key in tree.keys)
        return checks.tree(Tree(tree.kind, tuple(map(self.tree, tree.children)), keys, tree.name))

    def signature(self, signature: Any) -> Signature:
        return Signature(
            self.tree(signature.arguments),
            signature.positional,
            tuple(Parameter(p.name, self.argument(p.value, declares=True)) for p in signature.inputs),
            self.tree(signature.results),
            tuple(signature.outer),
            tuple(Omission(**vars(omission)) for omission in signature.omissions),
            tuple((first.position, first.key) for first in signature.first_values),
        )
