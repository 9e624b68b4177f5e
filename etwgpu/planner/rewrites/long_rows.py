"""Cuts a reduction over few, long rows into two, so that it fills the GPU."""

import math

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Reduce, identity
from etwgpu.ir.rewrite import rewrite
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build
from etwgpu.ir.tensor_graph import TensorGraph

# One workgroup reduces a row. Longer rows than this are cut into pieces of about `PIECE`.
LONG_ROW = 1 << 15
PIECE = 4096
MAX_PIECES = 2048


def split_long_rows(graph: TensorGraph) -> TensorGraph:
    return rewrite(graph, _split)


def _split(total: Tensor) -> Tensor | None:
    if not isinstance(total, Reduce):
        return None
    x = total.source
    extents = [x.shape[dim] for dim in total.dims]
    length = sym.product(extents)
    if sym.typical(length) <= LONG_ROW * min(max(sym.typical(total.numel) // 8, 1), 32):
        return None
    count = min(1 << math.ceil(math.log2(sym.typical(length) / PIECE)), MAX_PIECES)
    piece = sym.ceil_div(length, 4 * count) * 4

    def element(*index: Size) -> Expr:
        flat = index[-2] * piece + index[-1]
        inner = dict(zip(total.dims, shapes.unflatten(flat, extents), strict=True))
        value = x.at(*(inner.get(dim, index[dim]) for dim in range(x.rank)))
        return expr.branch(flat < length, value, identity(total.op, x.dtype))

    partial = Reduce(total.op, build((*total.shape, count, piece), element), (x.rank + 1,))
    return Reduce(total.op, partial.without(-1), (x.rank,)).without(-1)
