"""Dot products with a run of weights, at about three instructions for a quantized one.

A weight arrives as an expression. Where that is `(code - zero) * scale`, the scale moves out of the
sum, and the code becomes a float without a conversion, which runs at a quarter of the usual rate.
"""

import itertools
from collections.abc import Sequence

from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import F32, kind
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.scalars import variable

# A weight's value without its scale, and that scale.
Weight = tuple[Expr, Expr | None]


def bits(weight: Expr) -> int:
    """What a weight takes in memory, apart from its scale."""
    widths = []
    seen = {weight}
    pending = [weight]
    while pending:
        part = pending.pop()
        if part.op == "nibble":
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
        product = _unrounded(code, weight)
        if product.op == "mul" and product.dtype is F32:
            value, scale = product.args
            code.value(scale)
        result.append((_converted(code, value), scale))
    return result


def expanded(code: Code, weights: Sequence[Expr]) -> list[Expr]:
    """Their values, not yet rounded to their own type."""
    return [value if scale is None else value * scale for value, scale in prepared(code, weights)]


def accumulate(total: Expr, row: Sequence[Expr], weights: Sequence[Weight]) -> Expr:
    for scale, group in itertools.groupby(zip(row, weights), key=lambda pair: pair[1][1]):
        partial = total if scale is None else None
        for a, (b, _) in group:
            partial = _multiply_add(a, b.to(total.dtype), partial)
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
        return _converted(code, value.args[0]) - value.args[1]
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


def _field(code: Code, word: str, shift: int, width: int, bias: int) -> Expr:
    """Some bits of `word`, less `bias`. They become the low digits of a float, whole by its exponent."""
    if shift >= 16:
        word = f"({word} >> 16u)"
        shift -= 16
    # Hidden from the compiler, the exponent stays in a register, and masking and merging are one instruction.
    exponent = code.let(f"{(150 - shift) << 23:#x}u * unit")
    digits = f"bitcast<f32>(({word} & {((1 << width) - 1) << shift:#x}u) | {exponent})"
    return variable(f"({digits} - {2 ** (23 - shift) + bias}f)", F32)
