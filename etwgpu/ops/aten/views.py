"""Ops that only move elements. They are index arithmetic inside their consumer."""

from collections.abc import Sequence

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr, Number
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, promoted
from etwgpu.ops.blocks.loops import padded_at
from etwgpu.ops.registry import lowers

# A concatenation of more parts is a tree, whose inner nodes can be stored when bindings run out.
MAX_PARTS = 4


@lowers(
    "aten.alias_copy.default",
    "aten.alias.default",
    "aten.clone.default",
    "aten.detach_copy.default",
    "aten.lift_fresh_copy.default",
    "dim_order_ops._clone_dim_order.default",
    "et_copy._d2h_copy.default",
    "et_copy._h2d_copy.default",
)
def clone(x: Tensor, memory_format: None = None) -> Tensor:
    return x


@lowers("aten.view_copy.default", "aten.view.default", "aten._unsafe_view.default")
def view(x: Tensor, size: list[Size]) -> Tensor:
    return x.reshape(*size)


@lowers("aten.permute_copy.default", "aten.permute.default")
def permute(x: Tensor, dims: list[int]) -> Tensor:
    return x.permute(*dims)


@lowers("aten.transpose_copy.int", "aten.t_copy.default")
def transpose(x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    return x.transpose(dim0, dim1)


@lowers("aten.unsqueeze_copy.default")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    return x.unsqueeze(dim)


@lowers("aten.squeeze_copy.dims", "aten.squeeze_copy.dim", "aten.squeeze_copy.default")
def squeeze(x: Tensor, dim: int | list[int] | None = None) -> Tensor:
    dims = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.without(*(d for d in dims if x.rank and x.shape[x.axis(d)] == 1))


@lowers("aten.expand_copy.default")
def expand(x: Tensor, size: list[Size], implicit: bool = False) -> Tensor:
    return x.expand(*(x.shape[dim] if n == -1 else n for dim, n in enumerate(size, -len(size))))


def position(at: Size, size: Size) -> Size:
    """Where a slice bound lands: counted from the end if negative, then clipped."""
    return sym.clamp(sym.where(at < 0, at + size, at), 0, size)


def span(size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """The first index and the length of a slice."""
    shapes.require(step > 0, "a slice's step must be positive, but is {}", step)
    first = 0 if start is None else position(start, size)
    stop = size if end is None else position(end, size)
    return first, sym.ceil_div(sym.max(stop - first, 0), step)


@lowers("aten.slice_copy.Tensor")
def slice_copy(
    x: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Tensor:
    first, length = span(x.shape[x.axis(dim)], start, end, step)
    return x.reindex(dim, length, lambda i: first + i * step)


@lowers("aten.select_copy.int")
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    size = x.shape[x.axis(dim)]
    shapes.require((index >= -size) * (index < size), "index {} is out of range for size {}", index, size)
    return x.narrow(dim, sym.where(index < 0, index + size, index), 1).without(dim)


@lowers("aten.split_with_sizes_copy.default")
def split_with_sizes(x: Tensor, split_sizes: list[Size], dim: int = 0) -> list[Tensor]:
    shapes.same(sym.total(split_sizes), x.shape[x.axis(dim)], "the parts of a split and the whole")
    return [x.narrow(dim, sym.total(split_sizes[:n]), size) for n, size in enumerate(split_sizes)]


@lowers("aten.split_copy.Tensor")
def split(x: Tensor, split_size: Size, dim: int = 0) -> list[Tensor]:
    size = x.shape[x.axis(dim)]
    count = max(sym.typical(sym.ceil_div(size, split_size)), 1)
    rest = size - (count - 1) * split_size
    shapes.require(rest <= split_size, "size {} splits into more parts than at export", size)
    return split_with_sizes(x, [split_size] * (count - 1) + [rest], dim)


@lowers("aten.unbind_copy.int")
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select(x, dim, n) for n in range(x.shape[dim])]


@lowers("aten.narrow_copy.default")
def narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    size = x.shape[x.axis(dim)]
    start = sym.where(start < 0, start + size, start)
    fits = (start >= 0) * (start + length <= size)
    shapes.require(fits, "{} elements from {} on do not fit into size {}", length, start, size)
    return x.narrow(dim, start, length)


@lowers("aten.stack.default")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat([x.unsqueeze(dim) for x in tensors], dim)


@lowers("aten.cat.default")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = promoted(*tensors)
    # Eager skips a tensor of shape [0], whatever the rank of the others.
    parts = [x.to(dtype) for x in tensors if x.shape != (0,)] or [tensors[0].to(dtype)]
    if any(x.rank > 1 for x in parts):
        for x in (x for x in parts if x.rank == 1):
            shapes.require(sym.eq(x.numel, 0), "a vector of {} cannot join tensors of a higher rank", x.numel)
        parts = [x for x in parts if x.rank != 1]
    dim = parts[0].axis(dim) if parts[0].shape != (0,) else 0
    if len(parts) > MAX_PARTS:
        step = -(-len(parts) // MAX_PARTS)
        return cat([cat(parts[n : n + step], dim) for n in range(0, len(parts), step)], dim)
    shape = list(parts[0].shape)
    for part in parts[1:]:
        pairs = enumerate(zip(shape, part.shape, strict=True))
        shape = [a + b if d == dim else shapes.same(a, b, "the other sizes of a cat") for d, (a, b) in pairs]
    parts = [part for part in parts if part.shape[dim] != 0] or parts[:1]

    def element(*index: Size) -> Expr:
        start = shape[dim]
        value = None
        for part in reversed(parts):
            end = start
            start = start - part.shape[dim]
            own = part.at(*index[:dim], index[dim] - start, *index[dim + 1 :])
            value = own if value is None else expr.branch(index[dim] < end, own, value)
        assert value is not None
        return value

    return build(shape, element)


@lowers("aten.constant_pad_nd.default")
def constant_pad(x: Tensor, pad: list[Size], value: Number = 0) -> Tensor:
    pad = [*pad, *[0] * (2 * x.rank - len(pad))]
    before = pad[-2::-2]
    behind = pad[::-2]
    shape = [a + size + b for a, size, b in zip(before, x.shape, behind, strict=True)]
    return build(
        shape, lambda *index: padded_at(x, [i - a for i, a in zip(index, before, strict=True)], value)
    )
