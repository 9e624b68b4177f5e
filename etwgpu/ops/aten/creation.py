"""Tensors made from numbers and sizes. They take no memory unless a kernel needs them there."""

import math
from functools import partial
from typing import Any, cast

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Number
from etwgpu.ir.promotion import F32, I64, kind
from etwgpu.ir.sym import Size, Sym
from etwgpu.ir.tensor import Tensor, build, full
from etwgpu.ops.registry import lowers


@lowers("aten.full.default")
def filled(size: list[Size], fill_value: Tensor | Number, *, dtype: DType | None = None) -> Tensor:
    dtype = dtype or expr.type_of(fill_value)
    if isinstance(fill_value, Tensor):
        return fill_value.to(dtype).expand(*size)
    return full(size, fill_value, dtype)


@lowers("aten.full_like.default", "aten.fill.Scalar", "aten.fill.Tensor", "aten.copy.default")
def filled_like(
    x: Tensor, fill_value: Tensor | Number, non_blocking: bool = False, *, dtype: DType | None = None
) -> Tensor:
    if isinstance(fill_value, Tensor):
        fill_value = fill_value.without(*range(fill_value.rank - x.rank))
    return filled(list(x.shape), fill_value, dtype=dtype or x.dtype)


@lowers("aten.scalar_tensor.default")
def scalar_tensor(value: Tensor | Number, *, dtype: DType | None = None) -> Tensor:
    return filled([], value, dtype=dtype or F32)


def constant(value: int, size: list[Size], *strides: Any, dtype: DType | None = None) -> Tensor:
    return full(size, value, dtype or F32)


_EMPTY = ("aten.empty.memory_format", "aten.empty_strided.default", "aten.empty_permuted.default")
lowers("aten.zeros.default", "dim_order_ops._empty_dim_order.default", *_EMPTY)(partial(constant, 0))
lowers("aten.ones.default")(partial(constant, 1))
lowers("aten.zeros_like.default", "aten.empty_like.default")(partial(filled_like, fill_value=0))
lowers("aten.ones_like.default")(partial(filled_like, fill_value=1))


@lowers("aten.arange.start_step", "aten.arange.start")
def arange(start: Number, end: Number, step: Number = 1, *, dtype: DType | None = None) -> Tensor:
    """Limit: where a bound is dynamic, all three must be whole numbers."""
    floats = [n for n in (start, end, step) if isinstance(n, float)]
    dtype = dtype or (F32 if floats else I64)
    first, last, stride = (
        int(n) if isinstance(n, float) and (kind(dtype) == 1 or n.is_integer()) else n
        for n in (start, end, step)
    )
    shapes.require(
        step != 0 if isinstance(step, float) else 1 - sym.eq(step, 0), "the step of a range is zero"
    )
    if not any(isinstance(n, float) for n in (first, last, stride)) and all(n.is_integer() for n in floats):
        length = -((cast(Size, first) - cast(Size, last)) // cast(Size, stride))
    elif isinstance(start, Sym) or isinstance(end, Sym) or isinstance(step, Sym):
        raise Unsupported("a range with a dynamic bound must have whole numbers")
    else:
        length = math.ceil((end - start) / step)

    def element(i: Size) -> Expr:
        if isinstance(first, float) or isinstance(stride, float):
            return expr.of(expr.of(i, F32) * stride + first, dtype)
        if max(map(sym.max_magnitude, (first, first + length * stride))) < 2**31 or (first, stride) == (0, 1):
            return expr.of(first + i * stride, dtype)
        return expr.of(expr.of(i, I64) * stride + first, dtype)

    return build([length], element)


@lowers("aten.arange.default")
def arange_from_zero(end: Number, *, dtype: DType | None = None) -> Tensor:
    return arange(0, end, dtype=dtype)
