"""Loops inside a formula: a reduction over a window of each element, its padding, and a binary search."""

import functools
import itertools
from collections.abc import Callable, Sequence

from etwgpu.ir import expr, sym
from etwgpu.ir.expr import Expr, Index, Number
from etwgpu.ir.promotion import I32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build
from etwgpu.ops.blocks.reduce import reduce


def over(
    op: str, shape: Index, window: Sequence[Size], term: Callable[[Index, Index], Expr], unroll: int = 27
) -> Tensor:
    """Element `index` is `op` over `term(index, tap)` for every tap of `window`, in the register type.

    Up to `unroll` taps make one expression, which fuses like any elementwise op.
    """
    count = sym.product(window)
    rank = len(shape)
    if isinstance(count, int) and 1 < count <= unroll:

        def element(*index: Size) -> Expr:
            terms = (term(index, tap) for tap in itertools.product(*map(range, window)))
            return functools.reduce(lambda a, b: a.call(op, b), terms)

        return build(shape, element)
    terms = build((*shape, *window), lambda *index: term(index[:rank], index[rank:]))
    return reduce(op, terms, range(rank, terms.rank)).reshape(*shape)


def count_leading(length: Size, holds: Callable[[Size], Expr]) -> Expr:
    """How many of `range(length)` satisfy `holds`, given that those come first. An int32."""
    count = expr.const(0, I32)
    last = sym.max(length - 1, 0)
    for bit in reversed(range(min(sym.high(length).bit_length(), 30))):
        probe = count + ((1 << bit) - 1)
        found = (probe < length) & holds(expr.as_index(probe.call("min", last), length))
        count = expr.select(found, probe + 1, count)
    return count


def padded_at(x: Tensor, index: Sequence[Size], fill: Number = 0, valid: Size = 1) -> Expr:
    """Element `index` of `x`, or `fill` where that lies outside or `valid` does not hold."""
    inside = sym.product((i >= 0) * (i < size) for i, size in zip(index, x.shape, strict=True))
    return expr.branch(inside * valid, x.at(*index), expr.of(fill, x.dtype))
