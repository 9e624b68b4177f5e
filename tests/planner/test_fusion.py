"""What shares a kernel, and what the device's limits keep apart."""

import numpy as np
import pytest

from etwgpu.plan.target import Target
from tests.graphs import Sketch, live


def test_ten_elementwise_ops_and_views_are_one_dispatch():
    g = Sketch()
    z = g("permute_copy", g("relu", g("add.Tensor", g.input(6, 9), g.input(9))), [1, 0])
    z = g("view_copy", g("slice_copy.Tensor", g("sigmoid", g("mul.Scalar", z, 2)), 0, 1), [-1])
    assert len(live(g.plan(g("sqrt", g("abs", g("sub.Scalar", z, 1)))))) == 1


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("_softmax", [1, False]),
        ("_log_softmax", [1, False]),
        ("native_layer_norm", [[70], None, None, 1e-5]),
        ("rms_norm", [[70]]),
    ],
)
def test_a_softmax_or_norm_is_one_dispatch(op, args):
    g = Sketch()
    assert len(live(g.plan(g(op, g.input(5, 70), *args)))) == 1


def test_a_gate_is_one_dispatch_for_a_single_row():
    g = Sketch()
    x = g.input(1, 256)
    gate, up = (g("linear", x, g.weight(512, 256)) for _ in range(2))
    assert len(live(g.plan(g("mul.Tensor", g("silu", gate), up)))) == 1


def test_equal_reductions_are_computed_once():
    g = Sketch()
    x = g.input(64, 64)
    results = [g("cumsum", g("sub.Tensor", x, g("amax", x, [0], True)), 1) for _ in range(3)]
    assert len(live(g.plan(*results, batch=False))) == 2


def test_a_kernel_with_more_inputs_than_bindings_is_split():
    g = Sketch()
    total, *others = parts = [g.input(3, 5) for _ in range(20)]
    for other in others:
        total = g("add.Tensor", total, other)
    results = g("cat", parts), total
    assert max(len(step.buffers) for step in g.plan(*results, target=Target()).steps) <= 8
    run = g.load(*results)
    for seed in (0, 1, 0):
        arrays = np.random.default_rng(seed).integers(-9, 9, (20, 3, 5)).astype(np.float32)
        joined, summed = run(*arrays)
        np.testing.assert_array_equal(joined, arrays.reshape(60, 5))
        np.testing.assert_array_equal(summed, arrays.sum(0))
