"""Chooses a language model's next tokens. Each row of logits is a sequence, with settings of its own."""

import math

from etwgpu.ir import expr, shapes
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import F32, I32, I64
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, pointwise, where
from etwgpu.ops.aten.indexing import gather
from etwgpu.ops.aten.random import GOLDEN
from etwgpu.ops.aten.sort import order_key, topk
from etwgpu.ops.blocks.place import place
from etwgpu.ops.blocks.reduce import reduce
from etwgpu.ops.blocks.scan import scan
from etwgpu.ops.registry import lowers


@lowers("etwgpu.draw.default")
def draw(logits: Tensor, temperatures: Tensor, seeds: Tensor) -> Tensor:
    """Limit: only in `generate`.

    The largest logit after Gumbel noise is a draw from their softmax, and needs no sum and no sort.
    """

    def claim(row: Size, token: Size) -> Expr:
        bits = (seeds.at(row) + expr.of(token, I64) * GOLDEN).call("scramble").to(I32) & 2**31 - 1
        # An unlikely token needs a tiny number to win, and those are exact.
        uniform = ((bits.to(F32) + 0.5) * 2.0**-31).call("min", 1 - 2.0**-24)
        noise = -(-(-uniform).call("log1p")).call("log")
        logit, temperature = logits.at(row, token).to(F32), temperatures.at(row)
        score = expr.branch(temperature > 0, logit + temperature * noise, logit)
        # Of equal scores, the first wins.
        return order_key(score).to(I64) * 2**32 + (2**31 - 1 - token)

    best = reduce("max", build(logits.shape, claim), [1]).without(1)
    return (2**31 - 1 - best.to(I32)).to(I64)


@lowers("etwgpu.adjust_logits.default")
def adjust_logits(logits: Tensor, tokens: Tensor, changes: Tensor, allowed: Tensor) -> Tensor:
    """Limit: only in `generate`.

    A row names some distinct `tokens`, or -1. Each has two `changes`: a repetition penalty, and a bias.
    `allowed` has a bit for each token.
    """
    old = gather(logits, 1, tokens.call("max", 0))
    penalty, bias = (changes.narrow(2, n, 1).without(2) for n in range(2))
    new = where(old < 0, old * penalty, old / penalty) + bias
    offsets = build(
        tokens.shape, lambda row, n: tokens.at(row, n).to(I32) + shapes.flatten((row, 0), logits.shape)
    )
    changed = place("set", logits, where(tokens < 0, -1, offsets), new)
    bits = build(
        logits.shape, lambda row, token: allowed.at(row, token // 32) >> expr.of(token % 32, I32) & 1
    )
    return where(bits.eq(1), changed, -math.inf)


@lowers("etwgpu.prefer_group.default")
def prefer_group(logits: Tensor, groups: Tensor) -> Tensor:
    """Limit: only in `generate`.

    A row's group are the tokens from its number on. If they are together likelier than any other, only they
    stay. Whisper so chooses its timestamps.
    """
    is_member = build(logits.shape, lambda row, token: expr.of(token, I32) >= groups.at(row, 0))
    best = reduce("max", logits, [1])
    together = reduce("add", where(is_member, (logits - best).call("exp"), 0.0), [1])
    rival = (reduce("max", where(is_member, -math.inf, logits), [1]) - best).call("exp")
    return where(is_member | (together <= rival), logits, -math.inf)


@lowers("etwgpu.truncate_logits.default")
def truncate_logits(logits: Tensor, temperatures: Tensor, limits: Tensor, sorted_count: Size) -> Tensor:
    """Limit: only in `generate`.

    A row's `limits` are top-k or 0, top-p and min-p, which apply in that order. `sorted_count` is at least
    each top-k, and the whole row if there is a top-p without a top-k.
    """
    values, _ = topk(logits, sorted_count)
    top_k, top_p, min_p = (limits.narrow(1, n, 1) for n in range(3))
    temperature = temperatures.unsqueeze(1).call("max", 1e-6)
    best = values.narrow(1, 0, 1)
    ranks = build([sorted_count], lambda n: expr.of(n, I32).to(F32))
    counts = top_k.eq(0) | (ranks < top_k)
    weights = where(counts, ((values - best) / temperature).call("exp"), 0.0)
    # The last token that stays is the first with which the weights reach top-p.
    stays = counts & (top_p.eq(1) | (scan("add", weights) - weights < top_p * reduce("add", weights, [1])))
    last = reduce("min", where(stays, values, best), [1])
    by_rank = where(top_k.eq(0) & top_p.eq(1), -math.inf, last)
    by_share = pointwise(
        lambda x, t, p: expr.branch(p > 0, x + t * p.call("log"), -math.inf), best, temperature, min_p
    )
    return where(logits < by_rank.call("max", by_share.call("min", best)), -math.inf, logits)
