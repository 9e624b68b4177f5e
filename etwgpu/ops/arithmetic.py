"""Elementwise arithmetic and conversions."""

from etwgpu.ops.expr import Expr, Number, select
from etwgpu.ops.registry import elementwise, lowers
from etwgpu.ops.tensor import Tensor
from etwgpu.serialization.dtype import DType


@lowers("aten._to_copy.default", "dim_order_ops._to_dim_order_copy.default")
def to_copy(x: Tensor, *, dtype: DType | None = None) -> Tensor:
    return x.to(dtype or x.dtype)


@elementwise("aten.add.Tensor", "aten.add.Scalar")
def add(x: Expr, other: Expr, alpha: Number = 1) -> Expr:
    return x + (other if alpha == 1 else other * alpha)


@elementwise("aten.mul.Tensor", "aten.mul.Scalar")
def mul(x: Expr, other: Expr) -> Expr:
    return x * other


@elementwise("aten.relu.default")
def relu(x: Expr) -> Expr:
    return select(x < 0, 0, x)
