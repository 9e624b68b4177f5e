"""Scaled dot-product attention."""

from etwgpu.errors import Unsupported
from etwgpu.ir.tensor import Tensor
from etwgpu.ops.blocks.attend import attend, share_heads
from etwgpu.ops.registry import lowers


@lowers("aten.scaled_dot_product_attention.default", whole=True)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Limit: no dropout."""
    if dropout_p:
        raise Unsupported(f"dropout_p={dropout_p}; export the model in eval mode")
    if enable_gqa:
        key, value = share_heads(key, query.shape[-3]), share_heads(value, query.shape[-3])
    return attend(query, key, value, attn_mask, scale, 0 if is_causal else None).to(query.dtype)
