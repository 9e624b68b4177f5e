"""Dot products with a run of weights, at about three instructions for a quantized one.

A weight arrives as an expression. Where that is `(code - zero) * scale + offset`, the scale and the offset
move out of the sum, and the code becomes a float without a conversion, which runs at a quarter of the
usual rate.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import UNPACKING, Expr
from etwgpu.ir.promotion import F32, kind
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.scalars import variable


class Weight(NamedTuple):
    """It stands for `value * scale + offset`."""

    value: Expr
    scale: Expr | None = None
    offset: Expr | None = None

    def whole(self) -> Expr:
        scaled = self.value if self.scale is None else self.value * self.scale
        return scaled if self.offset is None else scaled + self.offset


def bits(weight: Expr) -> int:
    """What a weight takes in memory, apart from its scale."""
    widths = []
    seen = {weight}
    pending = [weight]
    while pending:
        part = pending.pop()
        if part.op in UNPACKING:
            return 4
        if part.op == "load":
            widths.append(8 * part.dtype.itemsize)
        # The indices of a gather are no part of the weight.
        fresh = set(part.args[1:] if part.op == "after" else part.args) - seen
        seen |= fresh
        pending += fresh
    return min(widths, default=32)


def prepared(code: Code, weights: Sequence[Expr]) -> list[Weight]:
    """Starts the loads of `weights`, and gives the rest of their arithmetic in its cheapest form."""
    result: list[Weight] = []
    for weight in weights:
        value = weight
        scale = None
        offset = None
        product = _unrounded(code, weight)
        if product.op == "add" and product.args[0].op == "mul" and bits(product.args[0].args[0]) == 4:
            product, offset = product.args
            code.value(offset)
        if product.op == "mul" and product.dtype is F32:
            value, scale = product.args
            code.value(scale)
        result.append(Weight(_converted(code, value), scale, offset))
    return result


def expanded(code: Code, weights: Sequence[Expr]) -> list[Expr]:
    """Their values, not yet rounded to their own type."""
    return [weight.whole() for weight in prepared(code, weights)]


def accumulate(total: Expr, row: Sequence[Expr], weights: Sequence[Weight]) -> Expr:
    for (scale, offset), group in itertools.groupby(zip(row, weights), key=lambda pair: pair[1][1:]):
        pairs = list(group)
        if offset is not None:
            # Every column of a thread shares this sum.
            total = _multiply_add(functools.reduce(operator.add, (a for a, _ in pairs)), offset, total)
        partial = total if scale is None else None
        for a, weight in pairs:
            partial = _multiply_add(a, weight.value.to(total.dtype), partial)
        assert partial is not None
        total = partial if scale is None else _multiply_add(partial, scale, total)
    return total


def _multiply_add(a: Expr, b: Expr, total: Expr | None) -> Expr:
    if total is None:
        return a * b
    return a.call("fma", b, total) if total.dtype is F32 else total + a * b


def _checks_made(code: Code, value: Expr) -> Expr:
    """Makes the checks of a gather's indices, and gives the value behind them."""
    while value.op == "after":
        code.value(value.args[0])
        value = value.args[1]
    return value


def _unrounded(code: Code, value: Expr) -> Expr:
    value = _checks_made(code, value)
    while value.op == "cast" and kind(value.dtype) == kind(value.args[0].dtype) == 2:
        value = _checks_made(code, value.args[0])
    return value


def _converted(code: Code, value: Expr) -> Expr:
    value = _checks_made(code, value)
    if value.op == "sub" and value.dtype is F32:
        if _is_field(value.args[0]) and value.args[1].op == "const" and value.args[1].detail.is_integer():
            return _converted_field(code, value.args[0], int(value.args[1].detail))
        return _converted(code, value.args[0]) - value.args[1]
    if _is_field(value):
        return _converted_field(code, value, 0)
    if value.op != "cast" or kind(value.dtype) != 2:
        return value
    source = _checks_made(code, value.args[0])
    if source.op == "nibble" and source.args[1].op == "const":
        return _field(code, code.let(f"u32({code.value(source.args[0])})"), source.args[1].detail, 4, 8)
    is_byte = source.op == "load" and source.dtype in (DType.int8, DType.uint8)
    if is_byte and (found := code.words(source.detail, source.sizes[0])):
        word, offset = found
        bias = 128 if source.dtype is DType.int8 else 0
        return _field(code, f"({word} ^ {0x01010101 * bias:#x}u)", 8 * offset, 8, bias)
    return value


def _is_field(value: Expr) -> bool:
    """Whether it is a fixed field of a word, as a float."""
    return value.op == "cast" and value.args[0].op == "field" and value.args[0].args[1].op == "const"


def _converted_field(code: Code, value: Expr, zero: int) -> Expr:
    word, shift, width = value.args[0].args
    return _field(code, code.let(f"u32({code.value(word)})"), shift.detail, width.detail, zero)


def _field(code: Code, word: str, shift: int, width: int, bias: int) -> Expr:
    """Some bits of `word`, less `bias`. They become the low digits of a float, whole by its exponent."""
    if shift >= 16:
        word = f"({word} >> 16u)"
        shift -= 16
    # Hidden from the compiler, the exponent stays in a register, and masking and merging are one instruction.
    exponent = code.let(f"{(150 - shift) << 23:#x}u * unit")
    digits = f"bitcast<f32>(({word} & {((1 << width) - 1) << shift:#x}u) | {exponent})"
    return variable(f"({digits} - {2 ** (23 - shift) + bias}f)", F32)
