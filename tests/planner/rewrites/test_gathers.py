"""A product or attention reads gathered rows where they lie."""

import numpy as np
import pytest

from etwgpu import InputError
from etwgpu.ir.dtype import DType
from tests.graphs import I64, MIB, Sketch, memory


def paged(g, cache, table, sequences, heads, width):
    tokens = g("view_copy", g("index.Tensor", cache, [table]), [sequences, -1, heads, width])
    return g("permute_copy", tokens, [0, 2, 1, 3])


@pytest.mark.parametrize("written", [False, True], ids=["as it is", "after a write"])
def test_attention_over_gathered_pages_does_not_copy_them(written):
    g = Sketch()
    query, table, mask = (
        g.input(8, 32, 1, 64),
        g.input(8, 256, dtype=I64),
        g.input(8, 1, 1, 4096, dtype=DType.bool),
    )
    caches = [g.state(2048, 16, 8, 64) for _ in "kv"]
    for n, cache in enumerate(caches if written else ()):
        slots = g(
            "index_copy", g("view_copy", cache, [-1, 8, 64]), 0, g.input(8, dtype=I64), g.input(8, 8, 64)
        )
        caches[n] = g("view_copy", slots, [2048, 16, 8, 64])
        g.update(cache, caches[n])
    keys, values = (paged(g, cache, table, 8, 8, 64) for cache in caches)
    assert memory(g.plan(g("scaled_dot_product_attention", query, keys, values, mask, enable_gqa=True))) < MIB


def experts(g, codes, scales, chosen, shape, gather_first):
    count, rows, depth = shape
    codes = g("view_copy", g("etwgpu.unpack_int4.default", codes, [count * rows, depth]), list(shape))
    if gather_first:
        codes, scales = (g("index.Tensor", x, [chosen]) for x in (codes, scales))
    weights = g("torchao.dequantize_affine.default", codes, [1, 1, 32], scales)
    return g("permute_copy", weights if gather_first else g("index.Tensor", weights, [chosen]), [0, 2, 1])


@pytest.mark.parametrize("gather_first", [False, True])
def test_8_of_64_int4_experts_do_not_expand(gather_first):
    g = Sketch()
    codes, scales = g.weight(64 * 1024, 1024, dtype=DType.uint8), g.weight(64, 1024, 64)
    weights = experts(g, codes, scales, g.input(8, dtype=I64), (64, 1024, 2048), gather_first)
    assert memory(g.plan(g("bmm", g.input(8, 1, 2048), weights))) < MIB


@pytest.mark.parametrize(("gather_first", "tokens"), [(False, 1), (True, 1), (True, 9)])
def test_chosen_experts_multiply_right(gather_first, tokens):
    rng, g = np.random.default_rng(0), Sketch()
    packed = rng.integers(0, 256, (5 * 12, 32), np.uint8)
    scales = rng.integers(1, 5, (5, 12, 2)).astype(np.float32)
    weights = experts(
        g, g.constant(packed), g.constant(scales), g.input(3, dtype=I64), (5, 12, 64), gather_first
    )
    run = g.load(g("bmm", g.input(3, tokens, 64), weights))
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(5, 12, 64) - np.float32(8)
    for chosen in ([4, 0, 4], [-1, 2, 1], [4, 0, 4]):
        x = rng.integers(-3, 4, (3, tokens, 64)).astype(np.float32)
        np.testing.assert_array_equal(run(chosen, x)[0], x @ (codes * scales.repeat(32, -1))[chosen].mT)


def test_a_bad_page_is_an_error_even_where_the_mask_hides_it():
    rng, g = np.random.default_rng(0), Sketch()
    cache = rng.standard_normal((6, 4, 2, 8), np.float32)
    keys = paged(g, g.constant(cache), g.input(1, 3, dtype=I64), 1, 2, 8)
    run = g.load(
        g("scaled_dot_product_attention", g.input(1, 2, 1, 8), keys, keys, g.input(12, dtype=DType.bool))
    )
    query, visible = rng.standard_normal((1, 2, 1, 8), np.float32), np.arange(12) < 7
    for table in ([5, 1, 0], [2, 2, 3], [5, 1, 0]):
        seen = cache[table].reshape(12, 2, 8)[:7].swapaxes(0, 1)
        weights = np.exp(query @ seen.mT / 8**0.5)
        expected = weights / weights.sum(-1, keepdims=True) @ seen
        np.testing.assert_allclose(run([table], query, visible)[0], expected, rtol=1e-4, atol=1e-6)
    with pytest.raises(InputError, match="index 6 is out of range"):
        run([[5, 1, 6]], query, visible)
