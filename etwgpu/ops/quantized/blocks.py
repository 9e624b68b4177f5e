"""Weights in blocks that share a scale, as in GGUF. docs/format.md has the layout of their planes."""

from collections.abc import Sequence

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.promotion import F32, I32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build
from etwgpu.ops.registry import lowers

# By the bits of a code: those in its low plane and in its high plane.
PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}


@lowers("etwgpu.dequantize_blocks.default")
def dequantize_blocks(
    low: Tensor,
    high: Tensor | None,
    scales: Tensor,
    subscales: Tensor | None,
    bits: int,
    zero: int = 0,
    levels: Sequence[int] | None = None,
) -> Tensor:
    """Limit: only in files. A weight is `(code - zero) * scale + offset`, or `levels[code] * scale`."""
    if bits not in PLANES or (high is None) != (PLANES[bits][1] == 0):
        raise Unsupported(f"codes of {bits} bits do not have these planes")
    if levels is not None and (bits != 4 or len(levels) != 16):
        raise Unsupported("a table has 16 levels, for codes of 4 bits")
    length = low.shape[-1] * (8 * low.dtype.itemsize // PLANES[bits][0])
    for table in (scales, subscales):
        if table is not None:
            fits = sym.eq(length % table.shape[-2], 0)
            shapes.require(fits, "{} weights do not divide into {} blocks", length, table.shape[-2])

    def element(*index: Size) -> Expr:
        row, k = index[:-1], index[-1]
        code = low.at(*index) if bits == 8 else _code(low, high, bits, row, k)
        factor = code.to(F32) - zero if levels is None else _level(code, levels)
        scale, *offset = _factors(scales, subscales, row, k, length)
        return factor * scale + offset[0] if offset else factor * scale

    return build((*low.shape[:-1], length), element)


def _code(low: Tensor, high: Tensor | None, bits: int, row: Index, k: Size) -> Expr:
    """Four neighbouring codes lie in the four bytes of a word, so one operation joins the planes of all."""
    low_bits, high_bits = PLANES[bits]

    def place(plane: Tensor, width: int) -> tuple[Expr, Size]:
        return plane.at(*row, k // (32 // width)), k // 4 % (8 // width) * width

    def quad(plane: Tensor, width: int) -> Expr:
        word, shift = place(plane, width)
        mask: int = 0x01010101 * (2**width - 1)
        return word >> expr.of(shift, I32) & mask

    if high is None:
        word, shift = place(low, low_bits)
        return _field(word, 8 * (k % 4) + shift, low_bits)
    return _field(quad(low, low_bits) | quad(high, high_bits) << low_bits, 8 * (k % 4), 8)


def _field(word: Expr, shift: Size | Expr, width: int) -> Expr:
    return word.call("field", expr.of(shift, I32), width)


def _level(code: Expr, levels: Sequence[int]) -> Expr:
    """The table is four words in registers, of a byte for each level."""
    a, b, c, d = (
        expr.const(
            sum((level + 128) % 256 << 8 * n for n, level in enumerate(levels[first : first + 4])), I32
        )
        for first in range(0, 16, 4)
    )
    word = expr.select(code < 8, expr.select(code < 4, a, b), expr.select(code < 12, c, d))
    return _field(word, (code & 3) * 8, 8).to(F32) - 128


def _factors(scales: Tensor, subscales: Tensor | None, row: Index, k: Size, length: Size) -> list[Expr]:
    """The scale, and the offset if there is one."""

    def of_block(table: Tensor) -> list[Expr]:
        return [table.at(*row, k // (length // table.shape[-2]), n) for n in range(int(table.shape[-1]))]

    coarse = [_power_of_two(x) if x.dtype is DType.uint8 else x.to(F32) for x in of_block(scales)]
    if subscales is None:
        return coarse
    fine = of_block(subscales)
    if len(fine) < len(coarse):
        fine = [fine[0] & 15, fine[0] >> 4]
    return [a * b.to(F32) for a, b in zip(coarse, fine, strict=True)]


def _power_of_two(exponent: Expr) -> Expr:
    """Two to the power of `exponent - 128`, or zero where that is no normal number."""
    return ((exponent.call("max", 1) - 1) << 23).bitcast(F32)
