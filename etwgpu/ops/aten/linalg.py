"""Matrix products."""

from etwgpu.ir.expr import Number
from etwgpu.ir.promotion import kind
from etwgpu.ir.tensor import Tensor
from etwgpu.ops.blocks.reduce import matmul
from etwgpu.ops.registry import lowers


def _product(a: Tensor, b: Tensor) -> Tensor:
    if b.shape[-1] == 1 and a.shape[-2] != 1 and a.rank == b.rank == 3:
        # Kernels are made for few rows, not for few columns.
        return matmul(b.to(a.dtype).transpose(), a.transpose()).transpose()
    return matmul(a, b.to(a.dtype))


@lowers("aten.mm.default", "aten.bmm.default")
def mm(a: Tensor, b: Tensor) -> Tensor:
    return _product(a, b).to(a.dtype)


@lowers("aten.addmm.default", "aten.baddbmm.default")
def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    if kind(a.dtype) < 2:
        beta, alpha = (int(factor) if isinstance(factor, float) else factor for factor in (beta, alpha))
    product = _product(a, b) * alpha
    # Eager ignores the bias under a beta of zero, even where it is NaN.
    return (product if beta == 0 else product + bias.expand(*product.shape) * beta).to(a.dtype)


@lowers("aten.linear.default", whole=True)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    columns = weight.unsqueeze(-1) if weight.rank == 1 else weight.transpose()
    product = _product(x.unsqueeze(0), columns).without(*((0, -1) if weight.rank == 1 else (0,)))
    return (product if bias is None else product + bias).to(x.dtype)
