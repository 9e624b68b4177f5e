"""Attention on the matrix units, against float64."""

import numpy as np
import pytest

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.plan.target import best_shape
from etwgpu.shaders.kernels.attention import matrix_blocks
from etwgpu.shaders.kernels.attention.matrix_blocks import MatrixBlock
from tests.graphs import Sketch
from tests.shaders.running import runner_for

# A weight is rounded to float16, by up to 5e-4 of itself. The values reach about four.
TOLERANCE = {"rtol": 0, "atol": 2e-3}


def halves(random, *shape):
    """Float32 values that float16 holds exactly."""
    return random.standard_normal(shape).astype(np.float16).astype(np.float32)


def attend(q, k, v, bias=0.0):
    scores = q.astype("d") @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5 + bias
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    # A query that sees no key gives zero.
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def on_matrices(kernels, runner, **sizes):
    return [block for block in kernels.taken(runner, **sizes) if isinstance(block, MatrixBlock)]


def check_block(block, device, kernels, monkeypatch):
    monkeypatch.setattr(matrix_blocks, "candidates", lambda *_: [block])
    queries, keys = block.queries + 13, 301
    shapes = [(1, 2, queries, 22), (1, 2, keys, 22), (1, 2, keys, block.keys + 6)]
    g = Sketch()
    operands = [*(g.input(*shape) for shape in shapes), g.input(1, 1, queries, keys)]
    runner = runner_for(g, g("scaled_dot_product_attention", *operands), device=device, precision="f16")
    random = np.random.default_rng(0)
    sparse = np.where(random.random((queries, keys)) > 0.3, 0, -np.inf)
    sparse[:, :70] = sparse[:, 200:] = sparse[5] = -np.inf
    # Each row's maximum keeps rising at its own pace, or falling, so the sums are rescaled again and again.
    sloping = random.uniform(-1, 1, (queries, 1)) * np.arange(keys)
    one_late_key = np.where(np.arange(keys) == keys - 1, 0, -1e30) * np.ones((queries, 1))
    for bias in (sparse, sloping, one_late_key):
        q, k, v = (halves(random, *shape) for shape in shapes)
        bias = bias.astype("f")[None, None]
        np.testing.assert_allclose(*runner.run([q, k, v, bias]), attend(q, k, v, bias), **TOLERANCE)
    assert on_matrices(kernels, runner) == [block]


@pytest.mark.parametrize("sizes", [(2, 2, 2, 1), (2, 2, 2, 2)], ids=str)
def test_masks_and_maxima_that_rise(sizes, matrix_device, kernels, monkeypatch):
    shape = best_shape(matrix_device.target.matrices, "f16")
    rows, steps, *subgroups = sizes
    check_block(
        MatrixBlock(shape, rows * shape.m, steps * shape.k, *subgroups), matrix_device, kernels, monkeypatch
    )


@pytest.mark.slow
@pytest.mark.parametrize("sizes", matrix_blocks._BLOCKS, ids=str)
def test_every_block_of_a_gpu(sizes, matrix_device, kernels, monkeypatch):
    """Where a subgroup has fewer threads than a GPU's, it takes fewer queries."""
    shape = best_shape(matrix_device.target.matrices, "f16")
    queries, keys, down, across = sizes
    block = MatrixBlock(shape, min(queries, down * shape.lanes), keys, down, across)
    check_block(block, matrix_device, kernels, monkeypatch)


@pytest.mark.parametrize("head", [5, pytest.param(80, marks=pytest.mark.slow)])
def test_causal_with_shared_heads_at_live_lengths(head, matrix_device, kernels):
    length = sym.symbol("length", 1, 300, 40)
    g = Sketch()
    q, k, v = (g.input(2, heads, length, head) for heads in (4, 2, 2))
    attended = g("scaled_dot_product_attention", q, k, v, is_causal=True, enable_gqa=True)
    runner = runner_for(g, attended, device=matrix_device, precision="f16")
    random = np.random.default_rng(0)
    for n in (40, 1, 131):
        q, k, v = (halves(random, 2, heads, n, head) for heads in (4, 2, 2))
        expected = attend(q, k.repeat(2, 1), v.repeat(2, 1), np.triu(np.full((n, n), -np.inf), 1))
        np.testing.assert_allclose(*runner.run([q, k, v]), expected, **TOLERANCE)
        assert on_matrices(kernels, runner, length=n)


def test_a_nan_stays_in_its_row(matrix_device, kernels):
    g = Sketch()
    operands = (g.input(1, 1, 21, 16, dtype=DType.float16) for _ in range(3))
    runner = runner_for(
        g, g("scaled_dot_product_attention", *operands), device=matrix_device, precision="f16"
    )
    random = np.random.default_rng(0)
    for row in (3, 20):
        q, k, v = (halves(random, 1, 1, 21, 16).astype(np.float16) for _ in range(3))
        q[0, 0, row, 2] = np.nan
        np.testing.assert_allclose(*runner.run([q, k, v]), attend(q, k, v), **TOLERANCE)
    assert on_matrices(kernels, runner)
