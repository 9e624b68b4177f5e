"""Attention over heads of any size, with masks and shared heads."""

import math
import weakref

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Attention
from etwgpu.ir.promotion import BOOL, I32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, where
from etwgpu.ops.blocks.reduce import matmul, reduce

# The fused kernel keeps whole heads in workgroup memory, of which a device may have only 16 KiB.
MAX_HEAD = 256
LONG = 256
# A key with a bias this low gets no weight, unless all are so low.
HIDDEN = -1e30
_known_key_ranges: weakref.WeakValueDictionary[Tensor, Tensor] = weakref.WeakValueDictionary()


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: Size | None = None,
    empty_row_value: float = 0.0,
) -> Tensor:
    """See `Attention`. The mask is added, or is true where a key is visible."""
    depth = shapes.same(q.shape[-1], k.shape[-1], "the head sizes of query and key")
    keys = shapes.same(k.shape[-2], v.shape[-2], "the lengths of key and value")
    batch = shapes.broadcast(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    q, k, v = (
        x.expand(*batch, *tail).widen()
        for x, tail in ((q, (q.shape[-2], depth)), (k, (keys, depth)), (v, (keys, v.shape[-1])))
    )
    key_range = None
    if mask is not None:
        mask = where(mask, 0.0, -math.inf) if mask.dtype is BOOL else mask.widen()
        # Finding the visible keys takes a pass over the mask, which pays if many heads share it.
        is_long = sym.typical(keys) >= LONG or (keys != q.shape[-2] and sym.low(q.shape[-2]) == 1)
        if (
            is_long
            and mask.shape[-1:] == (keys,)
            and keys != 0
            and mask.numel != sym.product(q.shape[:-1]) * keys
        ):
            key_range = _key_range(mask).expand(*q.shape[:-1], 2)
        mask = mask.expand(*q.shape[:-1], keys)
    if scale is None and isinstance(depth, int):
        scale = max(depth, 1) ** -0.5
    heads_fit = all(isinstance(size, int) and 0 < size <= MAX_HEAD for size in (depth, v.shape[-1]))
    if heads_fit and scale is not None and q.numel != 0 and keys != 0:
        return Attention(q, k, v, mask, scale, causal, empty_row_value, key_range)

    scores = matmul(q, k.transpose())
    scores = scores * (build((), lambda: expr.of(depth, q.dtype).call("rsqrt")) if scale is None else scale)
    scores = scores if mask is None else scores + mask
    if causal is not None:
        scores = where(
            build(scores.shape[-2:], lambda i, j: expr.of(j <= i + causal, BOOL)), scores, -math.inf
        )
    peak = reduce("max", scores, [-1])
    weights = (scores - peak).call("exp")
    return matmul(where(peak.eq(-math.inf), empty_row_value, weights / reduce("add", weights, [-1])), v)


def _key_range(bias: Tensor) -> Tensor:
    """See `Attention`. A row with no visible key leaves none out. The layers of a model share the answer."""
    keys = bias.shape[-1]

    def distance(*index: Size) -> Expr:
        *row, end, key = index
        hidden = bias.at(*row, key) < HIDDEN
        return expr.select(hidden, 2**31 - 1, expr.of(sym.where(end, keys - 1 - key, key), I32))

    if (known := _known_key_ranges.get(bias)) is None:
        least = reduce("min", build((*bias.shape[:-1], 2, keys), distance), [-1]).without(-1)
        known = _known_key_ranges[bias] = where(least < keys, least, 0).materialized()
    return known


def share_heads(x: Tensor, heads: Size) -> Tensor:
    """KernelMemo each key or value head for its group of query heads."""
    own = x.shape[-3]
    shapes.same(heads // own * own, heads, "the query heads and a whole number of key heads")
    return x.reindex(-3, heads, lambda head: head // (heads // own))
