"""Two ways to leave the states as they were when a call fails.

Usually a call's indices come from its inputs. They are then checked first, and a failure turns the writes
off. Otherwise a journal keeps what each write replaces, and the player puts that back.
"""

import functools
import operator

from etwgpu.ir import expr, formula, shapes, sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Scatter
from etwgpu.ir.promotion import I32
from etwgpu.ir.rewrite import rewrite
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Map, Tensor, build, variables, where
from etwgpu.ir.tensor_graph import TensorGraph, in_order
from etwgpu.ops.blocks.reduce import reduce
from etwgpu.planner.dataflow import Writes


def checked_first(graph: TensorGraph, checking: list[Map]) -> TensorGraph | None:
    """`graph` with writes that do nothing if a check of these Maps fails, or None if one needs a write."""
    checks = [(x, part) for x in checking for part in x.parts if part.op == "checked"]
    written = {x for values in graph.updates.values() for x in values}
    # A check behind a branch is not made for every element.
    if any(x.branch_depths[check] for x, check in checks):
        return None
    with shapes.requirements():
        passed = dict.fromkeys(formula.smallest(_passes(formula.expand(c)), x.shape) for x, c in checks)
        if not written.isdisjoint(in_order(passed)):
            return None
        each = [reduce("min", x, range(x.rank)).reshape() for x in passed]
        all_pass = functools.reduce(operator.and_, each).materialized()
        replaced: dict[Tensor, Tensor] = {}
        for state, values in graph.updates.items():
            for x in values:
                if isinstance(x, Scatter):
                    replaced[x] = Scatter(x.op, x.base, where(all_pass > 0, x.offsets, -1), x.values)
                elif isinstance(x, Map):
                    body = expr.select(all_pass.at() > 0, x.body, state.at(*variables(x.shape)))
                    replaced[x] = Map(x.shape, body, x.order)
    return rewrite(graph, replaced=replaced, share=False)


def _passes(check: Expr) -> Expr:
    """1 if it does. Otherwise 0, and the check reports its fault."""
    (position,) = check.args
    (size,) = check.sizes
    (_, wraps) = check.detail
    return expr.after(check, ((position < size) & (position >= (-size if wraps else 0))).to(I32))


def journal(written: list[Tensor], writes: Writes) -> dict[Tensor, Tensor]:
    """Keeps what each write replaces, and gives the write that puts it back."""
    undo: dict[Tensor, Tensor] = {}
    places: dict[Tensor, Tensor] = {}
    for new in written:
        old = writes.overwrites[new]
        if isinstance(new, Scatter):
            # The layers of a model write to the same places.
            offsets = places.setdefault(new.offsets, new.offsets.materialized())
            kept: list[Tensor] = [offsets, _elements(old, offsets).materialized()]
            undo[new] = Scatter("set", new, *kept)
        else:
            kept = [old.materialized()]
            undo[new] = kept[0].materialized()
        writes.after[new] = [*writes.after.get(new, ()), *kept]
    return undo


def _elements(x: Tensor, offsets: Tensor) -> Tensor:
    def element(*index: Size) -> Expr:
        offset = offsets.at(*index)
        value = x.at(*shapes.unflatten(expr.as_index(offset, x.numel), x.shape))
        inside = (offset >= 0) & (offset < sym.min(x.numel, 2**31 - 1))
        return expr.branch(inside, value, expr.const(0, x.dtype))

    with shapes.requirements():
        return build(offsets.shape, element)
