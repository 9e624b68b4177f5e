"""Fourier transforms, as products with small matrices of roots of unity."""

import math
from typing import TypeAlias

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import BOOL, F32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, full, where
from etwgpu.ops.aten.views import cat, select, stack
from etwgpu.ops.blocks.reduce import matmul
from etwgpu.ops.registry import lowers

C64 = DType.complex64
# Up to this length one matrix product beats two smaller ones.
MAX_DIRECT = 512
# Above this length, the product of two positions overflows 32 bits.
MAX_FACTOR = 46340

# The real and the imaginary part; None stands for zeros.
Parts: TypeAlias = tuple[Tensor, Tensor | None]


def _parts(z: Tensor) -> tuple[Tensor, Tensor]:
    return z.to(F32), z.call("imag").to(F32)


def _joined(real: Tensor, imag: Tensor | None) -> Tensor:
    return real.to(C64) if imag is None else real.to(C64).call("complex", imag.to(C64))


@lowers("aten.view_as_real_copy.default")
def view_as_real(z: Tensor) -> Tensor:
    return stack(_parts(z), -1)


@lowers("aten.view_as_complex_copy.default")
def view_as_complex(x: Tensor) -> Tensor:
    shapes.same(x.shape[-1], 2, "the last size and the two parts of a complex number")
    return _joined(select(x, -1, 0), select(x, -1, 1))


def _roots(rows: Size, columns: Size, length: Size, sign: int) -> tuple[Tensor, Tensor]:
    """`exp(sign * 2 pi i * row * column / length)`."""

    def angle(row: Size, column: Size) -> Expr:
        turn = sym.mod(row * column + length // 2, length) - length // 2
        return expr.of(turn, F32) / length * (sign * 2 * math.pi)

    angles = build((rows, columns), angle)
    return angles.call("cos"), angles.call("sin")


def _transform(real: Tensor, imag: Tensor | None, sign: int, keep: Size) -> tuple[Tensor, Tensor]:
    """The first `keep` frequencies along the last dimension."""
    *batch, length = real.shape
    factors = range(2, math.isqrt(length) + 1) if isinstance(length, int) and length > MAX_DIRECT else ()
    first = max((n for n in factors if length % n == 0), default=1)
    if first == 1:
        shapes.require(
            length <= MAX_FACTOR, "length {} needs fixed factors of at most {}", length, MAX_FACTOR
        )
        cos, sin = _roots(length, keep, length, sign)
        if imag is None:
            signal, matrix = real, cat([cos, sin], 1)
        else:
            signal, matrix = cat([real, imag], -1), cat([cat([cos, sin], 1), cat([-sin, cos], 1)])
        both = matmul(signal.unsqueeze(0), matrix.materialized()).without(0)
        return both.narrow(-1, 0, keep), both.narrow(-1, keep, keep)

    # Cooley and Tukey: transform the columns of a grid, turn each entry, then transform the rows.
    second = length // first
    imag = None if imag is None else imag.reshape(*batch, first, second).transpose()
    real, imag = _transform(real.reshape(*batch, first, second).transpose(), imag, sign, first)
    cos, sin = _roots(second, first, length, sign)
    turned = (real * cos - imag * sin).transpose(), (real * sin + imag * cos).transpose()
    real, imag = (x.transpose().reshape(*batch, length) for x in _transform(*turned, sign, second))
    return real.narrow(-1, 0, keep), imag.narrow(-1, 0, keep)


def _along(parts: Parts, dims: list[int], sign: int, keep: Size | None = None) -> Parts:
    real, imag = parts
    for dim in dims:
        lines = real.movedim(dim, -1), None if imag is None else imag.movedim(dim, -1)
        real, imag = (
            x.movedim(-1, dim) for x in _transform(*lines, sign, real.shape[dim] if keep is None else keep)
        )
    return real, imag


def _normalized(x: Tensor, sizes: list[Size], normalization: int) -> Tensor:
    count = full((), sym.product(sizes), F32)
    return x * (count.call("rsqrt") if normalization == 1 else 1 / count) if normalization else x


@lowers("aten._fft_c2c.default")
def fft_c2c(z: Tensor, dim: list[int], normalization: int, forward: bool) -> Tensor:
    """Limit: a dynamic length, or a prime factor of a fixed one, is at most 46,340."""
    result = _joined(*_along(_parts(z), dim, -1 if forward else 1))
    return _normalized(result, [z.shape[d] for d in dim], normalization)


@lowers("aten._fft_r2c.default")
def fft_r2c(x: Tensor, dim: list[int], normalization: int, onesided: bool) -> Tensor:
    """Limit: a dynamic length, or a prime factor of a fixed one, is at most 46,340."""
    half = _along((x.to(F32), None), dim[-1:], -1, x.shape[dim[-1]] // 2 + 1 if onesided else None)
    return _normalized(_joined(*_along(half, dim[:-1], -1)), [x.shape[d] for d in dim], normalization)


@lowers("aten._fft_c2r.default")
def fft_c2r(z: Tensor, dim: list[int], normalization: int, last_dim_size: Size) -> Tensor:
    """Limit: a dynamic length, or a prime factor of a fixed one, is at most 46,340."""
    last, length = dim[-1], last_dim_size
    shapes.require(
        z.shape[last] > length // 2, "{} frequencies are too few for length {}", z.shape[last], length
    )
    half = _joined(*_along(_parts(z), dim[:-1], 1)).movedim(last, -1)
    # The missing frequencies are the conjugates of their mirror images.
    real, imag = _parts(half.reindex(-1, length, lambda k: sym.min(k, length - k)))
    imag = where(build([length], lambda k: expr.of(2 * k > length, BOOL)), -imag, imag)
    signal = _transform(real, imag, 1, length)[0].movedim(-1, last)
    return _normalized(signal, [signal.shape[d] for d in dim], normalization)
