"""Comparisons, logical and bitwise ops, and choices by a mask."""

import math
from collections.abc import Callable
from functools import partial

from etwgpu.errors import Unsupported
from etwgpu.ir import expr
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Number
from etwgpu.ir.promotion import BOOL, F32, I32, kind
from etwgpu.ir.tensor import Tensor, pointwise, promoted
from etwgpu.ops.aten.arithmetic import overloads
from etwgpu.ops.registry import elementwise, lowers

_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "eq": lambda a, b: a.eq(b),
    "ne": lambda a, b: ~a.eq(b),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
}


def compare(name: str, x: Tensor, other: Tensor | Number) -> Tensor:
    # Unlike in arithmetic, a plain number is rounded to a narrow type first.
    dtype = promoted(x, other)
    return pointwise(lambda a, b: _COMPARISONS[name](expr.of(a, dtype), expr.of(b, dtype)), x, other)


def logical(op: str, *operands: Tensor) -> Tensor:
    return pointwise(lambda *values: expr.apply(op, *(value.to(BOOL) for value in values)), *operands)


def bitwise(op: str, x: Expr, other: Expr) -> Expr:
    if kind(x.dtype) > 1:
        raise Unsupported(f"{x.dtype} has no bitwise ops")
    return x.call(op, other)


for _name in _COMPARISONS:
    lowers(*overloads(_name))(partial(compare, _name))
for _name in ("and", "or", "xor", "not"):
    lowers(f"aten.logical_{_name}.default")(partial(logical, _name))
for _name in ("and", "or", "xor"):
    _names = (*overloads(f"bitwise_{_name}"), f"aten.bitwise_{_name}.Scalar_Tensor")
    elementwise(*_names)(partial(bitwise, _name))
for _name, _side in (("shl", "left"), ("shr", "right")):
    _names = tuple(f"aten.bitwise_{_side}_shift.{o}" for o in ("Tensor", "Tensor_Scalar", "Scalar_Tensor"))
    elementwise(*_names, *overloads(f"__{_side[0]}shift__"))(partial(bitwise, _name))


@elementwise("aten.bitwise_not.default")
def bitwise_not(x: Expr) -> Expr:
    return ~x


@elementwise("aten.isnan.default", result=BOOL)
def isnan(x: Expr) -> Expr:
    return x.call("isnan")


@elementwise("aten.isinf.default", result=BOOL)
def isinf(x: Expr) -> Expr:
    if kind(x.dtype) > 2:
        return isinf(x.to(F32)) | isinf(x.call("imag").to(F32))
    return x.call("abs").eq(math.inf) if x.dtype is F32 else expr.const(False, BOOL)


@elementwise("aten.signbit.default", result=BOOL)
def signbit(x: Expr) -> Expr:
    return (x.bitcast(I32) if x.dtype is F32 else x) < 0


def _choose(dtype: DType, condition: Tensor, a: Tensor | Number, b: Tensor | Number) -> Tensor:
    return pointwise(lambda c, a, b: expr.select(c, expr.of(a, dtype), expr.of(b, dtype)), condition, a, b)


@lowers("aten.where.self")
def where(condition: Tensor, x: Tensor | Number, other: Tensor | Number) -> Tensor:
    return _choose(promoted(x, other), condition, x, other)


@lowers(*overloads("masked_fill"))
def masked_fill(x: Tensor, mask: Tensor, value: Tensor | Number) -> Tensor:
    return _choose(x.dtype, mask, value, x)
