"""What every reader demands of a file, before anything from it reaches the GPU."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from etwgpu.errors import FormatError
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, Ref, TensorType
from etwgpu.ir.signature import Tree
from etwgpu.ir.sym import Size, Sym

MAX_RANK = 32
MAX_TENSOR_BYTES = 1 << 40
MAX_SIZES = 1 << 16
MAX_SIZE_DEPTH = 100
PRECISIONS = ("f32", "f16")

T = TypeVar("T")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(problem)


def item(items: Sequence[T], position: int, what: str) -> T:
    if not 0 <= position < len(items):
        raise FormatError(f"it refers to {what} {position}, but has only {len(items)}")
    return items[position]


def span(data: memoryview, start: int, length: int, what: str) -> memoryview:
    require(
        start + length <= len(data), f"it is cut short: {what} ends at byte {start + length} of {len(data)}"
    )
    return data[start : start + length]


def dtype(code: int) -> DType:
    try:
        return DType(code)
    except ValueError:
        raise FormatError(f"it has an element type (ScalarType {code}) that etwgpu does not know") from None


def nbytes(tensor: TensorType) -> int:
    """The bytes of a tensor at its smallest sizes."""
    return math.prod(map(sym.low, tensor.shape)) * tensor.dtype.itemsize


def tensor(code: int, shape: Sequence[Size]) -> TensorType:
    require(len(shape) <= MAX_RANK, f"a tensor has {len(shape)} dimensions; the limit is {MAX_RANK}")
    require(all(sym.high(size) >= 0 for size in shape), "a tensor has a negative size")
    return TensorType(dtype(code), tuple(shape))


def stored(tensor: TensorType) -> None:
    """Weights and states have fixed sizes, of which even an empty tensor's others must be sensible."""
    require(not any(isinstance(size, Sym) for size in tensor.shape), "a weight has a dynamic size")
    extent = math.prod(max(sym.low(size), 1) for size in tensor.shape) * tensor.dtype.itemsize
    require(extent <= MAX_TENSOR_BYTES, f"a tensor of shape {tensor.shape} is larger than 1 TiB")


def tree(tree: Tree) -> Tree:
    keyed = tree.kind in ("dict", "namedtuple", "record")
    fits = len(set(tree.keys)) == len(tree.keys) == len(tree.children) * keyed
    require(fits and not (tree.kind == "leaf" and tree.children), "a signature's nesting is inconsistent")
    return tree


def keys(context: Any, count: int) -> tuple[Any, ...]:
    """The keys in a pytree's context: all of it for dicts and ModelOutputs, one part for dataclasses."""
    for found in (context, *(context if isinstance(context, list | tuple) else ())):
        plain = isinstance(found, list | tuple) and all(isinstance(key, str | int | float) for key in found)
        if plain and len(set(found)) == len(found) == count:
            return tuple(found)
    return tuple(range(count))


def flat(values: Iterable[Any]) -> Iterator[Any]:
    """The items of nested lists."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from flat(value)
        else:
            yield value


def graph(graph: Graph) -> None:
    """Each id is defined once and before its uses, so there are no cycles; each symbol has a source."""
    require(graph.precision in PRECISIONS, f"its precision {graph.precision!r} is unknown")
    require(all(type(i.type) in (TensorType, Sym, int) for i in graph.inputs), "an input has no type")
    sizes = list(flat(i.type.shape if isinstance(i.type, TensorType) else i.type for i in graph.inputs))
    bound = {sym.as_atom(size) for size in sizes}
    defined: set[int] = set()

    def define(ids: Iterable[int | None]) -> None:
        for id in ids:
            if id is not None:
                require(id not in defined, f"value {id} is defined twice")
                defined.add(id)

    def use(values: Iterable[Any]) -> None:
        for value in flat(values):
            if isinstance(value, Ref):
                require(value.id in defined, f"value {value.id} is used before it is defined")
            elif isinstance(value, Sym):
                require(sym.symbols(value) <= bound, "a dynamic size follows from no input")

    use(sizes)
    for group in (graph.inputs, graph.constants, graph.states):
        define(value.id for value in group)
    for kind in [c.type for c in graph.constants] + [s.type for s in graph.states]:
        stored(kind)
    for node in graph.nodes:
        use((node.args, list(node.kwargs.values())))
        define(node.results)
    require(all(isinstance(s.update, Ref | None) for s in graph.states), "a state's update is no value")
    require(not any(isinstance(o, list | str | DType) for o in graph.outputs), "an output is no value")
    use((graph.outputs, [state.update for state in graph.states]))
