"""Distances between the rows of matrices."""

import math

from etwgpu.ir import expr, shapes
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import F32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build
from etwgpu.ops.blocks.loops import count_leading
from etwgpu.ops.blocks.reduce import reduce
from etwgpu.ops.registry import lowers


def _norm(gaps: Tensor, p: float) -> Tensor:
    sizes = gaps.call("abs")
    if p == math.inf:
        return reduce("max", sizes, [-1]).call("max", 0).without(-1)
    if p in (0, 1):
        return reduce("add", sizes if p else (~sizes.eq(0)).to(F32), [-1]).without(-1)
    if p == 2:
        return reduce("add", gaps * gaps, [-1]).call("sqrt").without(-1)
    return reduce("add", sizes.call("pow", p), [-1]).call("pow", 1 / p).without(-1)


@lowers("aten._cdist_forward.default")
def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    return _norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p).to(x1.dtype)


@lowers("aten._pdist_forward.default")
def pdist(x: Tensor, p: float = 2.0) -> Tensor:
    """Limit: at most 32,768 rows."""
    rows = x.shape[0]
    shapes.require(rows <= 1 << 15, "{} rows have too many pairs", rows)
    pairs = rows * (rows - 1) // 2

    def before(row: Size) -> Size:
        return row * (2 * rows - row - 1) // 2

    def first(pair: Size) -> Expr:
        return count_leading(rows, lambda row: expr.of(before(row + 1) <= pair, DType.bool))

    firsts = build([pairs], first).materialized()

    def gap(pair: Size, column: Size) -> Expr:
        row = expr.as_index(firsts.at(pair), rows)
        return x.at(row, column) - x.at(row + 1 + pair - before(row), column)

    return _norm(build((pairs, x.shape[1]), gap), p).to(x.dtype)
