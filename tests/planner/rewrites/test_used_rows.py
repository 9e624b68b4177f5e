"""Only the rows that are used are computed."""

import numpy as np
import pytest

from etwgpu.ir import sym
from tests.graphs import I64, Sketch, flops

ACTIVATIONS = {
    **{
        name: lambda g, h, name=name: g(name, h) for name in ("gelu", "hardswish", "elu", "leaky_relu", "erf")
    },
    "softmax": lambda g, h: g("_softmax", h, -1, False),
    "cumsum": lambda g, h: g("cumsum", h, -1),
    "glu": lambda g, h: g("repeat", g("glu", h), [1, 1, 2]),
    "heads": lambda g, h: g("view_copy", g("flip", g("view_copy", h, [2, -1, 8, 128]), [2]), [2, -1, 1024]),
    "norm": lambda g, h: g("native_layer_norm", h, [1024], None, None, 1e-5),
    "decomposed": lambda g, h: g("view_copy", g("relu", g("view_copy", h, [-1, 1024])), [2, -1, 1024]),
}


def block(g, rows, activation):
    x = g.input(2, rows, 256)
    h = activation(g, g("linear", x, g.weight(1024, 256)))
    return g("add.Tensor", x, g("linear", h, g.weight(256, 1024)))


@pytest.mark.parametrize("rows", [512, sym.symbol("rows", 1, 4096, 512)], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_last_row_takes_the_same_arithmetic_under_any_activation(activation, rows):
    g = Sketch()
    assert (
        flops(g.plan(g("select_copy.int", block(g, rows, ACTIVATIONS[activation]), 1, -1))) == 8 * 256 * 1024
    )


@pytest.mark.parametrize(
    ("cut", "count"),
    [
        (lambda g, y: g("slice_copy.Tensor", y, 1, -3), 3),
        (lambda g, y: g("slice_copy.Tensor", y, 1, 0, None, 64), 8),
        (lambda g, y: g("index_select", y, 1, g.input(5, dtype=I64)), 5),
        (lambda g, y: g("index.Tensor", y, [g("arange", 2), g.input(2, dtype=I64)]), 2),
    ],
    ids=["slice", "stride", "index", "one for each sequence"],
)
def test_any_way_to_take_rows_counts(cut, count):
    g = Sketch()
    assert flops(g.plan(cut(g, block(g, 512, ACTIVATIONS["gelu"])))) == count * 8 * 256 * 1024


def test_rows_that_another_result_needs_are_computed_once():
    g = Sketch()
    y = block(g, 512, ACTIVATIONS["gelu"])
    assert flops(g.plan(g("select_copy.int", y, 1, -1), y)) == 512 * 8 * 256 * 1024


@pytest.mark.parametrize("causal", [False, True])
def test_the_last_queries_of_attention_see_their_own_keys(causal):
    rng, g = np.random.default_rng(0), Sketch()
    weight = rng.standard_normal((8, 8), np.float32) / 3
    x = g.input(2, sym.symbol("rows", 3, 64, 20), 8)
    attended = g("scaled_dot_product_attention", g("linear", x, g.constant(weight)), x, x, None, 0.0, causal)
    run = g.load(g("slice_copy.Tensor", g("linear", attended, g.constant(weight)), 1, -3, -1))
    for rows in (20, 3, 64, 20):
        x = rng.standard_normal((2, rows, 8), np.float32)
        weights = np.exp(x @ weight.T @ x.mT / 8**0.5) * (np.tri(rows) if causal else 1)
        expected = weights / weights.sum(-1, keepdims=True) @ x @ weight.T
        np.testing.assert_allclose(run(x)[0], expected[:, -3:-1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("mix", "expected"),
    [
        (lambda g, h: g("mean.dim", h, [1], True), lambda h: h.mean(1, keepdims=True)),
        (lambda g, h: g("cumsum", h, 1), lambda h: h.cumsum(1)),
        (lambda g, h: g("permute_copy", h, [0, 2, 1]), lambda h: h.mT),
        (lambda g, h: g("flip", h, [1]), lambda h: h[:, ::-1]),
        (lambda g, h: g("select_copy.int", g("mean.dim", h, [2]), 0, 0), lambda h: h.mean(2)[0]),
        (lambda g, h: g("view_copy", g("arange", 64), [8, 8]), lambda h: np.arange(64).reshape(8, 8)),
    ],
    ids=["mean", "cumsum", "transpose", "flip", "column", "table"],
)
def test_rows_that_meet_are_all_computed(mix, expected):
    rng, g = np.random.default_rng(0), Sketch()
    weight = rng.integers(-2, 3, (8, 8)).astype(np.float32)
    h = g("linear", g.input(2, 8, 8), g.constant(weight))
    run = g.load(g("select_copy.int", g("linear", g("sub.Tensor", h, mix(g, h)), g.constant(weight)), 1, -2))
    for _ in range(3):
        x = rng.integers(-3, 4, (2, 8, 8)).astype(np.float32)
        h = x @ weight.T
        np.testing.assert_array_equal(run(x)[0], ((h - expected(h)) @ weight.T)[:, -2])
