"""Attention over heads of any size, with masks and shared heads."""

import math

from etwgpu.ir import expr, shapes
from etwgpu.ir.primitives import DOT, Attention
from etwgpu.ir.promotion import BOOL
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, where
from etwgpu.ops.blocks.reduce import matmul, reduce

# The fused kernel keeps whole heads in workgroup memory, of which a device may have only 16 KiB.
MAX_HEAD = 256


def heads_fit(*sizes: Size) -> bool:
    return all(isinstance(size, int) and 0 < size <= MAX_HEAD for size in sizes)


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
    if mask is not None:
        mask = where(mask, 0.0, -math.inf) if mask.dtype is BOOL else mask.widen()
        mask = mask.expand(*q.shape[:-1], keys)
    if scale is None and isinstance(depth, int):
        scale = max(depth, 1) ** -0.5
    if heads_fit(depth, v.shape[-1]) and scale is not None and q.numel != 0 and keys != 0:
        if mask is None:
            return Attention(q, k, v, DOT * scale, (), causal, empty_row_value)
        return Attention(
            q, k, v, DOT * scale + expr.parameter(1, mask.dtype), (mask,), causal, empty_row_value
        )

    scores = matmul(q, k.transpose())
    scores = scores * (build((), lambda: expr.of(depth, q.dtype).call("rsqrt")) if scale is None else scale)
    scores = scores if mask is None else scores + mask
    if causal is not None:
        scores = where(
            build(scores.shape[-2:], lambda i, j: expr.of(j <= i + causal, BOOL)), scores, -math.inf
        )
    row_max = reduce("max", scores, [-1])
    weights = (scores - row_max).call("exp")
    return matmul(where(row_max.eq(-math.inf), empty_row_value, weights / reduce("add", weights, [-1])), v)


def share_heads(x: Tensor, heads: Size) -> Tensor:
    """Repeats each key or value head for its group of query heads."""
    own = x.shape[-3]
    shapes.same(heads // own * own, heads, "the query heads and a whole number of key heads")
    return x.reindex(-3, heads, lambda head: head // (heads // own))
