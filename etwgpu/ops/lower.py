"""Runs a graph's nodes through the registry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from etwgpu.errors import FormatError, Unsupported
from etwgpu.ir import graph as stored
from etwgpu.ir import shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, Ref, TensorType
from etwgpu.ir.promotion import F32, kind
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Constant, Input, State, Tensor, full
from etwgpu.ops import context, pruning, registry, squeezed
from etwgpu.ops.aten import random


@dataclass
class Lowered:
    inputs: list[Tensor | Size] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    updates: dict[State, Tensor] = field(default_factory=dict)
    requirements: list[shapes.Requirement] = field(default_factory=list)
    # For each output, the dimensions that it drops at calls where their size is 1.
    optional: list[tuple[int, ...]] = field(default_factory=list)
    # The position of the node that made each tensor.
    origins: dict[Tensor, int] = field(default_factory=dict)


def refusal(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Why `op` cannot run on the GPU with arguments of these types, or None if it can."""

    def placeholder(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [placeholder(entry) for entry in value]
        return Input(value.shape, value.dtype) if isinstance(value, TensorType) else value

    try:
        with shapes.requirements():
            registry.call(op, placeholder(args), {name: placeholder(v) for name, v in kwargs.items()})
    except Unsupported as reason:
        return str(reason)
    return None


def lower(
    graph: Graph,
    data: Callable[[str], memoryview],
    hints: Mapping[str, int] | None = None,
    outputs: Sequence[int] | None = None,
) -> Lowered:
    """The primitives of `graph`. Of `data`, only constants with one element are read.

    `hints` replaces the typical values of symbols. `outputs` are the positions of those that will be used.
    """
    with context.lowering(hints or {}):
        return _lower(graph, data, hints or {}, outputs)


def _lower(
    graph: Graph, data: Callable[[str], memoryview], typical: Mapping[str, int], outputs: Sequence[int] | None
) -> Lowered:
    result = Lowered()
    optional: dict[int | None, squeezed.Dims] = {}

    def hinted(size: Size) -> Size:
        return sym.substitute(size, lambda a: sym.symbol(a.name, a.lo, a.hi, typical.get(a.name, a.hint)))

    values: dict[int, Any] = {c.id: _constant(c, data) for c in graph.constants}
    values |= {s.id: State(s.type.shape, s.type.dtype, s.name, s.key) for s in graph.states}
    for argument in graph.inputs:
        type_ = argument.type
        if isinstance(type_, TensorType):
            values[argument.id] = Input(tuple(map(hinted, type_.shape)), type_.dtype)
        else:
            values[argument.id] = hinted(type_)
        result.inputs.append(values[argument.id])

    def resolve(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [resolve(entry) for entry in value]
        if isinstance(value, Ref) and value.id not in values:
            raise FormatError(f"the graph uses value {value.id} before anything defines it")
        if isinstance(value, sym.Sym):
            return hinted(value)
        return values[value.id] if isinstance(value, Ref) else value

    def call(node: stored.Node, args: Sequence[Any], position: int | None) -> list[Any]:
        made = registry.call(node.op, args, {name: resolve(value) for name, value in node.kwargs.items()})
        fresh = [value for value in made if isinstance(value, Tensor)]
        while fresh and position is not None:
            if (tensor := fresh.pop()) not in result.origins:
                result.origins[tensor] = position
                fresh += tensor.operands
        return made

    regions = pruning.regions(graph, outputs)
    for position, node in enumerate(graph.nodes):
        place = f"{node.op} in {node.module}" if node.module else node.op
        try:
            with shapes.requirements() as required:
                made = call(node, resolve(node.args), position)
                refs = [
                    a for a in registry.flat([node.args, list(node.kwargs.values())]) if isinstance(a, Ref)
                ]
                operands = [
                    (values[a.id], optional.get(a.id, frozenset()))
                    for a in refs
                    if isinstance(values[a.id], Tensor)
                ]
                dims = squeezed.follow(node.op, resolve(node.args), operands, made[0] if made else None)
                if dims:
                    optional[node.results[0]] = dims
                if position in regions:
                    fewer = pruning.pruned(graph, node, regions[position], resolve, call)
                    made = made if fewer is None else [fewer]
        except Unsupported as reason:
            raise Unsupported(f"{place}: {reason}") from reason
        prefix = place.replace("{", "(").replace("}", ")")
        result.requirements += [replace(r, message=f"{prefix}: {r.message}") for r in required]
        values |= {id_: value for id_, value in zip(node.results, made, strict=False) if id_ is not None}

    result.outputs = resolve(graph.outputs)
    result.optional = [tuple(sorted(optional.get(getattr(o, "id", -1), ()))) for o in graph.outputs]
    for state in graph.states:
        before, update = values[state.id], resolve(state.update)
        if update is not None and update is not before:
            if not isinstance(update, Tensor):
                raise FormatError(f"the update of {state.name} is no tensor")
            with shapes.requirements() as required:
                result.updates[before] = update.to(before.dtype).expand(*before.shape)
            result.requirements += required
    if random.SEED in result.origins:
        result.updates[random.SEED] = random.next_seed()
    return result


def _constant(constant: stored.WeightSpec, data: Callable[[str], memoryview]) -> Tensor:
    """A single number becomes a literal: it needs no binding, and it can fold."""
    shape, dtype = constant.type.shape, constant.type.dtype
    if any(size != 1 for size in shape) or kind(dtype) > 2 or len(data(constant.key)) < dtype.itemsize:
        return Constant(shape, dtype, constant.key)
    number = np.frombuffer(data(constant.key), dtype.numpy, 1)
    if dtype is DType.bfloat16:
        number = (number.astype(np.uint32) << 16).view(np.float32)
    return full(shape, number.item(), F32 if dtype is DType.float64 and not shape else dtype)
