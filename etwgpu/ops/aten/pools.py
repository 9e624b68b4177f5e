"""Max and average pools, fixed and adaptive, in any number of dimensions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.promotion import I32, I64, kind, limits
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, pointwise
from etwgpu.ops.blocks.loops import over
from etwgpu.ops.registry import lowers


@dataclass(frozen=True)
class Slide:
    """Along one dimension, output `o` covers `range(*span(o), step)`: at most `taps` positions."""

    size: Size
    length: Size
    taps: Size
    span: Callable[[Size], tuple[Size, Size]]
    step: int = 1


class Windows:
    """The windows over the last dimensions of a tensor."""

    def __init__(self, x: Tensor, slides: Sequence[Slide]) -> None:
        self.slides = slides
        self.lead = x.rank - len(slides)
        self.shape = (*x.shape[: self.lead], *(slide.length for slide in slides))
        self.taps = [slide.taps for slide in slides]

    def source(self, index: Index, tap: Index) -> tuple[Index, Size]:
        """The input element behind `tap` of output `index`, and whether there is one."""
        found = list(index[: self.lead])
        inside = []
        for slide, out, offset in zip(self.slides, index[self.lead :], tap, strict=True):
            start, stop = slide.span(out)
            found.append(start + offset * slide.step)
            inside += [found[-1] >= 0, found[-1] < stop, found[-1] < slide.size]
        return tuple(found), sym.product(inside)

    def areas(self, padded: bool = False) -> Tensor:
        """How many elements each window has, with or without those of the padding."""

        def extent(slide: Slide, out: Size) -> Size:
            start, stop = slide.span(out)
            return stop - start if padded else sym.min(stop, slide.size) - sym.max(start, 0)

        lengths = self.shape[self.lead :]
        return build(lengths, lambda *out: expr.of(sym.product(map(extent, self.slides, out)), I32))


def sliding(
    x: Tensor,
    rank: int,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Windows:
    def slide(n: int) -> Slide:
        taps, step, pad, gap = (v[n % len(v)] for v in (kernel, stride or kernel, padding, dilation))
        size = x.shape[n - rank]
        reach = gap * (taps - 1) + 1
        shapes.require(min(taps, step, gap) > 0, "a pool's kernel, stride and dilation must be positive")
        shapes.require(0 <= pad <= reach // 2, "padding {} is above half a window of {}", pad, reach)
        room = size + 2 * pad - reach
        # A last window that would start in the padding is dropped.
        length = (sym.min(room + step - 1, size + pad - 1) if ceil_mode else room) // step + 1
        shapes.require((length > 0) * (size > 0), "size {} is too small for a window of {}", size, reach)

        def span(out: Size) -> tuple[Size, Size]:
            start = out * step - pad
            return start, sym.min(start + reach, size + pad) if ceil_mode else start + reach

        return Slide(size, length, taps, span, gap)

    return Windows(x, [slide(n) for n in range(rank)])


def adaptive(x: Tensor, lengths: Sequence[Size]) -> Windows:
    def slide(size: Size, length: Size) -> Slide:
        shapes.require(size > 0, "an adaptive pool needs a size above zero")
        whole = sym.floordiv(size, length)
        rest = sym.mod(size, length)
        shapes.require(rest * length < 2**31, "an adaptive pool from {} to {} is too long", size, length)

        def span(out: Size) -> tuple[Size, Size]:
            start = out * whole + sym.floordiv(out * rest, length)
            return start, (out + 1) * whole + sym.ceil_div((out + 1) * rest, length)

        return Slide(size, length, whole if rest == 0 else whole + 2, span)

    return Windows(x, [slide(x.shape[n], lengths[n]) for n in range(-len(lengths), 0)])


def _pool(op: str, x: Tensor, windows: Windows, fill: float) -> Tensor:
    def term(index: Index, tap: Index) -> Expr:
        source, inside = windows.source(index, tap)
        return expr.branch(inside, x.at(*source), expr.const(fill, x.dtype))

    return over(op, windows.shape, windows.taps, term)


def maximum(x: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    """Each window's peak, and its place in the plane: the first of equals, or the last NaN."""
    peaks = _pool("max", x, windows, limits(x.dtype)[0])
    never = expr.const(-(2**31), I32)

    def claim(index: Index, tap: Index) -> Expr:
        source, inside = windows.source(index, tap)
        value = x.at(*source)
        place = expr.of(shapes.flatten(source[windows.lead :], x.shape[windows.lead :]), I32)
        ordinary = expr.select(value.eq(peaks.at(*index)), ~place, never)
        return expr.branch(inside, expr.select(value.call("isnan"), place, ordinary), never)

    claims = over("max", windows.shape, windows.taps, claim, unroll=9)
    return peaks.to(x.dtype), pointwise(lambda c: expr.select(c < 0, ~c, c).to(I64), claims)


def average(x: Tensor, windows: Windows, divisor: Tensor | int) -> Tensor:
    total = _pool("add", x, windows, 0)
    return total.call("quotient" if kind(x.dtype) == 1 else "div", divisor).to(x.dtype)


def max_pool(
    rank: int,
    x: Tensor,
    kernel_size: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    return maximum(x, sliding(x, rank, kernel_size, stride, padding, dilation, ceil_mode))


def averaging(
    rank: int,
    x: Tensor,
    kernel_size: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[Windows, Tensor | int]:
    """The windows of an average pool, and what it divides by."""
    windows = sliding(x, rank, kernel_size, stride, padding, (1,), ceil_mode)
    return windows, divisor_override or windows.areas(count_include_pad)


def avg_pool(rank: int, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return average(x, *averaging(rank, x, *args, **kwargs))


for _rank in (2, 3):
    lowers(f"aten.max_pool{_rank}d_with_indices.default")(partial(max_pool, _rank))
for _rank in (1, 2, 3):
    lowers(f"aten.avg_pool{_rank}d.default")(partial(avg_pool, _rank))


@lowers("aten.max_pool2d.default")
def max_pool2d(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return max_pool(2, x, *args, **kwargs)[0]


@lowers(
    "aten.adaptive_avg_pool1d.default",
    "aten._adaptive_avg_pool2d.default",
    "aten._adaptive_avg_pool3d.default",
)
def adaptive_avg_pool(x: Tensor, output_size: list[Size]) -> Tensor:
    windows = adaptive(x, output_size)
    return average(x, windows, windows.areas())


@lowers("aten.adaptive_max_pool2d.default", "aten.adaptive_max_pool3d.default")
def adaptive_max_pool(x: Tensor, output_size: list[Size]) -> tuple[Tensor, Tensor]:
    return maximum(x, adaptive(x, output_size))
