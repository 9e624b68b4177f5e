"""Activation functions."""

import math

from etwgpu.errors import Unsupported
from etwgpu.ir import shapes
from etwgpu.ir.expr import Expr, Number, select
from etwgpu.ir.tensor import Tensor
from etwgpu.ops.registry import elementwise, lowers


@elementwise("aten.relu.default")
def relu(x: Expr) -> Expr:
    return select(x < 0, 0, x)


@elementwise("aten.leaky_relu.default")
def leaky_relu(x: Expr, negative_slope: Number = 0.01) -> Expr:
    return select(x < 0, x * negative_slope, x)


@elementwise("aten.hardtanh.default")
def hardtanh(x: Expr, min_val: Number = -1, max_val: Number = 1) -> Expr:
    x = select(x < min_val, min_val, x)
    return select(x > max_val, max_val, x)


@elementwise("aten.hardsigmoid.default", whole=True)
def hardsigmoid(x: Expr) -> Expr:
    return hardtanh(x + 3, 0, 6) / 6


@elementwise("aten.hardswish.default", whole=True)
def hardswish(x: Expr) -> Expr:
    return x * hardtanh(x + 3, 0, 6) / 6


@elementwise("aten.hardshrink.default")
def hardshrink(x: Expr, lambd: Number = 0.5) -> Expr:
    return select(x.call("abs") <= lambd, 0, x)


@elementwise("aten.silu.default", whole=True)
def silu(x: Expr) -> Expr:
    return x * x.call("sigmoid")


@elementwise("aten.gelu.default")
def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    if approximate == "none":
        return x * x.call("normal_cdf")
    if approximate == "tanh":
        return x * 0.5 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).call("tanh"))
    raise Unsupported(f"approximate={approximate!r}; only 'none' and 'tanh' are known")


@elementwise("aten.elu.default")
def elu(x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    return select(x > 0, x * scale, (x * input_scale).call("expm1") * (alpha * scale))


@elementwise("aten.logit.default", floats=True)
def logit(x: Expr, eps: float | None = None) -> Expr:
    x = x if eps is None or eps < 0 else select(x < eps, eps, select(x > 1 - eps, 1 - eps, x))
    return x.call("quotient", 1 - x).call("log")


@lowers("aten.glu.default")
def glu(x: Tensor, dim: int = -1) -> Tensor:
    half = x.shape[x.axis(dim)] // 2
    shapes.same(2 * half, x.shape[dim], "the size that glu halves and an even number")
    return (x.narrow(dim, 0, half) * x.narrow(dim, half, half).call("sigmoid")).to(x.dtype)
