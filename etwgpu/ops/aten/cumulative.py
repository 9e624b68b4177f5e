"""Running totals, and the ops that compact by a mask."""

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.promotion import BOOL, I32, I64, kind
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, full, pointwise, where
from etwgpu.ops.blocks.loops import count_leading, padded_at
from etwgpu.ops.blocks.place import place
from etwgpu.ops.blocks.reduce import item, reduce
from etwgpu.ops.blocks.scan import scan
from etwgpu.ops.registry import lowers


def _running(op: str, x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    dtype = dtype or (I64 if kind(x.dtype) < 2 else x.dtype)
    return scan(op, x.to(dtype).to(I32 if dtype is BOOL else dtype), dim).to(dtype)


@lowers("aten.cumsum.default")
def cumsum(x: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return _running("add", x, dim, dtype)


@lowers("aten.cumprod.default")
def cumprod(x: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return _running("mul", x, dim, dtype)


def _record(op: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The extreme so far, and the last place that reached it."""
    values = scan(op, x.to(I32) if x.dtype is BOOL else x, dim)
    places = build(x.shape, lambda *index: expr.of(index[dim] if index else 0, I32))
    return values.to(x.dtype), scan("max", where(x.eq(values) | x.call("isnan"), places, 0), dim).to(I64)


@lowers("aten.cummax.default")
def cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _record("max", x, dim)


@lowers("aten.cummin.default")
def cummin(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _record("min", x, dim)


def _last(totals: Tensor) -> Tensor:
    return build((), lambda: padded_at(totals, [totals.numel - 1]))


def _ranks(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The number of each true element among the true ones (-1 for the others), and their count."""
    totals = scan("add", mask.reshape(mask.numel).to(I32))
    return where(mask, totals.reshape(*mask.shape) - 1, -1), _last(totals)


@lowers("aten.masked_select.default")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    mask = mask.to(BOOL).expand(*shapes.broadcast(x.shape, mask.shape))
    ranks, count = _ranks(mask)
    length = item(count, 0, mask.numel, sym.typical(mask.numel))
    return place("set", full([length], 0, x.dtype), ranks, x)


def _coordinates(flat: Tensor, shape: Index) -> Tensor:
    def element(row: Size, dim: Size) -> Expr:
        index = shapes.unflatten(expr.as_index(flat.at(row), sym.product(shape)), shape)
        return expr.of(sym.total(i * sym.eq(dim, d) for d, i in enumerate(index)), I64)

    return build((flat.numel, len(shape)), element)


def _places(shape: Index) -> Tensor:
    return build(shape, lambda *index: expr.of(shapes.flatten(index, shape), I32))


@lowers("aten.nonzero.default")
def nonzero(x: Tensor) -> Tensor:
    return _coordinates(masked_select(_places(x.shape), x), x.shape)


@lowers("aten.nonzero_static.default")
def nonzero_static(x: Tensor, *, size: Size, fill_value: int = -1) -> Tensor:
    if size == 0:
        return full([0, x.rank], 0, I64)
    ranks, count = _ranks(x.to(BOOL))
    flat = place("set", full([size], 0, I32), where(ranks < size, ranks, -1), _places(x.shape))
    return where(_places((size, 1)) < count, _coordinates(flat, x.shape), fill_value)


@lowers("aten.masked_scatter.default")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    ranks, _ = _ranks(mask.expand(*shapes.broadcast(x.shape, mask.shape)))
    message = "the mask asks for element {} of a source that has only {}"

    def element(old: Expr, rank: Expr) -> Expr:
        return expr.branch(rank < 0, old, source.reshape(-1).at(expr.checked(rank, source.numel, message)))

    return pointwise(element, x, ranks)


@lowers("aten.repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, *, output_size: Size | None = None) -> Tensor:
    message = "a repeat count is {}, but must be from 0 to below {}"
    counts = pointwise(lambda n: expr.checked(n, 2**31 - 1, message), repeats.reshape(repeats.numel))
    ends = scan("add", counts)
    total = reduce("add", counts.to(I64), [0])
    length = item(total, 0, hint=sym.typical(counts.numel)) if output_size is None else output_size

    def element(at: Size) -> Expr:
        owner = count_leading(counts.numel, lambda n: ends.at(n) <= at).to(repeats.dtype)
        if output_size is None:
            return owner
        surplus = expr.checked(
            total.at(0) - length, 1, "the repeats and output_size differ by {}, not under {}"
        )
        return expr.after(surplus, owner)

    return build([length], element)
