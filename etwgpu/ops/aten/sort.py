"""Sorting and searching. A sort merges runs: each element counts the smaller ones, and moves there."""

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr, Index, Number
from etwgpu.ir.promotion import F32, I32, I64, kind
from etwgpu.ir.sym import INT64_MAX, Size
from etwgpu.ir.tensor import Tensor, build, full, pointwise, promoted, where
from etwgpu.ops.aten.indexing import at_least_1d, gather
from etwgpu.ops.blocks.loops import count_leading, over
from etwgpu.ops.blocks.place import offset, place
from etwgpu.ops.blocks.reduce import reduce
from etwgpu.ops.registry import lowers

# How many runs each pass merges. The pass after these takes all that are left.
WAYS = (128, 16, 16, 16)
FEW = 16


def order_key(x: Expr) -> Expr:
    """An int32 that orders like `x`, with NaN last and both zeros equal."""
    if kind(x.dtype) < 2:
        return x.to(I32)
    bits = x.to(F32).bitcast(I32)
    size = bits & 0x7FFFFFFF
    return expr.select(size > 0x7F800000, 0x7FFFFFFF, expr.select(bits < 0, -size, size))


def _merge(runs: Tensor, ways: Size, width: Size) -> Tensor:
    """Merges each `ways` of the sorted `[rows, count, length]` runs, and keeps `width` of each result."""
    rows, count, length = runs.shape
    shape = (rows, sym.ceil_div(count, ways), width)

    def smaller(index: Index, way: Index) -> Expr:
        row, run, _ = index
        rival = run // ways * ways + way[0]
        own = runs.at(*index)
        return expr.branch(rival < count, count_leading(length, lambda n: runs.at(row, rival, n) < own), 0)

    ranks = over("add", runs.shape, [ways], smaller, unroll=0)

    if length == 1 and shape[1] == 1 and sym.high(width) <= FEW:
        # Looking for each rank costs less than the two dispatches of a scatter.
        def if_ranked(index: Index, run: Index) -> Expr:
            row, _, rank = index
            own = runs.at(row, run[0], 0)
            return expr.select(ranks.at(row, run[0], 0).eq(rank), own, INT64_MAX)

        return over("min", shape, [count], if_ranked, unroll=0)

    def target(row: Size, run: Size, at: Size) -> Expr:
        rank = ranks.at(row, run, at)
        return expr.select(rank < width, offset((row, run // ways, rank), shape), -1)

    return place("set", full(shape, INT64_MAX, I64), build(runs.shape, target), runs)


def _order(keys: Tensor, keep: Size) -> Tensor:
    """The places of the `keep` least int32 `keys` of each row, in stable order."""
    rows, length = keys.shape
    # The place in the low word makes every key distinct, and comes along for free.
    runs: Tensor = build(
        (rows, length, 1), lambda row, at, _: keys.at(row, at).to(I64) * 2**32 + at
    ).materialized()
    run = 1
    for ways in WAYS:
        if sym.high(length) <= run * ways * 2:
            break
        run *= ways
        runs = _merge(runs, ways, sym.min(run, keep))
    merged = _merge(runs, runs.shape[1], keep)
    return merged.view((rows, keep), lambda row, at: (row, 0, at)).to(I32)


@lowers("aten.topk.default")
def topk(
    x: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    if kind(x.dtype) > 2:
        raise Unsupported("complex numbers have no order")
    lines = at_least_1d(x).movedim(dim, -1)
    *batch, length = lines.shape
    shapes.require((k >= 0) * (k <= length), "k is {}, but the dimension has size {}", k, length)
    rows = lines.reshape(sym.product(batch), length)
    flip = -1 if largest else 0
    if length == 1 or k == 0 or rows.numel == 0:
        order = full((rows.shape[0], k), 0, I32)
    elif x.dtype.itemsize > 4 or x.dtype.name == "uint32":
        wide = rows.to(I64) ^ flip
        by_low = _order((wide - 2**31).to(I32), length)
        order = gather(by_low, 1, _order((gather(wide, 1, by_low) >> 32).to(I32), k))
    else:
        order = _order(pointwise(order_key, rows) ^ flip, k)
    values, places = (t.reshape(*batch, k).movedim(-1, dim) for t in (gather(rows, 1, order), order.to(I64)))
    return (values, places) if x.rank else (values.reshape(), places.reshape())


@lowers("aten.sort.default", "aten.sort.stable")
def sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    return topk(x, at_least_1d(x).shape[dim], dim, descending)


def _ranked(x: Tensor, dim: int, rank: Tensor, keepdim: bool) -> list[Tensor]:
    """The value and the place of the element of each line that has `rank` smaller ones."""
    found = [gather(part, dim, rank) for part in sort(x, dim)]
    return found if keepdim or not x.rank else [part.without(dim) for part in found]


def _numbers(x: Tensor, dim: int) -> Tensor:
    """How many elements of each line are not NaN."""
    return reduce("add", (~x.call("isnan")).to(I32), [dim])


@lowers("aten.kthvalue.default")
def kthvalue(x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _ranked(x, dim, full(_numbers(x, dim).shape, k - 1, I32), keepdim)


@lowers("aten.median.dim")
def median_along(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    numbers = _numbers(x, dim)
    return _ranked(x, dim, where(numbers < at_least_1d(x).shape[dim], numbers, (numbers - 1) >> 1), keepdim)


@lowers("aten.nanmedian.dim")
def nanmedian_along(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    return _ranked(x, dim, (_numbers(x, dim) - 1).call("max", 0) >> 1, keepdim)


@lowers("aten.median.default")
def median(x: Tensor) -> Tensor:
    return median_along(x.reshape(x.numel), 0)[0] if x.numel != 0 else full((), float("nan"), x.dtype)


@lowers("aten.nanmedian.default")
def nanmedian(x: Tensor) -> Tensor:
    return nanmedian_along(x.reshape(x.numel), 0)[0] if x.numel != 0 else full((), float("nan"), x.dtype)


@lowers("aten.searchsorted.Tensor", "aten.searchsorted.Scalar")
def searchsorted(
    sorted_sequence: Tensor,
    x: Tensor | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype = promoted(sorted_sequence, x)
    values = x.to(dtype) if isinstance(x, Tensor) else full((), x, dtype)
    edges = (sorted_sequence if sorter is None else gather(sorted_sequence, -1, sorter)).to(dtype)
    edges = edges.expand(*(values.shape[:-1] if edges.rank > 1 else ()), edges.shape[-1])

    def element(*index: Size) -> Expr:
        def passed(n: Size) -> Expr:
            edge, value = edges.at(*index[: edges.rank - 1], n), values.at(*index)
            return ~(edge > value if right or side == "right" else edge >= value)

        return count_leading(edges.shape[-1], passed).to(I32 if out_int32 else I64)

    return build(values.shape, element)


@lowers("aten.bucketize.Tensor", "aten.bucketize.Scalar")
def bucketize(
    x: Tensor | Number, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)
