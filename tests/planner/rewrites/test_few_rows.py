"""Norms and gates around a product of one row take no dispatch of their own."""

import numpy as np
import pytest

from etwgpu import InputError
from etwgpu.ir.dtype import DType
from tests.graphs import I64, Sketch, live
from tests.shaders.running import int4_weight, runner_for, small


def rms_norm(g, x, weight):
    mean = g("mean.dim", g("pow.Tensor_Scalar", x, 2), [-1], True)
    return g("mul.Tensor", weight, g("mul.Tensor", x, g("rsqrt", g("add.Tensor", mean, 1e-5))))


def normed(x, weight):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 1e-5) * weight


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_norm_and_a_gate_are_one_dispatch_even_for_inputs_beyond_float16(precision):
    g, random = Sketch(), np.random.default_rng(0)
    weight = random.standard_normal(96, np.float32) / 50
    x = rms_norm(g, g("add.Tensor", g.input(1, 1, 96), g.input(1, 1, 96)), g.constant(weight))
    (gate, gate_values), (up, up_values) = (int4_weight(g, random, 20, 96) for _ in range(2))
    runner = runner_for(
        g, g("mul.Tensor", g("silu", g("linear", x, gate)), g("linear", x, up)), precision=precision
    )
    for size in (1, 1e7, 0, 1e-4):
        a, b = random.standard_normal((2, 1, 1, 96), np.float32) * np.float32(size)
        y = normed(a + b, weight)
        expected = silu(y @ gate_values.T) * (y @ up_values.T)
        np.testing.assert_allclose(*runner.run([a, b]), expected, rtol=1e-4, atol=1e-5)
    assert runner.dispatches == 1


def test_a_norm_over_other_elements_than_the_products_stays():
    g, random = Sketch(), np.random.default_rng(0)
    weight, matrix = random.standard_normal(8, np.float32), random.standard_normal((5, 32), np.float32)
    heads = rms_norm(g, g.input(1, 4, 8), g.constant(weight))
    run = g.load(g("linear", g("view_copy", heads, [1, 32]), g.constant(matrix)))
    for x in random.standard_normal((2, 1, 4, 8), np.float32):
        np.testing.assert_allclose(*run(x), normed(x, weight).reshape(1, 32) @ matrix.T, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("gate", "up"), [((0, 12, 1), (12, 24, 1)), ((0, 24, 2), (1, 24, 2))], ids=["halves", "interleaved"]
)
def test_the_gate_of_chosen_experts_is_their_products_epilogue(gate, up):
    g, random = Sketch(), np.random.default_rng(0)
    experts = random.standard_normal((5, 24, 16), np.float32)
    chosen = g("permute_copy", g("index.Tensor", g.constant(experts), [g.input(3, dtype=I64)]), [0, 2, 1])
    both = g("squeeze_copy.dim", g("bmm", g.input(3, 1, 16), chosen), 1)
    result = g(
        "mul.Tensor", g("silu", g("slice_copy.Tensor", both, 1, *gate)), g("slice_copy.Tensor", both, 1, *up)
    )
    assert [step.label.split()[0] for step in live(g.plan(result))] == ["map", "gemv"]
    run = g.load(result)
    for ids in ([4, 0, 4], [1, 2, 3]):
        x = random.standard_normal((3, 1, 16), np.float32)
        y = (x @ experts[ids].mT)[:, 0]
        expected = silu(y[:, slice(*gate)]) * y[:, slice(*up)]
        np.testing.assert_allclose(*run(ids, x), expected, rtol=1e-4, atol=1e-5)


def turned(x, interleaved):
    """Each pair of the last dimension, a quarter turn on."""
    if interleaved:
        return np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return np.concatenate([-x[..., 4:], x[..., :4]], -1)


def rope(g, x, cos, sin, interleaved):
    parts = [(0, 8, 2), (1, 8, 2)] if interleaved else [(0, 4), (4, 8)]
    first, second = (g("slice_copy.Tensor", x, -1, *part) for part in parts)
    halves = [g("neg", second), first]
    if interleaved:
        halves = [g("unsqueeze_copy", half, -1) for half in halves]
    other = g("view_copy", g("cat", halves, -1), [1, 3, 8])
    return g("add.Tensor", g("mul.Tensor", x, cos), g("mul.Tensor", other, sin))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_rope_and_the_write_to_a_cache_are_the_epilogue_of_their_products(interleaved, dtype):
    g, random = Sketch(), np.random.default_rng(0)
    x, cos, sin, slot = g.input(1, 64), g.input(8), g.input(8), g.input(1, dtype=I64)
    (to_query, query_values), (to_key, key_values) = (int4_weight(g, random, 24, 64) for _ in range(2))
    query, key = (
        rope(g, g("view_copy", g("linear", x, weight), [1, 3, 8]), cos, sin, interleaved)
        for weight in (to_query, to_key)
    )
    expected_cache = small(random, 5, 3, 8, dtype=dtype)
    cache = g.state(initial=expected_cache)
    written = g("index_put", cache, [slot], g("_to_copy", key, dtype=DType[np.dtype(dtype).name]))
    g.update(cache, written)
    runner = runner_for(g, g("sum.dim_IntList", query, [1]), g("sum.dim_IntList", written, [1]))
    for at in (3, 0, -1, 3):
        inputs = [small(random, 1, 64), small(random, 8), small(random, 8), np.array([at])]
        heads = ((inputs[0] @ values.T).reshape(3, 8) for values in (query_values, key_values))
        expected, expected_cache[at] = (y * inputs[1] + turned(y, interleaved) * inputs[2] for y in heads)
        found, sums = runner.run(inputs)
        np.testing.assert_array_equal(found[0], expected.sum(0))
        np.testing.assert_array_equal(sums, expected_cache.sum(1))
    # The map checks the slot, and the sums are this test's.
    assert [step.label.split()[0] for step in live(runner.plan)] == ["gemv", "map", "gemv", "reduce"]
    with pytest.raises(InputError, match="out of"):
        runner.run([*inputs[:3], np.array([5])])


def test_a_product_does_not_write_to_the_state_that_it_reads():
    g, random = Sketch(), np.random.default_rng(0)
    expected = small(random, 512, 512)
    matrix = g.state(initial=expected)
    row = g("linear", g.input(1, 512), matrix)
    written = g("index_put", matrix, [g.input(1, dtype=I64)], row)
    g.update(matrix, written)
    run = g.load(g("sum.dim_IntList", written, [0]))
    for at in (511, 0):
        x = small(random, 1, 512)
        expected[at] = x @ expected.T
        np.testing.assert_array_equal(*run(x, [at]), expected.sum(0))
