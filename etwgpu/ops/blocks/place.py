"""Writes at positions that depend on data."""

from collections.abc import Sequence

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Scatter, identity
from etwgpu.ir.promotion import BOOL, I32, I64, kind, widened
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, full, pointwise, where
from etwgpu.ops.blocks.loops import over

# Up to this many comparisons, repeated positions are found by trying every pair.
MAX_PAIRS = 1 << 24


def offset(index: Sequence[Size | Expr], shape: Index) -> Expr:
    """The place of `index` in a contiguous tensor, or -1 if one of its checks fails."""
    flat = expr.of(shapes.flatten([0 if isinstance(i, Expr) else i for i in index], shape), I32)
    valid = expr.const(True, BOOL)
    for dim, i in enumerate(index):
        if isinstance(i, Expr):
            flat = flat + i.to(I32) * sym.product(shape[dim + 1 :])
            if i.op == "checked":
                # A call that fails must not write to some other row of a buffer that outlives it.
                given = i.args[0]
                _, wraps = i.detail
                valid = valid & (given < shape[dim]) & (given >= (-shape[dim] if wraps else 0))
    return expr.select(valid, flat, -1)


def place(op: str, base: Tensor, offsets: Tensor, values: Tensor) -> Tensor:
    """A `Scatter` for any dtype. The device's atomics have 32 bits, and carry only for a sum."""
    dtype = base.dtype
    values = values.to(dtype).expand(*offsets.shape)
    if offsets.numel == 0:
        return base
    if base.numel == 0:
        raise Unsupported("cannot write into an empty tensor")
    if op == "set" or (op == "add" and dtype is I64):
        return Scatter(op, base, offsets, values)
    if dtype is I64 and op in ("max", "min"):
        return _extreme_by_halves(op, base, offsets, values)
    if dtype.itemsize > 4:
        raise Unsupported(f"a scatter cannot {op} {dtype} values")
    wide = I32 if kind(dtype) == 0 else widened(dtype)
    return Scatter(op, base.to(wide), offsets, values.to(wide)).to(dtype)


def _extreme_by_halves(op: str, base: Tensor, offsets: Tensor, values: Tensor) -> Tensor:
    upper = Scatter(op, (base >> 32).to(I32), offsets, (values >> 32).to(I32))
    reached = pointwise(lambda at: upper.reshape(-1).at(at.call("max", 0)), offsets)

    def rivals(x: Tensor, best: Tensor) -> Tensor:
        return where((x >> 32).eq(best), (x - 2**31).to(I32), identity(op, I32).detail)

    lower = Scatter(op, rivals(base, upper), offsets, rivals(values, reached))
    return upper.to(I64) * 2**32 + lower + 2**31


def is_final(offsets: Tensor, limit: Size) -> Tensor:
    """Whether no later entry has the same offset. Only entries of one row may share an offset.

    Offsets are below `limit`.
    """
    length = offsets.shape[-1]
    if sym.high(length) <= 8 or sym.high(offsets.numel * length) <= MAX_PAIRS:

        def repeats(index: Index, other: Index) -> Expr:
            same = offsets.at(*index[:-1], *other).eq(offsets.at(*index))
            return expr.branch(other[0] > index[-1], same, False).to(I32)

        return over("max", offsets.shape, [length], repeats, unroll=8).eq(0)
    turns = build(offsets.shape, lambda *index: expr.of(index[-1], I32))
    latest = place("max", full([limit], 0, I32), offsets, turns)
    return pointwise(lambda at, turn: latest.at(at.call("max", 0)).eq(turn), offsets, turns)
