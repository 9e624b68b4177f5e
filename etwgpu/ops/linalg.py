"""Matrix products."""

from etwgpu.ops.expr import Number
from etwgpu.ops.primitives import matmul
from etwgpu.ops.registry import lowers
from etwgpu.ops.tensor import Tensor


@lowers("aten.mm.default", "aten.bmm.default")
def mm(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b.to(a.dtype)).to(a.dtype)


@lowers("aten.addmm.default", "aten.baddbmm.default")
def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    product = matmul(a, b.to(a.dtype)) * alpha
    # Eager ignores the bias under a beta of zero, even where it is NaN.
    return (product if beta == 0 else product + bias.expand(*product.shape) * beta).to(a.dtype)


@lowers("aten.linear.default", whole=True)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    columns = weight.unsqueeze(-1) if weight.rank == 1 else weight.transpose()
    product = matmul(x.unsqueeze(0), columns.to(x.dtype)).without(0, *[-1] * (weight.rank == 1))
    return (product if bias is None else product + bias).to(x.dtype)
