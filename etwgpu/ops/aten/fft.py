"""Fourier transforms, as products with small matrices of roots of unity."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import BOOL, F32, I64
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, full, where
from etwgpu.ops.aten.views import cat, select, stack
from etwgpu.ops.blocks.reduce import matmul
from etwgpu.ops.registry import lowers

C64 = DType.complex64
# Up to this length one matrix product beats two smaller ones.
MAX_DIRECT = 512
# The sides of the grid that a padded convolution is folded into. The last holds 2 ** 31 elements.
RADICES = (8, 16, 32, 64, 128, 256, 512, 1024)
MAX_FIXED_RADIX = 64

# The real and the imaginary part; None stands for zeros.
Parts: TypeAlias = tuple[Tensor, Tensor | None]
Complex: TypeAlias = tuple[Tensor, Tensor]


def _parts(z: Tensor) -> Complex:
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


def _roots(rows: Size, columns: Size, length: Size, sign: int) -> Complex:
    """`exp(sign * 2 pi i * row * column / length)`."""

    def angle(row: Size, column: Size) -> Expr:
        turn = sym.mod(row * column + length // 2, length) - length // 2
        return expr.of(turn, F32) / length * (sign * 2 * math.pi)

    angles = build((rows, columns), angle)
    return angles.call("cos"), angles.call("sin")


def _times(z: Parts, w: Complex) -> Complex:
    (real, imag), (cos, sin) = z, w
    if imag is None:
        return real * cos, real * sin
    return real * cos - imag * sin, real * sin + imag * cos


def _transform(z: Parts, sign: int, keep: Size) -> Complex:
    """The first `keep` frequencies along the last dimension."""
    length = z[0].shape[-1]
    if sym.high(length) <= MAX_DIRECT:
        return _direct(z, sign, keep)
    factors = _factors(length) if isinstance(length, int) else [length]
    if len(factors) == 1:
        return _bluestein(z, sign, keep)
    real, imag = _cooley_tukey(z, sign, factors, _transform)
    return real.narrow(-1, 0, keep), imag.narrow(-1, 0, keep)


def _factors(length: int) -> list[Size]:
    """The two most equal factors, or a prime itself."""
    first = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    return [length] if first == 1 else [first, length // first]


def _direct(z: Parts, sign: int, keep: Size) -> Complex:
    """One product with the matrix of roots, which has `length * keep` entries."""
    real, imag = z
    length = real.shape[-1]
    cos, sin = _roots(length, keep, length, sign)
    if imag is None:
        signal, matrix = real, cat([cos, sin], 1)
    else:
        signal, matrix = cat([real, imag], -1), cat([cat([cos, sin], 1), cat([-sin, cos], 1)])
    both = matmul(signal.unsqueeze(0), matrix.materialized()).without(0)
    return both.narrow(-1, 0, keep), both.narrow(-1, keep, keep)


def _cooley_tukey(
    z: Parts, sign: int, factors: Sequence[Size], transform: Callable[[Parts, int, Size], Complex]
) -> Complex:
    """Transforms the columns of a grid, turns each entry, then transforms the rows.

    The length is the product of `factors`, and `transform` does one of them.
    """
    first, *others = factors
    if not others:
        return transform(z, sign, first)
    *batch, length = z[0].shape
    rest = sym.product(others)

    def columns(x: Tensor) -> Tensor:
        return x.reshape(*batch, first, rest).transpose()

    spectra = transform((columns(z[0]), None if z[1] is None else columns(z[1])), sign, first)
    real, imag = _times(spectra, _roots(rest, first, length, sign))
    real, imag = _cooley_tukey((real.transpose(), imag.transpose()), sign, others, transform)
    return real.transpose().reshape(*batch, length), imag.transpose().reshape(*batch, length)


def _bluestein(z: Parts, sign: int, keep: Size) -> Complex:
    """A transform of any length as a convolution, which may be padded to a length with small factors.

    Since `2 j k = j ** 2 + k ** 2 - (k - j) ** 2`, it is a product with a chirp, a convolution with the
    conjugate chirp, and a product with the chirp again.
    """
    length = z[0].shape[-1]
    factors = _padded_factors(length + keep - 1)
    padded = sym.product(factors)
    cos, sin = _chirp(length, sign)

    def zero_padded(x: Tensor) -> Tensor:
        return build((*x.shape[:-1], padded), lambda *i: expr.branch(i[-1] < length, x.at(*i), 0.0))

    def wrapped(x: Tensor) -> Tensor:
        """The lags `k - j`, with the negative ones at the end."""

        def element(i: Size) -> Expr:
            lag = sym.where(i < keep, i, padded - i)
            return expr.branch(lag < length, x.at(lag), 0.0) / padded

        return build([padded], element)

    real, imag = _times(z, (cos, sin))
    signal = _cooley_tukey((zero_padded(real), zero_padded(imag)), -1, factors, _direct)
    response = _cooley_tukey((wrapped(cos), wrapped(-sin)), -1, factors, _direct)
    real, imag = _cooley_tukey(_times(signal, response), 1, factors, _direct)
    convolved = real.narrow(-1, 0, keep), imag.narrow(-1, 0, keep)
    return _times(convolved, (cos.narrow(0, 0, keep), sin.narrow(0, 0, keep)))


def _padded_factors(least: Size) -> list[Size]:
    """Three factors near the cube root, whose product is `least` or a little more.

    Their number is fixed, so the same kernels follow a dynamic length.
    """
    # Under a modest bound one radix serves all lengths, which spares the kernels their divisions.
    deciding = sym.high(least) if sym.high(least) <= 2 * MAX_FIXED_RADIX**3 else least
    radix: Size = RADICES[-1]
    for smaller in reversed(RADICES[:-1]):
        radix = sym.where(deciding <= 2 * smaller**3, smaller, radix)
    return [radix, radix, sym.ceil_div(least, radix * radix)]


def _chirp(length: Size, sign: int) -> Complex:
    """`exp(sign * pi i * j ** 2 / length)`. The square needs 64 bits, and is reduced before it is rounded."""

    def angle(j: Size) -> Expr:
        wide = expr.of(j, I64)
        turn = (wide * wide + length).call("fmod", 2 * length) - length
        return turn.to(F32) / length * (sign * math.pi)

    angles = build([length], angle).materialized()
    return angles.call("cos"), angles.call("sin")


def _along(parts: Parts, dims: list[int], sign: int, keep: Size | None = None) -> Parts:
    real, imag = parts
    for dim in dims:
        lines = real.movedim(dim, -1), None if imag is None else imag.movedim(dim, -1)
        spectra = _transform(lines, sign, real.shape[dim] if keep is None else keep)
        real, imag = (x.movedim(-1, dim) for x in spectra)
    return real, imag


def _normalized(x: Tensor, sizes: list[Size], normalization: int) -> Tensor:
    count = full((), sym.product(sizes), F32)
    return x * (count.call("rsqrt") if normalization == 1 else 1 / count) if normalization else x


@lowers("aten._fft_c2c.default")
def fft_c2c(z: Tensor, dim: list[int], normalization: int, forward: bool) -> Tensor:
    result = _joined(*_along(_parts(z), dim, -1 if forward else 1))
    return _normalized(result, [z.shape[d] for d in dim], normalization)


@lowers("aten._fft_r2c.default")
def fft_r2c(x: Tensor, dim: list[int], normalization: int, onesided: bool) -> Tensor:
    half = _along((x.to(F32), None), dim[-1:], -1, x.shape[dim[-1]] // 2 + 1 if onesided else None)
    return _normalized(_joined(*_along(half, dim[:-1], -1)), [x.shape[d] for d in dim], normalization)


@lowers("aten._fft_c2r.default")
def fft_c2r(z: Tensor, dim: list[int], normalization: int, last_dim_size: Size) -> Tensor:
    last, length = dim[-1], last_dim_size
    shapes.require(
        z.shape[last] > length // 2, "{} frequencies are too few for length {}", z.shape[last], length
    )
    half = _joined(*_along(_parts(z), dim[:-1], 1)).movedim(last, -1)
    # The missing frequencies are the conjugates of their mirror images.
    real, imag = _parts(half.reindex(-1, length, lambda k: sym.min(k, length - k)))
    imag = where(build([length], lambda k: expr.of(2 * k > length, BOOL)), -imag, imag)
    signal = _transform((real, imag), 1, length)[0].movedim(-1, last)
    return _normalized(signal, [signal.shape[d] for d in dim], normalization)
