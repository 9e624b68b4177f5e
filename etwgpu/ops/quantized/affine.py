"""Quantization as formulas: `code = round(x / scale) + zero` and `x = (code - zero) * scale`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index, Number
from etwgpu.ir.promotion import F32, I32, limits
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Constant, Map, Tensor, build, full, pointwise, where
from etwgpu.ops.aten.indexing import embedding
from etwgpu.ops.blocks.reduce import reduce
from etwgpu.ops.registry import lowers

I8 = DType.int8
# A scale or a zero point: one number, or a tensor with one for each block.
Parameter = Tensor | Number | None


def _counts(x: Tensor, block: Sequence[Size]) -> Index:
    """The number of blocks along each dimension."""
    for size, side in zip(x.shape, block, strict=True):
        if size != side:
            shapes.require(sym.eq(size % side, 0), "size {} does not divide into groups of {}", size, side)
    return tuple(1 if size == side else size // side for size, side in zip(x.shape, block, strict=True))


def _spread(values: Parameter, x: Tensor, block: Sequence[Size]) -> Any:
    """The parameter of each element of `x`. One that is the same everywhere becomes a number."""
    if not isinstance(values, Tensor):
        return values or 0
    if isinstance(values, Map) and values.body.op == "const":
        return values.body.detail
    counts = _counts(x, block)
    grid = values.reshape(*counts)
    return grid.view(
        x.shape, lambda *index: [0 if n == 1 else i // b for i, b, n in zip(index, block, counts)]
    )


def _checked(scale: Any) -> Any:
    if isinstance(scale, int | float) and not 0 < scale < math.inf:
        raise Unsupported(f"a scale is {scale}, but must be positive and finite")
    return scale


def _along(x: Tensor, axis: int) -> list[Size]:
    return [1 if dim == x.axis(axis) else size for dim, size in enumerate(x.shape)]


def token_blocks(x: Tensor) -> list[Size]:
    return [*[1] * (x.rank - 1), x.shape[-1]]


@lowers("torchao.dequantize_affine.default", whole=True)
def dequantize(
    x: Tensor,
    block_size: Sequence[Size],
    scale: Parameter,
    zero_point: Parameter = None,
    input_dtype: DType | None = None,
    quant_min: Number | None = None,
    quant_max: Number | None = None,
    output_dtype: DType | None = F32,
) -> Tensor:
    def element(code: Expr, scale: Expr | Number, zero: Expr | Number) -> Expr:
        steps = code.to(F32) - expr.of(zero, F32)
        if isinstance(scale, Expr):
            return (steps * scale.to(F32)).to(output_dtype or F32)
        # An activation must round as in eager, or the next op's codes differ. A weight only enters sums.
        return (steps.call("settled") * scale).call("settled").to(output_dtype or F32)

    return pointwise(element, x, _checked(_spread(scale, x, block_size)), _spread(zero_point, x, block_size))


@lowers("torchao.quantize_affine.default", whole=True)
def quantize(
    x: Tensor,
    block_size: Sequence[Size],
    scale: Parameter,
    zero_point: Parameter,
    output_dtype: DType = I8,
    quant_min: Number | None = None,
    quant_max: Number | None = None,
) -> Tensor:
    low, high = _span(output_dtype, quant_min, quant_max)
    # Eager multiplies by the inverse, which it takes in the precision of the scale.
    if isinstance(scale, Tensor):
        _checked(_spread(scale, x, block_size))
        inverse: Parameter = full((), 1, F32).call("quotient", scale.to(F32))
    else:
        inverse = 1 / _checked(scale or 0)

    def element(value: Expr, inverse: Expr | Number, zero: Expr | Number) -> Expr:
        steps = value.to(F32).call("settled") * inverse
        if isinstance(zero, int) and max(high - zero, zero - low) < 2**22:
            steps = steps.call("saturate", low - zero, high - zero)
            return (_small_to_integer(steps) + zero).to(output_dtype)
        return (steps.call("round") + expr.of(zero, F32)).call("saturate", low, high).to(output_dtype)

    return pointwise(element, x, _spread(inverse, x, block_size), _spread(zero_point, x, block_size))


def _small_to_integer(value: Expr) -> Expr:
    """The nearest, with ties to even, up to 2**22. A GPU adds several times as fast as it rounds."""
    return (value + 1.5 * 2**23).bitcast(I32) - 0x4B400000


def _span(dtype: DType, low: Any, high: Any) -> tuple[int, int]:
    least, most = limits(dtype)
    return int(least if low is None else low), int(most if high is None else high)


@lowers("quantized_decomposed.quantize_per_tensor.default", "quantized_decomposed.quantize_per_tensor.tensor")
def quantize_per_tensor(
    x: Tensor,
    scale: Parameter,
    zero_point: Parameter,
    quant_min: int = -128,
    quant_max: int = 127,
    dtype: DType = I8,
) -> Tensor:
    return quantize(x, x.shape, scale, zero_point, dtype, quant_min, quant_max)


@lowers(
    "quantized_decomposed.dequantize_per_tensor.default", "quantized_decomposed.dequantize_per_tensor.tensor"
)
def dequantize_per_tensor(
    x: Tensor, scale: Parameter, zero_point: Parameter, *_: Any, out_dtype: DType | None = None
) -> Tensor:
    return dequantize(x, x.shape, scale, zero_point, output_dtype=out_dtype)


@lowers("quantized_decomposed.quantize_per_channel.default")
def quantize_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, quant_min: int, quant_max: int, dtype: DType
) -> Tensor:
    return quantize(x, _along(x, axis), scales, zero_points, dtype, quant_min, quant_max)


@lowers("quantized_decomposed.dequantize_per_channel.default")
def dequantize_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *_: Any, out_dtype: DType | None = None
) -> Tensor:
    return dequantize(x, _along(x, axis), scales, zero_points, output_dtype=out_dtype)


@lowers("quantized_decomposed.dequantize_per_channel_group.default")
def dequantize_per_channel_group(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    quant_min: int,
    quant_max: int,
    dtype: DType,
    group_size: int = 128,
    output_dtype: DType = F32,
) -> Tensor:
    block = [1, sym.min(group_size, x.shape[-1])]
    return dequantize(x, block, scales, zero_points, output_dtype=output_dtype)


@lowers("quantized_decomposed.dequantize_per_token.default")
def dequantize_per_token(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    low: int,
    high: int,
    dtype: DType,
    output_dtype: DType = F32,
) -> Tensor:
    return dequantize(x, token_blocks(x), scales, zero_points, output_dtype=output_dtype)


@lowers("quantized_decomposed.quantize_per_token.default")
def quantize_per_token(
    x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: DType
) -> Tensor:
    return quantize(x, token_blocks(x), scales, zero_points, dtype, low, high)


@lowers("quantized_decomposed.quantize_per_channel_group.default")
def quantize_per_channel_group(
    x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: DType, group_size: int = 128
) -> Tensor:
    return quantize(x, [1, sym.min(group_size, x.shape[-1])], scales, zero_points, dtype, low, high)


@lowers("quantized_decomposed.choose_qparams.tensor")
def choose_for_tensor(x: Tensor, low: int, high: int, eps: float, dtype: DType) -> tuple[Tensor, Tensor]:
    scale, zero = choose_qparams(x, "ASYMMETRIC", x.shape, dtype, low, high, eps, F32, DType.int64)
    return scale.reshape(1), zero.reshape(1)


@lowers("quantized_decomposed.choose_qparams_per_token_asymmetric.default")
def choose_for_tokens(x: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    least, most = (reduce(op, x, [-1]).call(op, 0) for op in ("min", "max"))
    scale = (most - least).call("quotient", 255).call("max", 2.0**-23)
    low, high = least.call("quotient", scale), most.call("quotient", scale)
    zero = where((low - 128) + (high + 127) > 0, -128 - low, 127 - high)
    return scale, zero.call("saturate", -128, 127).call("round").to(DType.int64)


@lowers("torchao.choose_qparams_affine.default", whole=True)
def choose_qparams(
    x: Tensor,
    mapping_type: str,
    block_size: Sequence[Size],
    target_dtype: DType = I8,
    quant_min: Number | None = None,
    quant_max: Number | None = None,
    eps: float | None = None,
    scale_dtype: DType | None = None,
    zero_point_dtype: DType | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    low, high = _span(target_dtype, quant_min, quant_max)
    counts = _counts(x, block_size)
    blocks = x.reshape(*(n for pair in zip(counts, block_size, strict=True) for n in pair))
    if all(1 in pair for pair in zip(counts, block_size, strict=True)):
        blocks = x
        dims = [dim for dim, side in enumerate(block_size) if side != 1]
    else:
        dims = list(range(1, blocks.rank, 2))
    least, most = (reduce(op, blocks, dims).call(op, 0) for op in ("min", "max"))
    if mapping_type == "ASYMMETRIC":
        scale = (most - least).to(x.dtype).call("quotient", high - low)
    elif mapping_type == "SYMMETRIC":
        scale = most.call("max", -least).call("quotient", (high - low) / 2)
    elif mapping_type == "SYMMETRIC_NO_CLIPPING_ERR":
        scale = least.call("quotient", low).call("max", most.call("quotient", high))
    else:
        raise Unsupported(f"mapping_type={mapping_type!r} is not known")
    tiny = 2.0**-14 if x.dtype is DType.float16 else 2.0**-126
    scale = scale.call("max", tiny if eps is None else eps).to(x.dtype)
    if mapping_type == "ASYMMETRIC":
        zero = (low - least.call("quotient", scale).to(x.dtype).call("round")).call("saturate", low, high)
    else:
        zero = full(scale.shape, int((high + low + 1) / 2), F32)
    shape = [n for n, side in zip(counts, block_size, strict=True) if keepdim or side == 1 or n != 1]
    unset = I32 if mapping_type == "ASYMMETRIC" else x.dtype
    return scale.to(scale_dtype or x.dtype).reshape(*shape), zero.to(zero_point_dtype or unset).reshape(
        *shape
    )


@lowers("etwgpu.round_rows.default")
def round_rows(x: Tensor) -> Tensor:
    """Limit: only in files. Rounds to 8 bits, with a scale and a zero point for each row."""
    block = token_blocks(x)
    scale, zero = choose_qparams(x, "ASYMMETRIC", block, zero_point_dtype=I8)
    return dequantize(quantize(x, block, scale, zero), block, scale, zero, output_dtype=x.dtype)


@lowers("etwgpu.unpack_int4.default")
def unpack_int4(packed: Tensor, shape: Sequence[Size], high_first: bool = False) -> Tensor:
    """Limit: only in files. Each row of bytes holds two codes to a byte, each 8 above its value."""
    rows, length = packed.shape
    per = 2
    count = sym.product(shape[1:])
    shapes.require(
        (count <= 2 * length) * (shape[0] <= rows), "{} rows of {} bytes are too few", rows, length
    )
    if isinstance(packed, Constant) and packed.dtype.itemsize == 1 and sym.divides(4, length):
        per = 8
        packed = Constant((rows, length // 4), I32, packed.key)

    def element(row: Size, k: Size) -> Expr:
        place = k % per + (1 - 2 * (k % 2)) * high_first
        return packed.at(row, k // per).to(I32).call("nibble", expr.of(4 * place, I32))

    return build((shape[0], count), element).reshape(*shape)


def _embedding(
    bits: int,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    low: int,
    high: int,
    indices: Tensor,
    *,
    dtype: DType | None = None,
) -> Tensor:
    def two_bits(row: Size, k: Size) -> Expr:
        return (weight.at(row, k // 4).to(I32) >> expr.of(k % 4 * 2, I32) & 3) - 2

    shape = weight.shape[0], weight.shape[1] * (8 // bits)
    codes = weight if bits == 8 else unpack_int4(weight, shape, True) if bits == 4 else build(shape, two_bits)
    block = [1, shape[1] // (scales.shape[1] if scales.rank > 1 else 1)]
    return embedding(dequantize(codes, block, scales, zeros, output_dtype=dtype or scales.dtype), indices)


for _name, _bits in (("byte", 8), ("4bit", 4), ("2bit", 2)):
    lowers(*(f"quantized_decomposed.embedding_{_name}.{form}" for form in ("default", "dtype")))(
        partial(_embedding, _bits)
    )
