"""Reductions and matrix products of any shape, and a tensor's one number as a size."""

from collections.abc import Iterable

from etwgpu.ir import shapes, sym
from etwgpu.ir.primitives import Matmul, Reduce, identity
from etwgpu.ir.promotion import BOOL, F32, I32, I64, widened
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, full
from etwgpu.ops import context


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
    if sym.product(x.shape[dim] for dim in axes) == 1:
        return x
    if x.numel == 0:
        return full(shape, identity(op, x.dtype).detail, x.dtype)
    return Reduce(op, x, axes)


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
