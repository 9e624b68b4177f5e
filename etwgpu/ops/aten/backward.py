"""The gradients of pools and convolutions, and other ops that sum windows back into an image."""

from dataclasses import replace
from functools import partial
from typing import Any

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.promotion import I32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, full
from etwgpu.ops.aten import pools
from etwgpu.ops.aten.conv import Axis, axes_of, convolve, transposed_filters
from etwgpu.ops.aten.scatter import scatter_add
from etwgpu.ops.blocks.loops import over, padded_at
from etwgpu.ops.blocks.place import offset, place
from etwgpu.ops.blocks.reduce import reduce
from etwgpu.ops.registry import lowers


def max_pool_backward(rank: int, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    def planes(tensor: Tensor) -> Tensor:
        return tensor.reshape(*tensor.shape[:-rank], sym.product(tensor.shape[-rank:]))

    return scatter_add(planes(full(x.shape, 0, x.dtype)), -1, planes(rest[-1]), planes(grad)).reshape(
        *x.shape
    )


def _spread(grad: Tensor, x: Tensor, windows: pools.Windows, divisor: Tensor | int) -> Tensor:
    def target(*index: Size) -> Expr:
        source, inside = windows.source(index[: x.rank], index[x.rank :])
        return expr.select(inside, offset(source, x.shape), expr.const(-1, I32))

    shares = (grad.expand(*windows.shape) / divisor).reshape(*windows.shape, *[1] * len(windows.taps))
    targets = build((*windows.shape, *windows.taps), target)
    return place("add", full(x.shape, 0, shares.dtype), targets, shares).to(x.dtype)


def avg_pool_backward(rank: int, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    return _spread(grad, x, *pools.averaging(rank, x, *settings))


def adaptive_avg_pool_backward(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    windows = pools.adaptive(x, grad.shape[-rank:])
    return _spread(grad, x, windows, windows.areas())


for _rank in (2, 3):
    lowers(f"aten.avg_pool{_rank}d_backward.default")(partial(avg_pool_backward, _rank))
    lowers(f"aten._adaptive_avg_pool{_rank}d_backward.default")(partial(adaptive_avg_pool_backward, _rank))
    for _pool in (f"max_pool{_rank}d_with_indices", f"adaptive_max_pool{_rank}d"):
        lowers(f"aten.{_pool}_backward.default")(partial(max_pool_backward, _rank))


@lowers("aten.col2im.default", whole=True)
def col2im(
    x: Tensor,
    output_size: list[Size],
    kernel_size: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
) -> Tensor:
    axes = [
        Axis(*settings) for settings in zip(output_size, kernel_size, stride, padding, dilation, strict=True)
    ]
    channels = x.shape[-2] // sym.product(kernel_size)
    patches = x.reshape(*x.shape[:-2], channels, *kernel_size, *(axis.length for axis in axes))

    def term(index: Index, tap: Index) -> Expr:
        found = [replace(axis, transposed=True).source(i, t) for axis, i, t in zip(axes, index[-2:], tap)]
        return padded_at(
            patches, (*index[:-2], *tap, *(at for at, _ in found)), 0, sym.product(ok for _, ok in found)
        )

    return over("add", (*x.shape[:-2], channels, *output_size), kernel_size, term).to(x.dtype)


@lowers("aten.embedding_dense_backward.default")
def embedding_backward(
    grad: Tensor, indices: Tensor, num_weights: Size, padding_idx: Size, scale_grad_by_freq: bool
) -> Tensor:
    width = grad.shape[-1]
    rows = indices.reshape(indices.numel, 1).expand(indices.numel, width)
    total = scatter_add(full((num_weights, width), 0, grad.dtype), 0, rows, grad.reshape(*rows.shape))
    if scale_grad_by_freq:
        uses = scatter_add(full((num_weights, 1), 0, I32), 0, rows.narrow(1, 0, 1), full(rows.shape, 1, I32))
        total = total / uses.call("max", 1)
    return build(
        total.shape, lambda row, c: expr.select(sym.eq(row, padding_idx), 0, total.at(row, c)).to(grad.dtype)
    )


@lowers("aten.convolution_backward.default")
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: list[Size] | None,
    stride: list[int],
    padding: list[Size],
    dilation: list[int],
    transposed: bool,
    output_padding: list[Size],
    groups: int,
    output_mask: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    forward = axes_of(x, weight, stride, padding, dilation, transposed, output_padding)
    for axis, length in zip(forward, grad.shape[2:], strict=True):
        shapes.same(axis.length, length, "the sizes of a result and of its gradient")

    def corner(tensor: Tensor, like: Tensor) -> Tensor:
        return tensor.view(like.shape, lambda *index: index).to(like.dtype)

    # Extra output padding reaches the inputs that no window covered; `corner` cuts the surplus off.
    back = [replace(a, size=a.length, transposed=not transposed, output_padding=a.stride) for a in forward]
    # For the weight, the batch is what is summed over, and the gradient is the kernel.
    image, kernel = (grad, x) if transposed else (x, grad)
    samples = image.reshape(image.shape[0], groups, image.shape[1] // groups, *image.shape[2:]).transpose(
        0, 2
    )
    samples = samples.reshape(samples.shape[0], groups * image.shape[0], *image.shape[2:])
    swapped = [
        Axis(size, taps, a.dilation, a.padding, a.stride)
        for a, size, taps in zip(forward, image.shape[2:], kernel.shape[2:])
    ]
    return (
        corner(convolve(grad, weight if transposed else transposed_filters(weight, groups), back, groups), x),
        corner(convolve(samples, kernel.transpose(0, 1), swapped, groups).transpose(0, 1), weight),
        reduce("add", grad, [0, *range(2, grad.rank)]).reshape(grad.shape[1]).to(grad.dtype),
    )
