"""Running totals along a dimension of any length."""

from etwgpu.ir import expr, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Scan, identity
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build
from etwgpu.ops.blocks.loops import over, padded_at

# One workgroup scans a row, so a long row is cut into blocks of this size.
BLOCK = 4096


def scan(op: str, x: Tensor, dim: int = -1) -> Tensor:
    """The running `op` along `dim`, in the register type."""
    if x.rank == 0 or x.numel == 0 or x.shape[x.axis(dim)] == 1:
        return x.widen()
    x = x.widen().movedim(dim, -1)
    *rows, length = x.shape
    nothing = identity(op, x.dtype)

    def earlier(index: Index, tap: Index) -> Expr:
        return expr.branch(tap[0] <= index[-1], x.at(*index[:-1], *tap), nothing)

    if isinstance(length, int) and length <= 8:
        return over(op, x.shape, [length], earlier).movedim(-1, dim)
    if sym.typical(length) <= 4 * BLOCK:
        return Scan(op, x).movedim(-1, dim)
    shape = (*rows, sym.ceil_div(length, BLOCK), BLOCK)
    inner = Scan(op, build(shape, lambda *i: padded_at(x, (*i[:-2], i[-2] * BLOCK + i[-1]), nothing.detail)))
    outer = Scan(op, inner.narrow(-1, BLOCK - 1, 1).without(-1))

    def element(*index: Size) -> Expr:
        *row, at = index
        before = padded_at(outer, (*row, at // BLOCK - 1), nothing.detail)
        return before.call(op, inner.at(*row, at // BLOCK, at % BLOCK))

    return build(x.shape, element).movedim(-1, dim)
