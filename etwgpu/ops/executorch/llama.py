"""ExecuTorch's ops for language models. Their tensors are `[batch, position, head, width]`."""

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import I32, I64
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, full
from etwgpu.ops.blocks.attend import attend, share_heads
from etwgpu.ops.blocks.place import offset, place
from etwgpu.ops.registry import lowers

_BEYOND = "position {} is beyond a cache of {}"


@lowers("llama.update_cache.default")
def update_cache(value: Tensor, cache: Tensor, start_pos: Size) -> tuple[Tensor, Tensor]:
    def target(batch: Size, position: Size, *rest: Size) -> Expr:
        row = expr.checked(expr.of(start_pos, I64) + position, cache.shape[1], _BEYOND)
        return expr.after(row, offset((batch, row, *rest), cache.shape))

    return _written(value, cache, build(value.shape, target))


@lowers("llama.update_cache_with_indices.default")
def update_cache_at(value: Tensor, cache: Tensor, start_pos: Size, indices: Tensor) -> tuple[Tensor, Tensor]:
    def target(batch: Size, position: Size, *rest: Size) -> Expr:
        row = expr.checked(indices.at(batch, position), cache.shape[1], _BEYOND)
        return expr.after(row, offset((batch, row, *rest), cache.shape))

    return _written(value, cache, build(value.shape, target))


def _written(value: Tensor, cache: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The op's own result, which means nothing, and the new cache."""
    for dim in (0, 2, 3):
        shapes.same(value.shape[dim], cache.shape[dim], "the sizes of a cache and of its new rows")
    return full([1], 0, value.dtype), place("set", cache, offsets, value)


@lowers("llama.custom_sdpa.default")
def custom_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    start_pos: Size,
    attn_mask: Tensor | None = None,
    drpout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Limit: no dropout."""
    if drpout_p:
        raise Unsupported(f"the dropout is {drpout_p}; export the model in eval mode")
    q = query.transpose(1, 2)
    k, v = (share_heads(x.transpose(1, 2), q.shape[1]) for x in (key, value))
    # Without a mask, only the rows that have been written count.
    if attn_mask is None:
        start = expr.of(start_pos, I64).call("min", 2**30).call("max", -(2**30)).to(I32)

        def visible(i: Size, j: Size) -> Expr:
            return expr.of(j, I32) <= start + expr.of(i if is_causal else q.shape[2] - 1, I32)

        attn_mask = build((q.shape[2], k.shape[2]), visible)
    return attend(q, k, v, attn_mask, scale).transpose(1, 2).to(query.dtype)


@lowers("llama.sdpa_with_kv_cache.default")
def sdpa_with_kv_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    start_pos: Size,
    seq_len: Size,
    attn_mask: Tensor | None = None,
    drpout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> list[Tensor]:
    """Limit: no dropout."""
    caches = [update_cache(x, cache, start_pos)[1] for x, cache in ((key, key_cache), (value, value_cache))]
    return [
        custom_sdpa(query, caches[0], caches[1], start_pos, attn_mask, drpout_p, is_causal, scale),
        *caches,
    ]
