"""Finds the codes behind a dequantized tensor, so that a product can be summed in integers."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from etwgpu.ir import expr, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Index
from etwgpu.ir.promotion import F32, I32
from etwgpu.ir.tensor import Map, Tensor, build, variables
from etwgpu.ops.blocks.reduce import reduce

# An int32 holds a sum of this many products of two bytes.
MAX_TERMS = 2**16


class Affine(NamedTuple):
    """`(codes - zero) * scale`. The last two are numbers, or tensors with the shape of `codes`."""

    codes: Tensor
    scale: Any
    zero: Any


_known: weakref.WeakKeyDictionary[Tensor, Affine] = weakref.WeakKeyDictionary()


def remember(x: Tensor, parts: Affine) -> Tensor:
    if x.dtype is F32 and parts.codes.dtype in (DType.int8, DType.uint8):
        _known[x] = parts
    return x


def _parts(x: Tensor) -> Affine | None:
    """Looks through views, such as the transposition of a weight."""
    if x in _known or not isinstance(x, Map) or x.body.op != "read":
        return _known.get(x)

    def viewed(part: Any) -> Any:
        if not isinstance(part, Tensor):
            return part
        source = x.body.detail
        return build(x.shape, lambda *i: x.inlined(i, lambda t, at: (part if t is source else t).at(*at)))

    found = _parts(x.body.detail)
    return found and Affine(*map(viewed, found))


def _varies_only_along(part: Any, dims: set[int]) -> bool:
    def inlined(x: Tensor, index: Index) -> expr.Expr:
        return x.inlined(index, inlined) if isinstance(x, Map) and x.body.op == "read" else x.at(*index)

    if not isinstance(part, Tensor):
        return True
    index = variables(part.shape)
    used = {
        atom for node in expr.walk(inlined(part, index)) for size in node.sizes for atom in sym.indices(size)
    }
    return used <= {sym.as_atom(index[dim]) for dim in dims}


def _by_channel(part: Any, dim: int) -> Any:
    if not isinstance(part, Tensor):
        return part
    return part.view([part.shape[dim]], lambda c: [c * (d == dim) for d in range(part.rank)]).to(F32)


def integer_product(
    x: Tensor, weight: Tensor, outputs: int, product: Callable[[Tensor, Tensor, int], Tensor], spread: int = 0
) -> Tensor | None:
    """`product` of two dequantized tensors, summed in int32; or None if they do not allow that.

    `outputs` is the dimension of `weight` that has the result's channels. `spread` dimensions follow the
    channels in the result. The third argument of `product` is the code that stands for zero.
    """
    a, b = _parts(x), _parts(weight)
    if (
        not a
        or not b
        or isinstance(a.zero, Tensor)
        or isinstance(a.scale, Tensor)
        or isinstance(b.zero, Tensor)
    ):
        return None
    terms = sym.product(size for dim, size in enumerate(weight.shape) if dim != outputs)
    a, b = _signed(a), _signed(b)
    if (
        b.zero != 0
        or not -128 <= a.zero < 128
        or sym.high(terms) > MAX_TERMS
        or not _varies_only_along(b.scale, {outputs})
    ):
        return None

    def spread_out(values: Tensor | float) -> Tensor | float:
        return values.reshape(values.numel, *[1] * spread) if isinstance(values, Tensor) else values

    total = product(a.codes, b.codes, int(a.zero))
    if a.zero:
        others = [dim for dim in range(weight.rank) if dim != outputs]
        total -= spread_out(reduce("add", b.codes, others) * int(a.zero))
    return total.to(F32) * spread_out(_by_channel(b.scale, outputs) * a.scale)


def _signed(parts: Affine) -> Affine:
    if parts.codes.dtype is DType.int8:
        return parts
    return Affine((parts.codes.to(I32) - 128).to(DType.int8), parts.scale, parts.zero - 128)
