"""Softmax and the norms. Reductions over the same rows fuse, so each takes one dispatch."""

from collections.abc import Sequence

from etwgpu.ops.conv import per_channel
from etwgpu.ops.dtypes import F32
from etwgpu.ops.primitives import reduce
from etwgpu.ops.registry import lowers
from etwgpu.ops.tensor import Tensor, full
from etwgpu.serialization import sym
from etwgpu.serialization.sym import Size


def mean(x: Tensor, dims: Sequence[int]) -> Tensor:
    return reduce("add", x, dims) / sym.product(x.shape[dim] for dim in dims if x.rank)


def moments(x: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the distances from it, and the variance. Two passes survive a large mean."""
    center = mean(x, dims)
    distance = x - center
    return center, distance, mean(distance * distance, dims)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@lowers("aten._softmax.default")
def softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    weights = (x - reduce("max", x, [dim])).call("exp")
    return (weights / reduce("add", weights, [dim])).to(F32 if half_to_float else x.dtype)


@lowers("aten._log_softmax.default")
def log_softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    shifted = x - reduce("max", x, [dim])
    return (shifted - reduce("add", shifted.call("exp"), [dim]).call("log")).to(F32 if half_to_float else x.dtype)


@lowers("aten.native_layer_norm.default")
def native_layer_norm(
    x: Tensor, normalized_shape: list[Size], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    center, distance, variance = moments(x, range(-len(normalized_shape), 0))
    scale = (variance + eps).call("rsqrt")
    return affine(distance * scale, weight, bias).to(x.dtype), center.to(x.dtype), scale.to(x.dtype)


@lowers("aten._native_batch_norm_legit_no_training.default")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    # Both vectors are computed at load, which leaves one multiply-add in the producer's epilogue.
    scale = affine((running_var + eps).call("rsqrt"), weight, None)
    shift = affine(-running_mean * scale, None, bias)
    result = x * per_channel(scale, x.rank) + per_channel(shift, x.rank)
    return result.to(x.dtype), full([0], 0, x.dtype), full([0], 0, x.dtype)
