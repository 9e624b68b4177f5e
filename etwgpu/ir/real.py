"""Float64 arithmetic on sizes, as in `int(width * 0.7)`, which the host works out as Python would.

A formula is postfix text. `$n` is argument `n`, a word in `UNARY` or `BINARY` takes its operands from
the stack, and any other word is a float. The result is a whole number: the last word rounds, compares,
or gives the `bits` of the nearest float32 as an int32. One that is not finite counts as zero, and
one beyond int64 is clamped.
"""

import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import TypeAlias

Interval: TypeAlias = tuple[float, float]

_LIMIT = 2**63 - 1
_ANYTHING: Interval = (-math.inf, math.inf)


def _float32_bits(x: float) -> float:
    try:
        packed = struct.pack("<f", x)
    except OverflowError:
        packed = struct.pack("<f", math.copysign(math.inf, x))
    return int.from_bytes(packed, "little", signed=True)


UNARY: dict[str, Callable[[float], float]] = {
    "neg": operator.neg,
    "abs": abs,
    "sqrt": math.sqrt,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    # Halves go to the even neighbour.
    "round": round,
    "bits": _float32_bits,
}
BINARY: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": math.pow,
    "min": min,
    "max": max,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
}


def evaluate(formula: str, args: Sequence[int]) -> int:
    stack: list[float] = []
    for word in formula.split():
        if word in UNARY or word in BINARY:
            count = 1 if word in UNARY else 2
            stack[-count:] = [_apply(word, *stack[-count:])]
        elif word.startswith("$"):
            stack.append(_as_float(args[int(word[1:])]))
        else:
            stack.append(float(word))
    (result,) = stack
    return _clamped(result) if math.isfinite(result) else 0


def bounds(formula: str, args: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """The least and the greatest result for arguments in these ranges."""
    stack: list[Interval] = []
    for word in formula.split():
        if word in UNARY or word in BINARY:
            count = 1 if word in UNARY else 2
            stack[-count:] = [_interval(word, *stack[-count:])]
        elif word.startswith("$"):
            low, high = args[int(word[1:])]
            stack.append((_as_float(low), _as_float(high)))
        else:
            stack.append((float(word), float(word)))
    ((least, most),) = stack
    return _clamped(least), _clamped(most)


def _as_float(whole: int) -> float:
    return float(whole) if whole.bit_length() < 1024 else math.copysign(math.inf, 1 if whole > 0 else -1)


def _clamped(x: float) -> int:
    return int(min(max(x, -_LIMIT), _LIMIT))


def _apply(word: str, *operands: float) -> float:
    try:
        return float(UNARY[word](*operands) if word in UNARY else BINARY[word](*operands))
    except (ArithmeticError, ValueError):
        return math.nan


def _interval(word: str, *operands: Interval) -> Interval:
    if word in ("lt", "le", "eq"):
        return 0, 1
    if word == "bits":
        return -(2**31), 2**31 - 1
    divides_by_zero = word == "div" and operands[1][0] <= 0 <= operands[1][1]
    if divides_by_zero or (word == "pow" and operands[0][0] < 0):
        return _ANYTHING
    # Otherwise the result is monotonic in each operand, rounding included.
    corners = [_apply(word, *corner) for corner in itertools.product(*operands)]
    if not all(map(math.isfinite, [*corners, *itertools.chain(*operands)])):
        return _ANYTHING
    if word == "abs" and operands[0][0] < 0 < operands[0][1]:
        return 0, max(corners)
    if word == "pow":
        # A library's `pow` may be off in its last digit.
        return min(corners) * (1 - 1e-12), max(corners) * (1 + 1e-12)
    return min(corners), max(corners)
