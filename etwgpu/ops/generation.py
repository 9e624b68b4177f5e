"""Chooses a language model's next token."""

from etwgpu.ir import expr, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.promotion import I32
from etwgpu.ir.tensor import Tensor, build, where
from etwgpu.ops.aten.indexing import gather
from etwgpu.ops.aten.sort import topk
from etwgpu.ops.blocks.reduce import reduce
from etwgpu.ops.blocks.scan import scan
from etwgpu.ops.registry import lowers


@lowers("etwgpu.sample.default")
def sample(logits: Tensor, settings: Tensor, top_k: int) -> Tensor:
    """Limit: only in `generate`.

    `settings` holds the temperature, top-p and a uniform random number. The result is `[1, 1]`.
    """
    logits = logits.reshape(1, logits.numel).widen()
    if top_k == 1:
        return _best(logits)
    temperature, top_p, uniform = (settings.narrow(0, n, 1) for n in range(3))
    values, tokens = topk(logits, sym.min(top_k or logits.numel, logits.numel))
    weights = ((values - values.narrow(1, 0, 1)) / temperature).call("exp")
    running = scan("add", weights)
    total = running.narrow(1, running.shape[1] - 1, 1)
    # The last token that counts is the first whose running weight reaches top-p.
    last = reduce("add", (running < total * top_p).to(I32), [1])
    mass = reduce("min", where(running >= total * top_p, running, total), [1])
    chosen = reduce("add", (running <= mass * uniform).to(I32), [1]).call("min", last)
    return gather(tokens, 1, chosen.call("min", running.shape[1] - 1))


def _best(logits: Tensor) -> Tensor:
    """In two dispatches: each block's peak and its place, and then the first block with the highest."""
    count = logits.numel
    blocks = build(
        (sym.ceil_div(count, 1024), 1024),
        lambda row, at: expr.branch(row * 1024 + at < count, logits.at(0, row * 1024 + at), -float("inf")),
    )
    places = build(blocks.shape, lambda row, at: expr.of(sym.min(row * 1024 + at, count - 1), I32))
    for dim in (1, 0):
        peak = reduce("max", blocks, [dim])
        claims = where(blocks.eq(peak) | blocks.call("isnan"), places, 2**31 - 1)
        blocks = peak
        places = reduce("min", claims, [dim])
    return places.to(DType.int64)
