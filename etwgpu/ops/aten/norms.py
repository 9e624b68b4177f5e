"""Softmax and the norms. Reductions over the same rows fuse, so each takes one dispatch."""

from etwgpu.ir import sym
from etwgpu.ir.promotion import F32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, full
from etwgpu.ops.aten.conv import per_channel
from etwgpu.ops.aten.reductions import average, count, moments
from etwgpu.ops.blocks.reduce import reduce
from etwgpu.ops.registry import lowers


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
    return (shifted - reduce("add", shifted.call("exp"), [dim]).call("log")).to(
        F32 if half_to_float else x.dtype
    )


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


@lowers("aten.rms_norm.default", whole=True)
def rms_norm(
    x: Tensor, normalized_shape: list[Size], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    square = average(x * x, range(-len(normalized_shape), 0))
    return affine(x * (square + (2.0**-23 if eps is None else eps)).call("rsqrt"), weight, None).to(x.dtype)


def _by_channel(values: Tensor | None, x: Tensor) -> Tensor | None:
    return None if values is None else per_channel(values, x.rank)


@lowers("aten.native_group_norm.default")
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Size,
    channels: Size,
    area: Size,
    group: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    center, distance, variance = moments(_grouped(x, group), (2, 3))
    scale = (variance + eps).call("rsqrt")
    result = affine((distance * scale).reshape(*x.shape), _by_channel(weight, x), _by_channel(bias, x))
    return result.to(x.dtype), center.without(2, 3).to(x.dtype), scale.without(2, 3).to(x.dtype)


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, sym.product(x.shape[2:]))


@lowers("aten._native_batch_norm_legit.no_stats")
def batch_norm_of_batch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    center, distance, variance = moments(x, (0, *range(2, x.rank)))
    scale = (variance + eps).call("rsqrt")
    result = affine(distance * scale, _by_channel(weight, x), _by_channel(bias, x))
    return result.to(x.dtype), center.reshape(x.shape[1]).to(x.dtype), scale.reshape(x.shape[1]).to(x.dtype)


@lowers("aten._native_batch_norm_legit_functional.default", "aten._native_batch_norm_legit.default")
def batch_norm_with_updates(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if not training:
        results = batch_norm(x, weight, bias, running_mean, running_var, momentum, eps)
        return *results, running_mean, running_var
    dims = (0, *range(2, x.rank))
    center, _, variance = moments(x, dims)
    seen = ((running_mean, center), (running_var, variance * count(x, dims) / (count(x, dims) - 1)))
    updated = ((old * (1 - momentum) + new.reshape(x.shape[1]) * momentum).to(old.dtype) for old, new in seen)
    return *batch_norm_of_batch(x, weight, bias, training, momentum, eps), *updated


def _through_norm(grad: Tensor, normal: Tensor, rstd: Tensor, dims: range) -> Tensor:
    """The gradient of a norm's input, given that of `normal`, its result before weight and bias."""
    return (grad - average(grad, dims) - normal * average(grad * normal, dims)) * rstd


@lowers("aten.native_layer_norm_backward.default")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    normalized_shape: list[Size],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: list[bool],
) -> list[Tensor]:
    normal = (x - mean) * rstd
    lead = x.rank - len(normalized_shape)
    sums = (reduce("add", term, range(lead)).reshape(*normalized_shape) for term in (grad * normal, grad))
    found = _through_norm(affine(grad, weight, None), normal, rstd, range(lead, x.rank))
    return [result.to(x.dtype) for result in (found, *sums)]


@lowers("aten.native_group_norm_backward.default")
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: Size,
    channels: Size,
    area: Size,
    group: int,
    output_mask: list[bool],
) -> list[Tensor]:
    mean, rstd = (values.reshape(batch, group, 1, 1) for values in (mean, rstd))
    normal = (_grouped(x, group) - mean) * rstd
    scaled = affine(grad, _by_channel(weight, x), None)
    found = _through_norm(_grouped(scaled, group), normal, rstd, range(2, 4)).reshape(*x.shape)
    grad = _grouped(grad, group)
    sums = (reduce("add", term, (0, 3)).reshape(channels) for term in (grad * normal, grad))
    return [result.to(x.dtype) for result in (found, *sums)]
