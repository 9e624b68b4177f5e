"""Views that reorder, repeat, mirror or overwrite elements."""

from collections.abc import Callable, Sequence

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import F32, HALVES, I32, I64, U32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, pointwise
from etwgpu.ops.aten.views import constant_pad, narrow, span
from etwgpu.ops.blocks.place import place
from etwgpu.ops.registry import lowers


@lowers("aten.flip.default")
def flip(x: Tensor, dims: list[int]) -> Tensor:
    axes = {x.axis(dim) for dim in dims}
    return x.view(
        x.shape, lambda *index: [x.shape[d] - 1 - i if d in axes else i for d, i in enumerate(index)]
    )


@lowers("aten.roll.default", whole=True)
def roll(x: Tensor, shifts: list[Size], dims: Sequence[int] = ()) -> Tensor:
    if not dims or not x.rank:
        return roll(x.reshape(x.numel), shifts, [0]).reshape(*x.shape)
    moves = [
        sym.total(n for n, dim in zip(shifts, dims, strict=True) if x.axis(dim) == d) for d in range(x.rank)
    ]
    return x.view(
        x.shape, lambda *index: [sym.mod(i + sym.mod(-m, n), n) for i, m, n in zip(index, moves, x.shape)]
    )


@lowers("aten.repeat.default")
def repeat(x: Tensor, repeats: list[Size]) -> Tensor:
    x = x.reshape(*[1] * (len(repeats) - x.rank), *x.shape)
    shape = [size * times for size, times in zip(x.shape, repeats, strict=True)]
    return x.view(shape, lambda *index: list(map(sym.mod, index, x.shape)))


@lowers("aten.tril.default")
def tril(x: Tensor, diagonal: Size = 0) -> Tensor:
    return build(x.shape, lambda *i: expr.select(i[-1] - i[-2] <= diagonal, x.at(*i), expr.const(0, x.dtype)))


@lowers("aten.triu.default")
def triu(x: Tensor, diagonal: Size = 0) -> Tensor:
    return tril(x.transpose(), -diagonal).transpose()


@lowers("aten.pixel_shuffle.default")
def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    r = upscale_factor
    cells = x.reshape(sym.product(batch), channels // r**2, r, r, height, width).permute(0, 1, 4, 2, 5, 3)
    return cells.reshape(*batch, channels // r**2, height * r, width * r)


@lowers("aten.pixel_unshuffle.default")
def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    r = downscale_factor
    cells = x.reshape(sym.product(batch), channels, height // r, r, width // r, r).permute(0, 1, 3, 5, 2, 4)
    return cells.reshape(*batch, channels * r**2, height // r, width // r)


@lowers("aten.unfold_copy.default")
def unfold(x: Tensor, dimension: int, size: Size, step: Size) -> Tensor:
    if not x.rank:
        return narrow(x.unsqueeze(0), 0, 0, size)
    d = x.axis(dimension)
    shapes.require((size <= x.shape[d]) * (step > 0), "no window of {} fits into size {}", size, x.shape[d])
    shape = (*x.shape[:d], (x.shape[d] - size) // step + 1, *x.shape[d + 1 :], size)
    return x.view(shape, lambda *i: (*i[:d], i[d] * step + i[-1], *i[d + 1 : -1]))


def _strided(x: Tensor, size: list[Size], stride: list[Size], start: Size | None) -> Callable[..., Size]:
    """Where a strided view of the contiguous `x` has each of its elements."""
    first = 0 if start is None else start

    def flat(*index: Size) -> Size:
        return first + sym.total(i * step for i, step in zip(index, stride, strict=True))

    last = flat(*(n - 1 for n in size))
    fits = sym.product(n >= 0 for n in (*stride, first)) * (last < x.numel)
    shapes.require(
        fits + sym.eq(sym.product(size), 0) > 0, "the view reaches {} of {} elements", last, x.numel
    )
    return flat


@lowers("aten.as_strided_copy.default")
def as_strided(x: Tensor, size: list[Size], stride: list[Size], storage_offset: Size | None = None) -> Tensor:
    """Limit: as in ExecuTorch, the strides count in a contiguous copy of the input."""
    flat = _strided(x, size, stride, storage_offset)
    return x.view(size, lambda *index: shapes.unflatten(flat(*index), x.shape))


@lowers("aten.as_strided_scatter.default")
def as_strided_scatter(
    x: Tensor, src: Tensor, size: list[Size], stride: list[Size], storage_offset: Size | None = None
) -> Tensor:
    flat = _strided(x, size, stride, storage_offset)
    return place("set", x, build(size, lambda *index: expr.of(flat(*index), I32)), src)


@lowers("aten.resize.default")
def resize(x: Tensor, size: list[Size]) -> Tensor:
    return constant_pad(x.reshape(x.numel), [0, sym.product(size) - x.numel]).reshape(*size)


@lowers("aten.diagonal_copy.default")
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    a, b = x.axis(dim1), x.axis(dim2)
    x = x.permute(*(d for d in range(x.rank) if d not in (a, b)), a, b)
    row, column = max(-offset, 0), max(offset, 0)
    length = sym.max(sym.min(x.shape[-2] - row, x.shape[-1] - column), 0)
    return x.view((*x.shape[:-2], length), lambda *i: (*i[:-1], i[-1] + row, i[-1] + column))


@lowers("aten.diagonal_scatter.default")
def diagonal_scatter(x: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    a, b = x.axis(dim1), x.axis(dim2)
    src = src.to(x.dtype).expand(*diagonal(x, offset, a, b).shape)

    def element(*index: Size) -> Expr:
        new = src.at(*(i for d, i in enumerate(index) if d not in (a, b)), index[a if offset >= 0 else b])
        return expr.branch(sym.eq(index[b] - index[a], offset), new, x.at(*index))

    return build(x.shape, element)


@lowers("aten.slice_scatter.default")
def slice_scatter(
    x: Tensor, src: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Tensor:
    d = x.axis(dim)
    first, length = span(x.shape[d], start, end, step)
    src = src.to(x.dtype).expand(*x.shape[:d], length, *x.shape[d + 1 :])

    def element(*index: Size) -> Expr:
        at = index[d] - first
        hit = (at >= 0) * (at < length * step) * sym.eq(at % step, 0)
        return expr.branch(hit, src.at(*index[:d], at // step, *index[d + 1 :]), x.at(*index))

    return build(x.shape, element)


@lowers("aten.select_scatter.default", whole=True)
def select_scatter(x: Tensor, src: Tensor, dim: int, index: Size) -> Tensor:
    size = x.shape[x.axis(dim)]
    shapes.require((index >= -size) * (index < size), "index {} is out of range for size {}", index, size)
    start = sym.where(index < 0, index + size, index)
    d = x.axis(dim)
    src = src.to(x.dtype).expand(*x.shape[:d], *x.shape[d + 1 :])
    return build(x.shape, lambda *i: expr.branch(sym.eq(i[d], start), src.at(*i[:d], *i[d + 1 :]), x.at(*i)))


def _pad(x: Tensor, padding: list[Size], fold: Callable[[Size, Size], Size]) -> Tensor:
    """Pads with the elements that `fold(position, last)` names."""

    def along(x: Tensor, dim: int, before: Size, behind: Size) -> Tensor:
        size = x.shape[dim]
        shapes.require(size > 0, "a dimension of size zero cannot be padded with its own elements")
        return x.reindex(dim, before + size + behind, lambda i: fold(i - before, size - 1))

    for n in range(0, len(padding), 2):
        x = along(x, -1 - n // 2, *padding[n : n + 2])
    return x


@lowers(*(f"aten.reflection_pad{rank}d.default" for rank in (1, 2, 3)), whole=True)
def reflection_pad(x: Tensor, padding: list[Size]) -> Tensor:
    for n, pad in enumerate(padding):
        shapes.require(
            pad < x.shape[-1 - n // 2], "padding {} needs a size above {}", pad, x.shape[-1 - n // 2]
        )
    return _pad(x, padding, lambda at, last: sym.min(sym.max(at, -at), 2 * last - at))


@lowers(*(f"aten.replication_pad{rank}d.default" for rank in (1, 2, 3)), whole=True)
def replication_pad(x: Tensor, padding: list[Size]) -> Tensor:
    return _pad(x, padding, lambda at, last: sym.clamp(at, 0, last))


@lowers("aten.view_copy.dtype")
def view_as_dtype(x: Tensor, dtype: DType) -> Tensor:
    """Limit: no 16-bit floats, bools or complex numbers."""
    if dtype is x.dtype:
        return x
    if {x.dtype, dtype} & {*HALVES, DType.bool, DType.complex64}:
        raise Unsupported(f"the bits of {x.dtype} cannot be read as {dtype}")
    old = 8 * x.dtype.itemsize
    new = 8 * dtype.itemsize
    bits = (pointwise(lambda value: value.bitcast(U32), x) if x.dtype is F32 else x).to(I64)
    if new < old:
        parts = bits.unsqueeze(-1) >> build([old // new], lambda n: expr.of(n * new, I64))
        bits = parts.reshape(*x.shape[:-1], x.shape[-1] * (old // new))
    elif new > old:
        parts = (bits & (1 << old) - 1).reshape(*x.shape[:-1], x.shape[-1] // (new // old), new // old)
        shifted = [parts.narrow(-1, n, 1).without(-1) << n * old for n in range(new // old)]
        bits = sum(shifted[1:], shifted[0])
    return pointwise(lambda value: value.to(U32).bitcast(F32), bits) if dtype is F32 else bits.to(dtype)
