"""Reductions and matrix products of any shape, and a tensor's one number as a size."""

import math
from collections.abc import Iterable

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Matmul, Reduce, identity
from etwgpu.ir.promotion import BOOL, F32, I32, I64, widened
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, full
from etwgpu.ops import context

# One workgroup reduces a row. Longer rows than this are cut up where that fills the GPU.
LONG_ROW = 1 << 15


def item(x: Tensor, lo: int = -sym.INT64_MAX - 1, hi: Size = sym.INT64_MAX, hint: int = 1) -> Size:
    """The one integer in `x` as a size. It is read back only if the host needs it."""
    lowering = context.current()
    name = f"item{len(lowering.items)}"
    lowering.items[name] = source = x.reshape().to(I64).materialized()
    return sym.symbol(name, lo, sym.high(hi), lowering.hints.get(name, hint), source)


def reduce(op: str, x: Tensor, dims: Iterable[int]) -> Tensor:
    """`op` over `dims`, which stay with size one, in the register type. NaN wins a max or a min."""
    x = x.widen()
    axes = tuple(sorted({x.axis(dim) for dim in dims})) if x.rank else ()
    shape = [1 if dim in axes else size for dim, size in enumerate(x.shape)]
    extents = [x.shape[dim] for dim in axes]
    length, nothing = sym.product(extents), identity(op, x.dtype)
    if length == 1:
        return x
    if x.numel == 0:
        return full(shape, nothing.detail, x.dtype)
    typical, rows = sym.typical(length), sym.typical(sym.product(shape))
    if typical <= LONG_ROW * min(max(rows // 8, 1), 32):
        return Reduce(op, x, axes)

    count = 1 << min(math.ceil(math.log2(typical / 4096)), 11)
    piece = sym.ceil_div(length, 4 * count) * 4

    def element(*index: Size) -> Expr:
        flat = index[-2] * piece + index[-1]
        inner = dict(zip(axes, shapes.unflatten(flat, extents), strict=True))
        return expr.branch(flat < length, x.at(*(inner.get(d, index[d]) for d in range(x.rank))), nothing)

    partial = Reduce(op, build((*shape, count, piece), element), (x.rank + 1,))
    return Reduce(op, partial.without(-1), (x.rank,)).without(-1)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product over the last two dimensions, in the register type; the others broadcast."""
    depth = shapes.same(a.shape[-1], b.shape[-2], "the inner sizes of a matrix product")
    if b.rank == 2 and a.rank > 2:
        rows = a.reshape(sym.product(a.shape[:-1]), a.shape[-1])
        return matmul(rows, b).reshape(*a.shape[:-1], b.shape[-1])
    batch = shapes.broadcast(a.shape[:-2], b.shape[:-2])
    a, b = a.expand(*batch, a.shape[-2], depth), b.expand(*batch, depth, b.shape[-1])
    if a.numel == 0 or b.numel == 0 or depth == 1 or widened(a.dtype) not in (F32, I32):
        op = "max" if a.dtype is BOOL else "add"
        return reduce(op, a.unsqueeze(-1) * b.unsqueeze(-3), [-2]).without(-2)
    return Matmul(a, b)
