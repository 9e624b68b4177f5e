"""Narrow values packed into a 32-bit word, as packed arithmetic takes them."""

from collections.abc import Sequence

from etwgpu.ir import expr, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import U32


def word(values: Sequence[Expr], dtype: DType) -> Expr:
    """The word whose elements of `dtype` are `values`. One that lies so in memory is just loaded."""
    first = values[0]
    if len(values) == 1:
        return first.bitcast(U32)
    if all(value.op == "branch" and value.args[0] is first.args[0] for value in values):
        return expr.branch(first.args[0], *(word([v.args[side] for v in values], dtype) for side in (1, 2)))
    if checks := [value.args[0] for value in values if value.op == "after"]:
        check = checks[0]
        rest = [v.args[1] if v.op == "after" and v.args[0] is check else v for v in values]
        return expr.after(check, word(rest, dtype))
    if all(value.op == "cast" and value.args[0].dtype is dtype for value in values):
        return word([value.args[0] for value in values], dtype)
    if first.op == "load" and first.dtype is dtype and sym.divides(len(values), first.sizes[0]):
        place = first.detail
        start = first.sizes[0]
        if all(v is expr.make("load", dtype, (), (start + n,), place) for n, v in enumerate(values)):
            return expr.make("word", U32, sizes=(start * dtype.itemsize,), detail=place)
    return expr.make("pack", U32, tuple(values), detail=dtype)
