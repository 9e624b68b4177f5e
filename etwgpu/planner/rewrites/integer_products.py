"""Sums a product of two dequantized tensors in int32, over their codes, and scales it once at the end."""

import functools
import operator
from typing import NamedTuple

from etwgpu.ir import expr, formula, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Matmul
from etwgpu.ir.promotion import F32, I32
from etwgpu.ir.rewrite import rewrite
from etwgpu.ir.tensor import Map, Tensor, build
from etwgpu.ir.tensor_graph import TensorGraph
from etwgpu.ops.blocks.reduce import reduce

# An int32 holds a sum of this many products of two bytes.
MAX_TERMS = 2**16


class _Affine(NamedTuple):
    """`(code - zero) * scale`, with an int8 code."""

    code: Expr
    zero: int
    scale: Expr


def multiply_integers(graph: TensorGraph) -> TensorGraph:
    return rewrite(graph, _multiply)


def multiply_row_codes(graph: TensorGraph) -> TensorGraph:
    """Where each row has a scale and a zero of its own, they are applied after the product of its codes.

    The weights keep their scales, which may change along the sum. Only matrix units gain from this.
    """
    return rewrite(graph, _row_codes_product)


def _row_codes_product(x: Tensor) -> Tensor | None:
    if type(x) is not Matmul or not _is_dequantized(x.a) or x.b.dtype is not F32:
        return None
    value = formula.expand(formula.of(x.a, _is_dequantized))
    if value.op != "mul" or not _has_codes(x.b):
        return None
    steps, scale = value.args
    code, zero = steps.args if steps.op == "sub" else (steps, None)
    if code.op != "cast" or code.args[0].op != "read" or code.args[0].dtype is not DType.int8:
        return None
    if any(x.rank - 1 in formula.dims_used(part, x.a.shape) for part in (scale, zero) if part is not None):
        return None
    total: Tensor = Matmul(build(x.a.shape, lambda *_: code.args[0]), x.b)
    if zero is not None:
        total -= reduce("add", x.b, [-2]) * formula.smallest(zero, x.a.shape)
    return total * formula.smallest(scale, x.a.shape)


def _has_codes(weights: Tensor) -> bool:
    """Whether they are signed codes of up to eight bits, times scales."""
    value = formula.of(weights)
    if value.op != "read" or not isinstance(value.detail, Map) or value.detail.body.op != "mul":
        return False
    code = formula.expand(value.detail.body.args[0], lambda source: source.dtype is not F32)
    return code.op == "cast" and (code.args[0].op == "nibble" or code.args[0].dtype is DType.int8)


def _multiply(x: Tensor) -> Tensor | None:
    if x.dtype is F32 and isinstance(x, Matmul):
        return _matrix_product(x)
    if x.dtype is F32 and isinstance(x, Map) and x.order is None:
        return _unrolled_product(x)
    return None


def _matrix_product(x: Matmul) -> Tensor | None:
    if sym.high(x.a.shape[-1]) > MAX_TERMS or not (_is_dequantized(x.a) and _is_dequantized(x.b)):
        return None
    a, b = (_affine(formula.of(operand, _is_dequantized)) for operand in (x.a, x.b))
    if a is None or b is None or not _fit(a, b) or x.rank - 2 in formula.dims_used(b.scale, x.b.shape):
        return None
    weights = build(x.b.shape, lambda *_: b.code)
    total: Tensor = Matmul(build(x.a.shape, lambda *_: a.code), weights)
    if a.zero:
        total -= reduce("add", weights, [-2]) * a.zero
    return total.to(F32) * formula.smallest(b.scale * a.scale, x.b.shape)


def _unrolled_product(x: Map) -> Tensor | None:
    """A sum of products that is written out, as in a depthwise convolution."""
    if x.body.op != "add" or len(x.operands) != 2 or not all(map(_is_dequantized, x.operands)):
        return None
    terms: list[tuple[_Affine, _Affine]] = []
    stack = [formula.expand(x.body, _is_dequantized)]
    while stack:
        node = stack.pop()
        if node.op == "add":
            stack += reversed(node.args)
            continue
        a, b = map(_affine, node.args) if node.op == "mul" else (None, None)
        if a is None or b is None or not _fit(a, b):
            return None
        terms.append((a, b))
    if len({(a.zero, a.scale, b.scale) for a, b in terms}) > 1:
        return None
    a, b = terms[0]
    total = build(x.shape, lambda *_: _sum([a.code * b.code for a, b in terms]))
    if a.zero:
        total -= formula.smallest(_sum([b.code.to(I32) for _, b in terms]) * a.zero, x.shape)
    return total.to(F32) * formula.smallest(b.scale * a.scale, x.shape)


def _sum(terms: list[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)


def _fit(activation: _Affine, weight: _Affine) -> bool:
    return activation.scale.op == "const" and -128 <= activation.zero < 128 and weight.zero == 0


def _is_dequantized(x: Tensor) -> bool:
    """Whether `x` is bytes turned into floats, or a view of such, or of their scales."""
    if not isinstance(x, Map) or x.dtype is not F32 or x.order is not None:
        return False
    if any(read.dtype in (DType.int8, DType.uint8) for read in x.reads):
        return True
    moves = all(part.op in ("read", "branch", "size", "const") for part in x.parts)
    return moves and len(x.operands) == 1 and _is_dequantized(x.operands[0])


def _affine(value: Expr) -> _Affine | None:
    if value.op == "branch" and value.args[2] is expr.const(0, F32):
        # Padding is the code that stands for zero.
        inside = _affine(value.args[1])
        if inside is None or not -128 <= inside.zero < 128:
            return None
        padding = expr.const(inside.zero, DType.int8)
        return inside._replace(code=expr.branch(value.args[0], inside.code, padding))
    value = _unsettled(value)
    scale = expr.const(1, F32)
    zero = 0.0
    if value.op == "mul":
        value, scale = _unsettled(value.args[0]), formula.expand(value.args[1])
    if value.op == "sub" and value.args[1].op == "const":
        value, zero = value.args[0], value.args[1].detail
    if value.op != "cast" or value.args[0].op != "read" or not zero.is_integer():
        return None
    code = value.args[0]
    if code.dtype is DType.uint8:
        return _Affine(_signed(code.detail, code.sizes), int(zero) - 128, scale)
    return _Affine(code, int(zero), scale) if code.dtype is DType.int8 else None


def _unsettled(value: Expr) -> Expr:
    while value.op == "settled":
        (value,) = value.args
    return value


def _signed(codes: Tensor, index: Index) -> Expr:
    return (codes.to(I32) - 128).to(DType.int8).at(*index)
