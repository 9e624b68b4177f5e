"""Runs a graph's nodes through the registry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from etwgpu.errors import FormatError, Unsupported
from etwgpu.ir import shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, Node, Ref, StateSpec, TensorType, WeightSpec
from etwgpu.ir.promotion import F32, kind
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Constant, Input, State, Tensor, full
from etwgpu.ir.tensor_graph import TensorGraph
from etwgpu.ops import bounds, context, registry, squeezed
from etwgpu.ops.aten import random


def refusal(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Why `op` cannot run on the GPU with arguments of these types, or None if it can."""

    def placeholder(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [placeholder(entry) for entry in value]
        return Input(value.shape, value.dtype) if isinstance(value, TensorType) else value

    try:
        with shapes.requirements(), context.lowering({}):
            made = registry.call(op, placeholder(args), {name: placeholder(v) for name, v in kwargs.items()})
            for tensor in bounds.new_tensors(made, ()):
                bounds.require_in_bounds(tensor)
    except Unsupported as reason:
        return str(reason)
    return None


def lower(
    graph: Graph,
    data: Callable[[str], memoryview],
    hints: Mapping[str, int] | None = None,
    outputs: Sequence[int] | None = None,
) -> TensorGraph:
    """The primitives of `graph`. Of `data`, only constants with one element are read.

    `hints` replaces the typical values of symbols. `outputs` are the positions of those to keep.
    """
    with context.lowering(hints or {}) as lowering:
        walk = _Walk(graph, data, lowering.hints)
        for position, node in enumerate(graph.nodes):
            walk.node(node, position)
        for state in graph.states:
            walk.update(state)
    result = walk.result
    for output in graph.outputs if outputs is None else [graph.outputs[n] for n in outputs]:
        result.outputs.append(walk.resolve(output))
        dims = walk.optional.get(output.id, ()) if isinstance(output, Ref) else ()
        result.optional.append(tuple(sorted(dims)))
    if random.SEED in result.origins:
        result.updates[random.SEED] = (random.next_seed(),)
    result.items = lowering.items
    return result


class _Walk:
    """Holds the value of each id while the nodes are lowered in turn."""

    def __init__(self, graph: Graph, data: Callable[[str], memoryview], hints: Mapping[str, int]) -> None:
        self.result = TensorGraph()
        self.optional: dict[int | None, squeezed.Dims] = {}
        self._hints = hints
        self._values: dict[int, Any] = {spec.id: _constant(spec, data) for spec in graph.constants}
        for state in graph.states:
            self._values[state.id] = State(state.type.shape, state.type.dtype, state.name, state.key)
        for spec in graph.inputs:
            if isinstance(spec.type, TensorType):
                self._values[spec.id] = Input(tuple(map(self._hinted, spec.type.shape)), spec.type.dtype)
            else:
                self._values[spec.id] = self._hinted(spec.type)
            self.result.inputs.append(self._values[spec.id])

    def resolve(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.resolve(entry) for entry in value]
        if isinstance(value, sym.Sym):
            return self._hinted(value)
        if not isinstance(value, Ref):
            return value
        if value.id not in self._values:
            raise FormatError(f"the graph uses value {value.id} before anything defines it")
        return self._values[value.id]

    def node(self, node: Node, position: int) -> None:
        place = f"{node.op} in {node.module}" if node.module else node.op
        args = self.resolve(node.args)
        kwargs = {name: self.resolve(value) for name, value in node.kwargs.items()}
        try:
            with shapes.requirements() as required:
                made = registry.call(node.op, args, kwargs)
                self._follow_squeezes(node, args, made)
                fresh = bounds.new_tensors(made, self.result.origins)
                for tensor in fresh:
                    bounds.require_in_bounds(tensor)
        except Unsupported as reason:
            raise Unsupported(f"{place}: {reason}") from reason
        prefix = place.replace("{", "(").replace("}", ")")
        self.result.requirements += [replace(r, message=f"{prefix}: {r.message}") for r in required]
        self._values |= {id_: value for id_, value in zip(node.results, made) if id_ is not None}
        self.result.origins |= dict.fromkeys(fresh, position)

    def update(self, spec: StateSpec) -> None:
        state = self._values[spec.id]
        value = self.resolve(spec.update)
        if value is None or value is state:
            return
        if not isinstance(value, Tensor):
            raise FormatError(f"the update of {spec.name} is no tensor")
        with shapes.requirements() as required:
            self.result.updates[state] = (value.to(state.dtype).expand(*state.shape),)
        self.result.requirements += required

    def _follow_squeezes(self, node: Node, args: Sequence[Any], made: Sequence[Any]) -> None:
        refs = [x for x in registry.flat([node.args, list(node.kwargs.values())]) if isinstance(x, Ref)]
        operands = [
            (self._values[ref.id], self.optional.get(ref.id, frozenset()))
            for ref in refs
            if isinstance(self._values[ref.id], Tensor)
        ]
        if node.results and made and (dims := squeezed.follow(node.op, args, operands, made[0])):
            self.optional[node.results[0]] = dims

    def _hinted(self, size: Size) -> Size:
        return sym.substitute(size, lambda a: sym.symbol(a.name, a.lo, a.hi, self._hints.get(a.name, a.hint)))


def _constant(spec: WeightSpec, data: Callable[[str], memoryview]) -> Tensor:
    """A single number becomes a literal: it needs no binding, and it can fold."""
    shape = spec.type.shape
    dtype = spec.type.dtype
    if any(size != 1 for size in shape) or kind(dtype) > 2 or len(data(spec.key)) < dtype.itemsize:
        return Constant(shape, dtype, spec.key)
    number = np.frombuffer(data(spec.key), dtype.numpy, 1)
    if dtype is DType.bfloat16:
        number = (number.astype(np.uint32) << 16).view(np.float32)
    return full(shape, number.item(), F32 if dtype is DType.float64 and not shape else dtype)
