"""Elementwise arithmetic and conversions."""

import functools
import math

from etwgpu.errors import Unsupported
from etwgpu.ir import expr
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Number, select
from etwgpu.ir.promotion import BOOL, F32, I32, kind
from etwgpu.ir.tensor import Tensor
from etwgpu.ops.registry import elementwise, lowers


def overloads(*ops: str) -> list[str]:
    return [f"aten.{op}.{overload}" for op in ops for overload in ("Tensor", "Scalar")]


def library(name: str, x: Expr) -> Expr:
    if kind(x.dtype) > 2:
        raise Unsupported("complex numbers have only arithmetic, abs, exp and FFTs")
    return x.call(name)


@lowers("aten._to_copy.default", "dim_order_ops._to_dim_order_copy.default")
def to_copy(x: Tensor, *, dtype: DType | None = None) -> Tensor:
    return x.to(dtype or x.dtype)


@elementwise(*overloads("add"))
def add(x: Expr, other: Expr, alpha: Number = 1) -> Expr:
    return x + (other if alpha == 1 else other * alpha)


@elementwise(*overloads("sub"))
def sub(x: Expr, other: Expr, alpha: Number = 1) -> Expr:
    return x - (other if alpha == 1 else other * alpha)


@elementwise(*overloads("rsub"))
def rsub(x: Expr, other: Expr, alpha: Number = 1) -> Expr:
    return sub(other, x, alpha)


@elementwise(*overloads("mul"))
def mul(x: Expr, other: Expr) -> Expr:
    return x * other


@elementwise("aten.neg.default")
def neg(x: Expr) -> Expr:
    return -x


@elementwise(*overloads("div"), floats=True)
def divide(x: Expr, other: Expr) -> Expr:
    if x.dtype is not F32:
        return x / other
    if other.op == "const" and abs(math.frexp(other.detail)[0]) == 0.5 and 1e-30 < abs(other.detail) < 1e30:
        return x * (1 / float(other.detail))
    return x.call("quotient", other)


@elementwise("aten.reciprocal.default", floats=True)
def reciprocal(x: Expr) -> Expr:
    return divide(expr.const(1, x.dtype), x)


def _divisor(x: Expr) -> Expr:
    """As in eager, an integer zero is an error."""
    if kind(x.dtype) > 1 or (x.op == "const" and x.detail):
        return x
    return expr.after(expr.checked(x.eq(0), 1, "an integer was divided by zero"), x)


@elementwise(*overloads("fmod"))
def fmod(x: Expr, other: Expr) -> Expr:
    return x.call("fmod", _divisor(other))


def _signs_differ(rest: Expr, divisor: Expr) -> Expr:
    return ~rest.eq(0) & ((rest < 0) ^ (divisor < 0))


@elementwise(*overloads("remainder"), "aten.remainder.Scalar_Tensor")
def remainder(x: Expr, other: Expr) -> Expr:
    rest = fmod(x, other)
    return select(_signs_differ(rest, other), rest + other, rest)


@elementwise("aten.floor_divide.default", "aten.floor_divide.Scalar")
def floor_divide(x: Expr, other: Expr) -> Expr:
    rest = fmod(x, other)
    lower = _signs_differ(rest, other).to(x.dtype)
    if kind(x.dtype) < 2:
        return x.call("quotient", other) - lower
    # Flooring the rounded quotient would be one too high where that rounds up to a whole number.
    whole = ((x - rest).call("quotient", other) - lower).call("round")
    return select(other.eq(0), x.call("quotient", other), whole)


@elementwise()
def _truncated(x: Expr, other: Expr) -> Expr:
    return rounded("trunc", x.call("quotient", _divisor(other)))


@lowers("aten.div.Tensor_mode", "aten.div.Scalar_mode")
def divide_rounded(x: Tensor, other: Tensor | Number, *, rounding_mode: str | None = None) -> Tensor:
    formula = {None: divide, "floor": floor_divide, "trunc": _truncated}[rounding_mode]
    return formula.lowering(x, other)


@elementwise("aten.pow.Tensor_Scalar", "aten.pow.Tensor_Tensor", "aten.pow.Scalar")
def power(x: Expr, exponent: Expr) -> Expr:
    fixed = exponent.detail if exponent.op == "const" else None
    if fixed in (1, 2, 3):
        return functools.reduce(mul, [x] * int(fixed))
    if x.dtype is F32 and fixed in (0.5, -0.5):
        return x.call("sqrt" if fixed > 0 else "rsqrt")
    if x.dtype is F32 and fixed in (-1, -2):
        return reciprocal(power(x, expr.const(-fixed, F32)))
    if kind(x.dtype) > 2:
        raise Unsupported("a complex number can only be squared or cubed")
    return (x.to(I32) if x.dtype is BOOL else x).call("pow", exponent)


@lowers("aten.abs.default")
def absolute(x: Tensor) -> Tensor:
    if kind(x.dtype) > 2:
        return x.to(F32).call("hypot", x.call("imag").to(F32))
    return x if x.dtype is BOOL else x.call("abs").to(x.dtype)


@elementwise("aten.sign.default")
def sign(x: Expr) -> Expr:
    return (x > 0).to(I32) - (x < 0).to(I32)


def rounded(name: str, x: Expr) -> Expr:
    return library(name, x) if kind(x.dtype) > 1 else x


for _name in ("floor", "ceil", "trunc", "round"):
    elementwise(f"aten.{_name}.default")(functools.partial(rounded, _name))

for _name in (
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc", "sigmoid"),
):
    elementwise(f"aten.{_name}.default", floats=True)(functools.partial(library, _name))


@elementwise("aten.round.decimals")
def round_to_decimals(x: Expr, *, decimals: int) -> Expr:
    scale = expr.const(10.0 ** abs(decimals), F32)
    if decimals < 0:
        return divide(x, scale).call("round") * scale
    return divide((x * scale).call("round"), scale)


@elementwise("aten.exp.default", floats=True)
def exp(x: Expr) -> Expr:
    if x.dtype is F32:
        return x.call("exp")
    angle = x.call("imag").to(F32)
    return angle.call("cos").to(x.dtype).call("complex", angle.call("sin")) * x.to(F32).call("exp")


@elementwise("aten.atan2.default", floats=True)
def atan2(y: Expr, x: Expr) -> Expr:
    return y.call("atan2", x)


@elementwise("aten.hypot.default", floats=True)
def hypot(x: Expr, other: Expr) -> Expr:
    return x.call("hypot", other)


@elementwise(*overloads("copysign"), floats=True, whole=True)
def copysign(x: Expr, other: Expr) -> Expr:
    return x.call("copysign", other)


@elementwise("aten.maximum.default")
def maximum(x: Expr, other: Expr) -> Expr:
    return x.call("max", other)


@elementwise("aten.minimum.default")
def minimum(x: Expr, other: Expr) -> Expr:
    return x.call("min", other)


@elementwise("aten.clamp.default", "aten.clamp.Tensor")
def clamp(x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else x.call("max", min)
    return x if max is None else x.call("min", max)


@lowers("aten.complex.default")
def from_parts(real: Tensor, imag: Tensor) -> Tensor:
    return real.to(DType.complex64).call("complex", imag.to(DType.complex64))


@lowers("aten._conj_physical.default", "aten._conj.default", "aten._conj_copy.default")
def conjugate(z: Tensor) -> Tensor:
    return z.call("complex", -z.call("imag")) if kind(z.dtype) > 2 else z
