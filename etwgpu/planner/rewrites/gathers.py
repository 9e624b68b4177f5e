"""Lets a product or attention read gathered rows where they lie: a paged cache, or chosen experts.

The positions are checked once, into a small tensor of their own. What is left of the gather is a view.
"""

from functools import cache

from etwgpu.ir import expr, formula, sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Attention, Matmul
from etwgpu.ir.rewrite import rewrite
from etwgpu.ir.tensor import Constant, Map, Tensor, build, variables
from etwgpu.ir.tensor_graph import TensorGraph
from etwgpu.planner.dataflow import viewed

# How many Maps may lie between a gather and its reader, or its source.
MAX_DEPTH = 12


def gather_in_place(graph: TensorGraph) -> TensorGraph:
    @cache
    def is_weight(x: Tensor, depth: int) -> bool:
        """Whether it is made of weights alone, some of which may be chosen by data."""
        if not isinstance(x, Map) or depth == 0:
            return isinstance(x, Constant)
        gather = _gather(x)
        return all(
            is_weight(operand, depth - 1) for operand in (x.operands if gather is None else [gather.detail])
        )

    def is_at_hand(x: Tensor) -> bool:
        """Whether reading a part of it needs no other part to be computed."""
        while (read := viewed(x)) is not None:
            x = read.detail
        return not isinstance(x, Map) or x.order is not None or is_weight(x, MAX_DEPTH)

    def inlined(x: Tensor, depth: int = MAX_DEPTH) -> Tensor:
        if not isinstance(x, Map) or x.order is not None or depth == 0:
            return x
        if (gather := _gather(x)) is not None:
            return _as_view(x, gather) if x.body.op == "after" and is_at_hand(gather.detail) else x
        if viewed(x) is not None or is_weight(x, depth):
            operands = {operand: inlined(operand, depth - 1) for operand in x.operands}
            return x.with_operands(operands.__getitem__)
        return x

    def rule(x: Tensor) -> Tensor | None:
        if not isinstance(x, Matmul | Attention):
            return None
        operands = {operand: inlined(operand) for operand in x.operands[:3]}
        return x.with_operands(lambda operand: operands.get(operand, operand))

    return rewrite(graph, rule)


def _gather(x: Map) -> Expr | None:
    """Its read, if `x` only takes elements from positions that data gives."""
    read = x.body
    checks = set[Expr]()
    while read.op == "after":
        checks.add(read.args[0])
        read = read.args[1]
    positions = {atom.source for size in read.sizes for atom in sym.indices(size)} - {None}
    return read if read.op == "read" and positions and checks <= positions else None


def _as_view(x: Map, gather: Expr) -> Tensor:
    checked: dict[Expr, Expr] = {}
    for source in (atom.source for size in gather.sizes for atom in sym.indices(size)):
        if source is not None:
            positions = formula.smallest(formula.expand(source), x.shape).materialized()
            if positions.shape[-1:] != (1,) or x.shape[-1] == 1:
                # Neighbouring elements lie apart, so the product is faster on a copy.
                return x
            checked[source] = positions.at(*variables(positions.shape))
    return build(x.shape, lambda *_: expr.substitute(gather, checked))
