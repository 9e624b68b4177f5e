"""Norms and gates around a product of one row take no dispatch of their own."""

import numpy as np
import pytest

from tests.graphs import I64, Sketch, live
from tests.shaders.running import int4_weight, runner_for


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
