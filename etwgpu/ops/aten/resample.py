"""Interpolation and grid sampling. Positions are rounded as eager rounds them, in float32."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.promotion import F32, I32, kind
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, where
from etwgpu.ops.blocks.loops import over
from etwgpu.ops.blocks.reduce import reduce
from etwgpu.ops.registry import lowers

# The largest sum of the output's height and width that eager counts as a small image.
SMALL_IMAGE = 128
# The positions that one output reads along one dimension, each with its weight.
Taps: TypeAlias = list[tuple[Size | Expr, Expr | float]]


def _clamp(x: Expr, last: Size) -> Expr:
    return x.call("min", last).call("max", 0)


def _cubic(distance: Expr, a: float) -> Expr:
    near = ((distance * (a + 2) - (a + 3)) * distance) * distance + 1
    far = ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a
    return expr.select(distance < 1, near, expr.select(distance < 2, far, 0))


def _neighbours(at: Expr, cubic: bool) -> list[tuple[Expr, Expr]]:
    """The whole positions around `at`, as floats, and their weights."""
    below = at.call("floor")
    part = at - below
    if cubic:
        return [(below + n, _cubic((part - n).call("abs"), -0.75)) for n in range(-1, 3)]
    return [(below, 1 - part), (below + 1, part)]


def _blend(read: Callable[..., Expr], taps: Sequence[Taps]) -> Expr:
    if not taps:
        return read()
    terms = (_blend(functools.partial(read, at), taps[1:]) * weight for at, weight in taps[0])
    return functools.reduce(operator.add, terms)


@dataclass(frozen=True)
class Stretch:
    """One dimension, resampled from `size` to `length`."""

    size: Size
    length: Size
    factor: float | None
    align_corners: bool

    @property
    def step(self) -> Expr:
        """The input distance between two outputs."""
        if self.factor and not self.align_corners:
            return expr.const(1 / self.factor, F32)
        top = self.size - self.align_corners
        bottom = self.length - self.align_corners
        if isinstance(top, int) and isinstance(bottom, int):
            return expr.const(top / bottom if bottom else 0, F32)
        return expr.select(bottom > 0, expr.of(top, F32).call("quotient", bottom), 0)

    def center(self, out: Size) -> Expr:
        return self.step * out if self.align_corners else self.step * (expr.of(out, F32) + 0.5) - 0.5

    def nearest(self, out: Size, by_size: Size = 0) -> Taps:
        """Where `by_size` holds, an equal or a doubled size overrules the factor."""
        same, doubled = sym.eq(self.length, self.size), sym.eq(self.length, 2 * self.size)
        # Without a factor, the step is 1 or 1/2 there anyway.
        overruled = (same + doubled) * (by_size if self.factor else 1)
        if overruled == 1:
            return [(sym.where(same, out, out // 2), 1)]
        at = (self.step * out).to(I32)
        if self.factor:
            at = expr.select(overruled, expr.of(sym.where(same, out, out // 2), I32), at)
        return [(_clamp(at, self.size - 1), 1)]

    def nearest_exact(self, out: Size) -> Taps:
        return [(_clamp((self.step * (expr.of(out, F32) + 0.5)).to(I32), self.size - 1), 1)]

    def linear(self, out: Size) -> Taps:
        if self.length == self.size:
            return [(out, 1)]
        at = expr.select(sym.eq(self.length, self.size), out, self.center(out).call("max", 0))
        return [(_clamp(n.to(I32), self.size - 1), weight) for n, weight in _neighbours(at, cubic=False)]

    def cubic(self, out: Size) -> Taps:
        found = _neighbours(self.center(out), cubic=True)
        return [(_clamp(n.to(I32), self.size - 1), weight) for n, weight in found]


def _scaled(size: Size, factor: float) -> Size:
    """`floor(size * factor)` as float64 computes it, where 100 * 0.29 is just below 29."""
    return sym.through_floats(f"$0 {float(factor)!r} mul floor", size)


def _stretches(
    x: Tensor, lengths: list[Size] | None, align_corners: bool, scales: Sequence[list[float] | float | None]
) -> list[Stretch]:
    """`scales` ends the arguments: one list in the `.vec` overloads, else a number per dimension."""
    sizes = x.shape[2:]
    factors = [f for scale in scales for f in (scale if isinstance(scale, list | tuple) else [scale])]
    factors += [None] * (len(sizes) - len(factors))
    if lengths is None:
        lengths = [_scaled(size, factor or 0) for size, factor in zip(sizes, factors)]
    for size, length in zip(sizes, lengths, strict=True):
        shapes.require((size > 0) * (length > 0), "cannot interpolate from size {} to size {}", size, length)
    return [Stretch(*axis, align_corners) for axis in zip(sizes, lengths, factors)]


def _interpolate(x: Tensor, axes: list[Stretch], mode: Callable[[Stretch, Size], Taps]) -> Tensor:
    def element(n: Size, c: Size, *out: Size) -> Expr:
        return _blend(functools.partial(x.at, n, c), list(map(mode, axes, out))).to(x.dtype)

    return build((*x.shape[:2], *(axis.length for axis in axes)), element)


def _floats(x: Tensor) -> Tensor:
    if kind(x.dtype) != 2:
        raise Unsupported(f"only floats are blended, not {x.dtype}")
    return x


def _names(*ops: str) -> list[str]:
    return [f"aten.{op}.{overload}" for op in ops for overload in ("vec", "default")]


@lowers(*_names(*(f"upsample_nearest{rank}d" for rank in (1, 2, 3))), whole=True)
def nearest(x: Tensor, output_size: list[Size] | None, *scales: list[float] | float | None) -> Tensor:
    """Limit: where `scale_factor` leaves a size equal or doubled, it samples as for a contiguous input."""
    axes = _stretches(x, output_size, False, scales)
    # Eager has two kernels, and only the one for small images looks at the sizes before the factor.
    by_size = axes[0].length + axes[1].length <= SMALL_IMAGE if len(axes) == 2 else 0
    return _interpolate(x, axes, functools.partial(Stretch.nearest, by_size=by_size))


@lowers(*_names(*(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3))), whole=True)
def nearest_exact(x: Tensor, output_size: list[Size] | None, *scales: list[float] | float | None) -> Tensor:
    return _interpolate(x, _stretches(x, output_size, False, scales), Stretch.nearest_exact)


@lowers(*_names("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), whole=True)
def linear(
    x: Tensor, size: list[Size] | None, align_corners: bool, *scales: list[float] | float | None
) -> Tensor:
    """Limit: floats only."""
    return _interpolate(_floats(x), _stretches(x, size, align_corners, scales), Stretch.linear)


@lowers(*_names("upsample_bicubic2d"), whole=True)
def bicubic(
    x: Tensor, size: list[Size] | None, align_corners: bool, *scales: list[float] | float | None
) -> Tensor:
    """Limit: floats only."""
    return _interpolate(_floats(x), _stretches(x, size, align_corners, scales), Stretch.cubic)


def _filter(x: Tensor, dim: int, axis: Stretch, radius: int) -> Tensor:
    """Resamples with a triangle (radius 1) or a cubic (radius 2) that widens as the image shrinks."""
    if axis.length == axis.size:
        return x
    spread = axis.step.call("max", 1)
    widest = sym.ceil_div(axis.size, sym.max(axis.length - axis.align_corners, 1))
    taps = 2 * radius * sym.max(widest, math.ceil(1 / (axis.factor or 1))) + 1

    def center(out: Size) -> Expr:
        return axis.step * (expr.of(out, F32) + 0.5)

    def start(out: Size) -> Expr:
        return (center(out) - spread * radius + 0.5).to(I32).call("max", 0)

    # Stored, since two kernels may round it to different pixels, which would shift the weights by one.
    starts = build((axis.length,), start).materialized()

    def weight(out: Size, tap: Size) -> Expr:
        at = starts.at(out) + tap
        distance = ((at - center(out) + 0.5) / spread).call("abs")
        return expr.select(
            at < axis.size, _cubic(distance, -0.5) if radius == 2 else (1 - distance).call("max", 0), 0
        )

    weights = build((axis.length, taps), weight)
    weights = where(weights.eq(0), 0, weights / reduce("add", weights, [1])).materialized()

    def term(index: Index, tap: Index) -> Expr:
        at = _clamp(starts.at(index[dim]) + tap[0], axis.size - 1)
        share = weights.at(index[dim], *tap)
        return expr.select(share.eq(0), 0, x.at(*index[:dim], at, *index[dim + 1 :]) * share)

    return over(
        "add", (*x.shape[:dim], axis.length, *x.shape[dim + 1 :]), [taps], term, unroll=9
    ).materialized()


def antialiased(
    radius: int, x: Tensor, size: list[Size] | None, align_corners: bool, *scales: list[float] | float | None
) -> Tensor:
    """Limit: floats only."""
    rows, columns = _stretches(_floats(x), size, align_corners, scales)
    return _filter(_filter(x, 3, columns, radius), 2, rows, radius).to(x.dtype)


lowers(*_names("_upsample_bilinear2d_aa"), whole=True)(functools.partial(antialiased, 1))
lowers(*_names("_upsample_bicubic2d_aa"), whole=True)(functools.partial(antialiased, 2))

BILINEAR, NEAREST, BICUBIC = ZEROS, BORDER, REFLECTION = range(3)


@lowers("aten.grid_sampler_2d.default", "aten.grid_sampler_3d.default")
def grid_sampler(
    x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    sizes = _floats(x).shape[2:]
    shapes.same(grid.shape[-1], len(sizes), "the grid's coordinates and the input's dimensions")
    shapes.require(sym.product(sizes) > 0, "cannot sample an empty image")

    def fold(at: Expr, size: Size) -> Expr:
        if padding_mode == REFLECTION:
            margin, width = (0.0, size - 1) if align_corners else (0.5, size)
            within = (at + margin).call("abs").call("fmod", sym.max(2 * width, 1))
            at = within.call("min", expr.of(2 * width, F32) - within) - margin
        return at if padding_mode == ZEROS else _clamp(at, size - 1)

    def taps(unit: Expr, size: Size) -> Taps:
        half = expr.of(size - align_corners, F32) * 0.5
        at = (unit + 1) * half - (0 if align_corners else 0.5)
        if interpolation_mode == BICUBIC:
            return [(fold(n, size), weight) for n, weight in _neighbours(at, cubic=True)]
        at = fold(at, size)
        return [(at.call("round"), 1)] if interpolation_mode == NEAREST else [*_neighbours(at, cubic=False)]

    def element(n: Size, c: Size, *out: Size) -> Expr:
        def read(*at: Expr) -> Expr:
            inside = functools.reduce(operator.and_, ((a >= 0) & (a < size) for a, size in zip(at, sizes)))
            safe = (_clamp(a.to(I32), size - 1) for a, size in zip(at, sizes))
            return expr.select(inside, x.at(n, c, *safe), 0)

        # The grid names the last dimension first.
        found = [taps(grid.at(n, *out, len(sizes) - 1 - d), size) for d, size in enumerate(sizes)]
        return _blend(read, found).to(x.dtype)

    batch = shapes.same(x.shape[0], grid.shape[0], "the batch sizes of input and grid")
    return build((batch, x.shape[1], *grid.shape[1:-1]), element)
