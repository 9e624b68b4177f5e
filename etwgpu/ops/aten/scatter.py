"""Writes at positions that tensors give. Of several writes to one element the last wins, as on the CPU."""

from collections.abc import Sequence

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr, Number
from etwgpu.ir.primitives import identity
from etwgpu.ir.promotion import I32, I64, kind
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Map, Tensor, build, full, variables, where
from etwgpu.ops.aten.indexing import MASKS, Selection, along, at_least_1d, embedding
from etwgpu.ops.blocks.loops import count_leading
from etwgpu.ops.blocks.place import is_final, offset, place
from etwgpu.ops.registry import lowers

REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _counts_up(value: Expr, step: Size) -> bool:
    """Whether `value` is the index variable `step` plus something fixed, as positions in a cache are."""
    if value.op == "read" and isinstance(value.detail, Map):
        return _counts_up(value.detail.inlined(value.sizes, lambda x, index: x.at(*index)), step)
    if value.dtype not in (I32, I64):
        return False
    if value.op == "add":
        moving = [x for x in value.args if any(sym.indices(s) for part in expr.walk(x) for s in part.sizes)]
        return len(moving) == 1 and _counts_up(moving[0], step)
    if value.op == "size":
        return not sym.indices(value.sizes[0] - step)
    return value.op == "cast" and _counts_up(value.args[0], step)


def _never_repeats(selection: Selection) -> bool:
    count = sym.product(selection.picked)
    (step,) = variables([count])
    return count == 1 or any(
        _counts_up(column.reshape(count).at(step), step)
        # A negative position would meet a positive one if the run were longer than the dimension.
        and (not selection.wrap or (count <= selection.x.shape[dim]) == 1)
        for dim, column in selection.columns.items()
    )


def _reduce_into(x: Tensor, offsets: Tensor, values: Tensor, reduce: str, include_self: bool) -> Tensor:
    op = REDUCTIONS[reduce]
    base = x
    if not include_self:
        base = place("set", x, offsets, full((), identity(op, x.dtype).detail, x.dtype))
    result = place(op, base, offsets, values)
    if reduce != "mean":
        return result
    counts = place("add", full(x.shape, int(include_self), I32), offsets, full((), 1, I32)).call("max", 1)
    mean = result.call("quotient", counts)
    return (mean if kind(x.dtype) == 2 else mean - (mean * counts > result)).to(x.dtype)


def _offsets(selection: Selection) -> Tensor:
    return build(selection.shape, lambda *index: offset(selection.source(*index), selection.x.shape))


def _put(selection: Selection, values: Tensor) -> Tensor:
    x = selection.x
    offsets = _offsets(selection)
    if values.numel != 1 and offsets.numel != 0 and not _never_repeats(selection):
        sizes = tuple(x.shape[dim] for dim in selection.columns)
        picks = build(selection.picked, lambda *pick: offset([*selection.chosen(pick).values()], sizes))
        final = is_final(picks.reshape(picks.numel), sym.product(sizes)).reshape(*picks.shape)
        offsets = where(final.view(selection.shape, lambda *index: selection.pick(index)), offsets, -1)
    return place("set", x, offsets, values)


@lowers("aten.index_put.default", "aten._unsafe_index_put.default")
def index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    (first, mask), *more = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if mask.dtype in MASKS and not more and values.numel == 1:
        # One value for every true element needs no count of them, and so no read-back.
        mask = mask.reshape(*mask.shape, *[1] * (x.rank - first - mask.rank)).expand(*x.shape)
        return where(mask, (x + values.reshape() if accumulate else values.reshape()).to(x.dtype), x)
    selection = Selection(x, indices)
    values = values.without(*range(values.rank - len(selection.shape)))
    return place("add", x, _offsets(selection), values) if accumulate else _put(selection, values)


def _slices(x: Tensor, dim: int, index: Tensor) -> Selection:
    return Selection(at_least_1d(x), [None] * x.axis(dim) + [at_least_1d(index)], wrap=False)


@lowers("aten.index_copy.default", whole=True)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _put(_slices(x, dim, index), source).reshape(*x.shape)


@lowers("aten.index_add.default", whole=True)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    return index_reduce(x, dim, index, source if alpha == 1 else source * alpha, "sum")


@lowers("aten.index_reduce.default")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Limit: no product of int64 values."""
    slices = _slices(x, dim, index)
    return _reduce_into(slices.x, _offsets(slices), source, reduce, include_self).reshape(*x.shape)


@lowers("aten.put.default")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat = index_put(
        x.reshape(x.numel), [index.reshape(index.numel)], source.reshape(index.numel), accumulate
    )
    return flat.reshape(*x.shape)


@lowers("aten.scatter_reduce.two")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor | Number, reduce: str | None, *, include_self: bool = True
) -> Tensor:
    """Limit: no product of int64 values."""
    if index.numel == 0:
        return x
    rows, index = at_least_1d(x), at_least_1d(index)
    offsets = build(index.shape, lambda *at: offset(along(rows, x.axis(dim), index, at), rows.shape))
    values = _corner(at_least_1d(src), index.shape) if isinstance(src, Tensor) else full((), src, x.dtype)
    if reduce is not None:
        return _reduce_into(x, offsets, values, reduce, include_self)
    if values.rank and index.shape[dim] != 1:
        offsets = where(is_final(offsets.movedim(dim, -1), x.numel).movedim(-1, dim), offsets, -1)
    return place("set", x, offsets, values)


def _corner(x: Tensor, shape: Sequence[Size]) -> Tensor:
    for size, room in zip(shape, x.shape, strict=True):
        shapes.require(size <= room, "the index has size {} where the source has {}", size, room)
    return x.view(shape, lambda *index: index)


@lowers("aten.scatter.src", "aten.scatter.value", "aten.scatter.reduce", "aten.scatter.value_reduce")
def scatter(x: Tensor, dim: int, index: Tensor, src: Tensor | Number, *, reduce: str | None = None) -> Tensor:
    return scatter_reduce(x, dim, index, src, reduce and {"add": "sum", "multiply": "prod"}[reduce])


@lowers("aten.scatter_add.default")
def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter_reduce(x, dim, index, src, "sum")


@lowers("aten._embedding_bag.default", "aten._embedding_bag_forward_only.default")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor]:
    """Limit: only the bags, not the three results that a backward pass takes."""
    count = indices.numel
    width = weight.shape[1]
    bags = offsets.numel - include_last_offset
    message = "offset {} is out of range; it must be below {}"

    def owner(at: Size) -> Expr:
        bag = (
            count_leading(offsets.numel, lambda n: expr.checked(offsets.at(n), count + 1, message) <= at) - 1
        )
        padding = indices.at(at).eq(padding_idx) & (padding_idx >= 0)
        return expr.select(padding, -1, bag)

    # In eager the last bag takes the rest of the ids. Only a sum without padding ends at the last offset.
    found: Tensor = build([count], owner).materialized()
    owners = found.call("min", bags - 1)
    sizes = place("add", full([bags, 1], 0, I32), owners, full((), 1, I32))
    owners = where(found < bags, found, -1) if mode != 2 and padding_idx < 0 else owners
    rows = embedding(weight, indices).widen()
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
    places = build((count, width), lambda at, column: owners.at(at) * width + column)
    op = "max" if mode == 2 else "add"
    total = place(op, full([bags, width], identity(op, rows.dtype).detail, rows.dtype), places, rows)
    return (
        (total if mode == 0 else where(sizes > 0, total / sizes if mode == 1 else total, 0)).to(weight.dtype),
    )
