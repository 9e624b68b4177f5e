"""The quantized ops of ExecuTorch's Vulkan exporter, taken apart into the general ones."""

import math
from typing import Any

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import F32, I32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build
from etwgpu.ops.aten.activations import relu
from etwgpu.ops.aten.conv import convolution
from etwgpu.ops.aten.indexing import embedding
from etwgpu.ops.aten.linalg import linear
from etwgpu.ops.aten.rearrange import pixel_shuffle
from etwgpu.ops.quantized.affine import (
    dequantize,
    dequantize_per_tensor,
    quantize_per_tensor,
    token_blocks,
    unpack_int4,
)
from etwgpu.ops.quantized.affine import quantize as quantize_blocks
from etwgpu.ops.registry import lowers


def _first(values: Tensor, count: Size) -> Tensor:
    """The exporter pads scales and biases to a multiple of four."""
    return values.narrow(-1, 0, count)


def _biased(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x, weight, None if bias is None else _first(bias, weight.shape[0]))


def _by_row(codes: Tensor, scales: Tensor) -> Tensor:
    return dequantize(codes, [1, *codes.shape[1:]], _first(scales.reshape(scales.numel), codes.shape[0]))


def _requantized(x: Tensor, scale: float, zero_point: int, activation: str) -> Tensor:
    if activation not in ("none", "relu"):
        raise Unsupported(f"activation={activation!r}; only 'none' and 'relu' are known")
    return quantize_per_tensor(relu.lowering(x) if activation == "relu" else x, scale, zero_point)


def _int4(weights: Tensor, scales: Tensor, group_size: int, depth: Size) -> Tensor:
    """Here the scales have a row for each group."""
    rows = weights.shape[0]
    groups = sym.ceil_div(depth, group_size)
    codes = unpack_int4(weights, [rows, depth])
    grid = _first(scales, rows).narrow(0, 0, groups).transpose()
    return dequantize(codes, [1, group_size], grid)


@lowers("et_vk.linear_q4gsw.default")
def linear_int4(
    x: Tensor, weights: Tensor, weight_scales: Tensor, group_size: int, bias: Tensor | None = None
) -> Tensor:
    return _biased(x, _int4(weights, weight_scales, group_size, x.shape[-1]), bias)


@lowers("et_vk.linear_dq8ca_q4gsw.default")
def linear_8da4w(
    x: Tensor, input_scales: Tensor, input_zp: Tensor, weights: Tensor, _: Tensor, *rest: Any
) -> Tensor:
    parameters = token_blocks(x), input_scales, input_zp
    return linear_int4(dequantize(quantize_blocks(x, *parameters), *parameters).to(x.dtype), weights, *rest)


@lowers("et_vk.linear_q4gsw_backward.default")
def linear_int4_backward(d_out: Tensor, weights: Tensor, weight_scales: Tensor, group_size: int) -> Tensor:
    return linear(d_out, _int4(weights, weight_scales, group_size, 2 * weights.shape[1]).transpose())


@lowers("et_vk.linear_qcs4w.default")
def linear_int4_by_row(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return linear(x, _by_row(unpack_int4(weight, [weight.shape[0], x.shape[-1]], high_first=True), scales))


@lowers("aten._weight_int8pack_mm.default")
def linear_int8_by_row(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return linear(x, _by_row(weight, scales))


@lowers("et_vk.embedding_q4gsw.default")
def embedding_int4(
    weight: Tensor, weight_scales: Tensor, group_size: int, indices: Tensor, is_linear_weight: bool = False
) -> Tensor:
    codes = unpack_int4(weight, [weight.shape[0], 2 * weight.shape[1]], high_first=not is_linear_weight)
    return embedding(dequantize(codes, [1, group_size], weight_scales), indices)


@lowers("et_vk.q4gsw_requant.default")
def requantize_int4(latent: Tensor, scales: Tensor, group_size: int) -> Tensor:
    rows, depth = latent.shape

    def code(row: Size, k: Size) -> Expr:
        scale = scales.at(k // group_size, row).to(F32)
        steps = expr.select(scale.eq(0), 0.0, latent.at(row, k).to(F32).call("quotient", scale).call("round"))
        return expr.branch(k < depth, steps.call("saturate", -8, 7).to(I32) + 8, 0)

    return build(
        (rows, (depth + 1) // 2), lambda r, k: (code(r, 2 * k) | code(r, 2 * k + 1) << 4).to(DType.uint8)
    )


@lowers("et_vk.linear_q8ta_q8csw.default")
def linear_int8_to_float(
    x: Tensor,
    scale: float,
    zero_point: int,
    weights: Tensor,
    _: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    codes = x if x.dtype is DType.int8 else quantize_per_tensor(x, scale, zero_point)
    weight = _by_row(_first(weights, x.shape[-1]), weight_scales)
    return _biased(dequantize_per_tensor(codes, scale, zero_point), weight, bias)


@lowers("et_vk.q8ta_linear.default", "et_vk.q8ta_linear_gemv.default")
def linear_int8(
    x: Tensor,
    input_scale: float,
    input_zero_point: int,
    weights: Tensor,
    weight_sums: Tensor,
    weight_scales: Tensor,
    output_scale: float,
    output_zero_point: int,
    bias: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    result = linear_int8_to_float(x, input_scale, input_zero_point, weights, weight_sums, weight_scales, bias)
    return _requantized(result, output_scale, output_zero_point, activation)


def _convolution(layout: str, x: Tensor, *arguments: Any) -> Tensor:
    scale, zero_point, weights, _, weight_scales, out_scale, out_zero_point, bias, *geometry = arguments
    kernel, stride, padding, *output_padding, dilation, groups, activation = geometry
    depth = x.shape[1] // groups
    if layout == "depthwise":
        codes = weights.movedim(2, 0).narrow(0, 0, groups).unsqueeze(1)
    else:
        codes = (
            _first(weights, math.prod(kernel) * depth)
            .reshape(weights.shape[0], *kernel, depth)
            .movedim(-1, 1)
        )
    filters = codes.shape[0]
    weight = _by_row(codes, weight_scales)
    if layout == "transposed":
        grouped = weight.reshape(groups, filters // groups, depth, *kernel).transpose(1, 2)
        weight = grouped.reshape(x.shape[1], filters // groups, *kernel)
    result = convolution(
        dequantize_per_tensor(x, scale, zero_point),
        weight,
        None if bias is None else _first(bias, filters),
        stride,
        padding,
        dilation,
        layout == "transposed",
        output_padding[0] if output_padding else [0],
        groups,
    )
    return _requantized(result, out_scale, out_zero_point, activation)


@lowers("et_vk.q8ta_conv2d.default", "et_vk.q8ta_conv2d_pw.default")
def conv_int8(x: Tensor, *arguments: Any) -> Tensor:
    return _convolution("plain", x, *arguments)


@lowers("et_vk.q8ta_conv2d_dw.default")
def depthwise_conv_int8(x: Tensor, *arguments: Any) -> Tensor:
    return _convolution("depthwise", x, *arguments)


@lowers("et_vk.q8ta_conv2d_transposed.default")
def transposed_conv_int8(x: Tensor, *arguments: Any) -> Tensor:
    return _convolution("transposed", x, *arguments)


@lowers("et_vk.q8ta_add.default")
def add_int8(
    a: Tensor,
    b: Tensor,
    a_scale: float,
    a_zero: int,
    b_scale: float,
    b_zero: int,
    scale: float,
    zero: int,
    alpha: float,
) -> Tensor:
    second = (dequantize_per_tensor(b, b_scale, b_zero) * alpha).call("settled")
    return quantize_per_tensor(dequantize_per_tensor(a, a_scale, a_zero) + second, scale, zero)


@lowers("et_vk.q8ta_relu.default")
def relu_int8(x: Tensor, input_scale: float, input_zero_point: int, scale: float, zero_point: int) -> Tensor:
    return _requantized(dequantize_per_tensor(x, input_scale, input_zero_point), scale, zero_point, "relu")


@lowers("et_vk.q8ta_pixel_shuffle.default")
def pixel_shuffle_int8(
    x: Tensor, input_scale: float, input_zero_point: int, inverse_scale: float, zero_point: int, factor: int
) -> Tensor:
    shuffled = pixel_shuffle(dequantize_per_tensor(x, input_scale, input_zero_point), factor)
    return quantize_per_tensor(shuffled, 1 / inverse_scale, zero_point)
