import numpy as np
import pytest

from etwgpu.ir.dtype import DType
from etwgpu.shaders.kernels.attention import decode, prefill
from tests.graphs import Sketch
from tests.shaders.running import runner_for

HEADS, KEYS, DEPTH, WIDTH = 2, 150, 22, 16


def check_attention(queries, kernels, config):
    g = Sketch()
    shapes = [(1, HEADS, queries, DEPTH), (1, HEADS, KEYS, DEPTH), (1, HEADS, KEYS, WIDTH)]
    operands = [*(g.input(*shape) for shape in shapes), g.input(queries, KEYS, dtype=DType.bool)]
    runner = runner_for(g, g("scaled_dot_product_attention", *operands))
    random = np.random.default_rng(0)
    for first, stop in ((0, KEYS), (37, 120), (KEYS - 1, KEYS)):
        q, k, v = (random.standard_normal(shape, np.float32) for shape in shapes)
        visible = np.zeros((queries, KEYS), bool)
        visible[:, first:stop] = random.random((queries, stop - first)) > 0.3
        weights = np.exp(q @ k.swapaxes(2, 3) / DEPTH**0.5) * visible
        # A query that sees no key gives zero.
        expected = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ v
        np.testing.assert_allclose(*runner.run([q, k, v, visible]), expected, rtol=1e-5, atol=1e-5)
    assert kernels.taken(runner) == {config}


@pytest.mark.parametrize("block", [*prefill._BLOCKS, *prefill._SMALL], ids=str)
def test_every_block_of_queries(block, kernels, monkeypatch):
    monkeypatch.setattr(prefill, "_blocks", lambda *_: [block])
    check_attention(101, kernels, block)


@pytest.mark.parametrize("config", [*decode._LARGE, *decode._SMALL], ids=lambda c: "x".join(map(str, c)))
def test_every_way_to_share_out_the_keys(config, kernels, monkeypatch):
    for table in ("_LARGE", "_SMALL"):
        monkeypatch.setattr(decode, table, [config])
    check_attention(2, kernels, config)
