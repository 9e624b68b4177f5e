"""Sums, extremes and statistics over some dimensions."""

from collections.abc import Sequence
from functools import partial

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import BOOL, F32, I32, I64, kind
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build
from etwgpu.ops.blocks.reduce import reduce
from etwgpu.ops.registry import lowers

Dims = Sequence[int] | int | None


def _axes(x: Tensor, dim: Dims) -> list[int]:
    """As in eager, no dimension means all of them."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted({x.axis(d) for d in dims}) if x.rank else []


def _shaped(result: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return result if keepdim else result.without(*axes)


def count(x: Tensor, dims: Sequence[int]) -> Size:
    return sym.product(x.shape[dim] for dim in dims if x.rank)


def average(x: Tensor, dims: Sequence[int]) -> Tensor:
    return reduce("add", x, dims) / count(x, dims)


def moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the distances from it, and the variance. Two passes survive a large mean."""
    center = average(x, dims)
    distance = x - center
    return center, distance, average(distance * distance, dims)


def total(
    op: str, x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    axes = _axes(x, dim)
    dtype = dtype or (I64 if kind(x.dtype) < 2 else x.dtype)
    return _shaped(reduce(op, x.to(dtype), axes), axes, keepdim).to(dtype)


lowers("aten.sum.dim_IntList", "aten.sum.default")(partial(total, "add"))
lowers("aten.prod.dim_int", "aten.prod.default")(partial(total, "mul"))


@lowers("aten.mean.dim", "aten.mean.default")
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    axes = _axes(x, dim)
    dtype = dtype or x.dtype
    return _shaped(average(x.to(dtype), axes), axes, keepdim).to(dtype)


def truth(op: str, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    axes = [] if dim is not None and not isinstance(dim, int) and not dim else _axes(x, dim)
    return _shaped(reduce(op, x.to(BOOL), axes), axes, keepdim).to(
        x.dtype if x.dtype is DType.uint8 else BOOL
    )


for _name, _op in (("any", "max"), ("all", "min")):
    lowers(*(f"aten.{_name}.{overload}" for overload in ("default", "dim", "dims")))(partial(truth, _op))


def extreme(op: str, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    axes = _axes(x, dim)
    shapes.require(count(x, axes) > 0, f"there is no {op}imum of no elements")
    return _shaped(reduce(op, x, axes), axes, keepdim).to(x.dtype)


def extreme_and_place(op: str, x: Tensor, dim: int | None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Of equal extremes the first wins, and a NaN beats any number."""
    axes = _axes(x, dim)
    peak = extreme(op, x, dim, keepdim=True)

    def claim(*index: Size) -> Expr:
        value, best = x.at(*index), peak.at(*index)
        place = shapes.flatten([index[d] for d in axes], [x.shape[d] for d in axes])
        return expr.select(value.eq(best) | value.call("isnan"), expr.of(place, I32), 2**31 - 1)

    first = reduce("min", build(x.shape, claim), axes)
    return _shaped(peak, axes, keepdim), _shaped(first, axes, keepdim).to(I64)


def place_of_extreme(op: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return extreme_and_place(op, x, dim, keepdim)[1]


for _op in ("max", "min"):
    lowers(f"aten.a{_op}.default", f"aten.{_op}.default")(partial(extreme, _op))
    lowers(f"aten.{_op}.dim")(partial(extreme_and_place, _op))
    lowers(f"aten.arg{_op}.default")(partial(place_of_extreme, _op))


@lowers("aten.var_mean.correction")
def variance_and_mean(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    if kind(x.dtype) != 2:
        raise Unsupported(f"only floats have a variance here, not {x.dtype}")
    axes = _axes(x, dim)
    center, distance, _ = moments(x, axes)
    freedom = build((), lambda: expr.of(count(x, axes), F32) - (1 if correction is None else correction))
    spread = reduce("add", distance * distance, axes) / freedom.call("max", 0)
    return _shaped(spread, axes, keepdim).to(x.dtype), _shaped(center, axes, keepdim).to(x.dtype)


@lowers("aten.var.correction")
def variance(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    return variance_and_mean(x, dim, correction=correction, keepdim=keepdim)[0]


@lowers("aten.var.dim")
def variance_along(x: Tensor, dim: Dims, unbiased: bool = True, keepdim: bool = False) -> Tensor:
    return variance(x, dim, correction=int(unbiased), keepdim=keepdim)
