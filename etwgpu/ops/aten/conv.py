"""Convolution in any number of dimensions: a matrix product over a view of the input's windows."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Constant, Map, Tensor, build, variables
from etwgpu.ops.blocks.loops import padded_at
from etwgpu.ops.blocks.reduce import matmul
from etwgpu.ops.registry import lowers

# Up to this many taps, a depthwise convolution is one unrolled expression.
MAX_UNROLLED_TAPS = 64
# Where this many windows hold each pixel of an image, a pass that packs its pixels pays.
MANY_READS = 9
_AFFINE = ("read", "const", "cast", "sub", "mul", "settled")


@dataclass(frozen=True)
class Axis:
    """How a window slides along one spatial dimension."""

    size: Size
    taps: Size
    stride: int
    padding: Size
    dilation: int
    transposed: bool = False
    output_padding: Size = 0

    @property
    def length(self) -> Size:
        reach = self.dilation * (self.taps - 1) + 1
        if self.transposed:
            return (self.size - 1) * self.stride - 2 * self.padding + reach + self.output_padding
        return (self.size + 2 * self.padding - reach) // self.stride + 1

    def source(self, out: Size, tap: Size) -> tuple[Size, Size]:
        """The input position behind `tap` of output `out`, and whether there is one."""
        if not self.transposed:
            return out * self.stride - self.padding + tap * self.dilation, 1
        spread = out + self.padding - tap * self.dilation
        return spread // self.stride, sym.eq(spread % self.stride, 0)


def axes_of(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[Size],
    dilation: Sequence[int],
    transposed: bool = False,
    output_padding: Sequence[Size] = (),
) -> list[Axis]:
    axes = []
    for n, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        step = stride[n % len(stride)]
        pad = padding[n % len(padding)]
        gap = dilation[n % len(dilation)]
        shapes.require((step > 0) * (gap > 0), "stride {} and dilation {} must be positive", step, gap)
        extra = output_padding[n % len(output_padding)] if output_padding else 0
        axes.append(Axis(size, taps, step, pad, gap, transposed, extra))
        shapes.require(axes[-1].length > 0, "input size {} is too small for a kernel of {}", size, taps)
    return axes


def convolve(x: Tensor, weight: Tensor, axes: list[Axis], groups: int) -> Tensor:
    """The convolution without its bias, in the register type. `weight` has a filter in each row."""
    batch = x.shape[0]
    filters, depth = weight.shape[:2]
    shapes.same(x.shape[1], depth * groups, "the input channels and those of the weight")
    shapes.require(sym.eq(filters % groups, 0), "{} filters do not divide into {} groups", filters, groups)
    spatial = range(2, x.rank)
    lengths = [a.length for a in axes]
    taps = [a.taps for a in axes]

    def pixel(n: Size, channel: Size, out: Index, tap: Index) -> Expr:
        found = [axis.source(o, t) for axis, o, t in zip(axes, out, tap, strict=True)]
        return padded_at(x, (n, channel, *(at for at, _ in found)), 0, sym.product(ok for _, ok in found))

    window = sym.product(taps)
    if depth == 1 and isinstance(window, int) and window <= MAX_UNROLLED_TAPS and groups > 1:
        packed = _packed(weight, *spatial, 1, 0)

        def element(n: Size, c: Size, *out: Size) -> Expr:
            every = itertools.product(*map(range, taps))
            products = (pixel(n, c // (filters // groups), out, tap) * packed.at(c, 0, *tap) for tap in every)
            return functools.reduce(operator.add, products)

        return build((batch, filters, *lengths), element)

    # Channels run fastest within a window, so that a channels-last input loads four at a time.
    # An image has too few for that, and its rows are what lies together.
    image = isinstance(depth, int) and depth < 4
    if depth == 3 and groups == 1 and _reads_pixels_often(axes):
        pixels = _with_fourth_channel(x, must_be_zero=False)
        return convolve(pixels, _with_fourth_channel(weight, must_be_zero=True), axes, groups)
    order = (1, *spatial) if image else (*spatial, 1)

    def patch(group: Size, row: Size, column: Size) -> Expr:
        n, *out = shapes.unflatten(row, (batch, *lengths))
        at = dict(zip(order, shapes.unflatten(column, [weight.shape[dim] for dim in order])))
        return pixel(n, group * depth + at[1], tuple(out), tuple(at[dim] for dim in spatial))

    patches = build((groups, batch * math.prod(lengths), window * depth), patch)
    packed = weight if window == 1 or image else _packed(weight, 0, *order)
    columns = packed.permute(0, *order).reshape(groups, filters // groups, window * depth).transpose()
    product = matmul(patches, columns).transpose(0, 1)
    return product.reshape(batch, *lengths, filters).movedim(-1, 1)


def _reads_pixels_often(axes: list[Axis]) -> bool:
    window = sym.product(axis.taps for axis in axes)
    return isinstance(window, int) and window >= MANY_READS * math.prod(axis.stride for axis in axes)


def _with_fourth_channel(x: Tensor, must_be_zero: bool) -> Tensor:
    """`x` with the channels of a pixel side by side in memory. The new one is zero, or else finite."""
    shape = (x.shape[0], 4, *x.shape[2:])

    def packed(source: Tensor) -> Tensor:
        return build(shape, lambda *index: padded_at(source, index)).materialized(0, *range(2, x.rank), 1)

    codes = _codes(x)
    if codes is None:
        return packed(x)
    packed_codes = packed(codes)

    def element(n: Size, channel: Size, *place: Size) -> Expr:
        def read(operand: Tensor, index: Index) -> Expr:
            return packed_codes.at(n, channel, *place) if operand is codes else operand.at(*index)

        assert isinstance(x, Map)
        value = x.inlined((n, sym.min(channel, 2), *place), read)
        return expr.branch(channel < 3, value, expr.const(0, x.dtype)) if must_be_zero else value

    return build(shape, element)


def _codes(x: Tensor) -> Tensor | None:
    """The bytes of which `x` is the dequantized form, if it is."""
    if not isinstance(x, Map) or not all(part.op in _AFFINE for part in x.parts):
        return None
    if any(read.sizes != variables(x.shape) for read in x.reads):
        return None
    return next((y for y in x.operands if y.dtype in (DType.int8, DType.uint8) and y.shape == x.shape), None)


def transposed_filters(weight: Tensor, groups: int) -> Tensor:
    """The weight of a transposed convolution, with a filter in each row."""
    grouped = weight.reshape(groups, -1, *weight.shape[1:]).transpose(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])


def _packed(weight: Tensor, *order: int) -> Tensor:
    """A weight is laid out for its kernel once, at load, before it is converted or dequantized."""
    if isinstance(weight, Constant):
        return weight.materialized(*order)
    if not isinstance(weight, Map) or not weight.reads:
        return weight
    stored = min(weight.reads, key=lambda read: read.dtype.itemsize)
    if stored.sizes != variables(weight.shape) or stored.detail.shape != weight.shape:
        return weight
    return weight.with_operands(lambda x: _packed(x, *order) if x is stored.detail else x)


def per_channel(values: Tensor, rank: int) -> Tensor:
    """A vector shaped to broadcast along dimension 1 of a tensor of `rank`."""
    return values.reshape(values.numel, *[1] * (rank - 2))


@lowers("aten.convolution.default")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[Size],
    dilation: list[int],
    transposed: bool,
    output_padding: list[Size],
    groups: int,
) -> Tensor:
    axes = axes_of(x, weight, stride, padding, dilation, transposed, output_padding)
    weight = transposed_filters(weight, groups) if transposed else weight
    result = convolve(x, weight.to(x.dtype), axes, groups)
    return (result if bias is None else result + per_channel(bias, x.rank)).to(x.dtype)
