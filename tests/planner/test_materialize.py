"""No graph makes a shader deeper or larger than a fixed limit."""

import itertools

import numpy as np
import pytest

from tests.graphs import Sketch


def assignments(g, x, rows):
    y = g("zeros", [rows, 8])
    for row in range(rows):
        y = g("select_scatter", y, g("select_copy.int", x, 0, -1 - row), 0, row)
    return y


def recurrence(g, x, rows):
    y, h = g("zeros", [rows, 8]), g("select_copy.int", x, 0, 0)
    for row in range(rows):
        h = g("add.Tensor", g("mul.Scalar", h, 0.5), g("select_copy.int", x, 0, row))
        y = g("select_scatter", y, h, 0, row)
    return y


def appended(g, x, rows):
    y = g("slice_copy.Tensor", x, 0, 0, 1)
    for row in range(1, rows):
        y = g("cat", [y, g("neg", g("slice_copy.Tensor", x, 0, row, row + 1))])
    return y


def shifted(g, x, rows):
    for _ in range(rows):
        x = g("constant_pad_nd", g("slice_copy.Tensor", x, 0, 1), [0, 0, 0, 1], 1.0)
    return x


def depth(source):
    return max(itertools.accumulate((char == "{") - (char == "}") for char in source))


@pytest.mark.parametrize("loop", [assignments, recurrence, appended, shifted])
def test_a_longer_loop_makes_more_shaders_and_no_larger_ones(loop):
    def sources(rows):
        g = Sketch()
        plan = g.plan(loop(g, g.input(rows, 8), rows), batch=False)
        return [shader.source for shader in plan.shaders]

    short, long = sources(50), sources(250)
    assert max(map(depth, long)) <= 24
    assert max(map(len, long)) <= 1.5 * max(map(len, short))
    assert sum(map(len, long)) <= 7.5 * sum(map(len, short))


def test_a_loop_of_assignments_gives_every_row():
    g = Sketch()
    x = g.input(140, 8)
    run = g.load(assignments(g, x, 140), recurrence(g, x, 40))
    for seed in (0, 1, 0):
        x = np.random.default_rng(seed).standard_normal((140, 8), np.float32)
        flipped, summed = run(x)
        np.testing.assert_array_equal(flipped, x[::-1])
        expected = list(itertools.accumulate(x[:40], lambda h, row: h * 0.5 + row, initial=x[0]))
        np.testing.assert_allclose(summed, expected[1:], rtol=1e-5, atol=1e-6)
