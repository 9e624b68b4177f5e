import numpy as np
import pytest

from etwgpu.ir import sym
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


@pytest.mark.parametrize(
    "config", [*decode._FOR_ONE_HEAD, decode._SMALL], ids=lambda c: "x".join(map(str, c))
)
def test_every_way_to_share_out_the_keys(config, kernels, monkeypatch):
    monkeypatch.setattr(decode, "_FOR_ONE_HEAD", [])
    monkeypatch.setattr(decode, "_SMALL", config)
    check_attention(2, kernels, config)


@pytest.mark.parametrize(
    ("sharing", "config", "target"),
    [
        (4, decode._FOR_SEVERAL[0], {}),
        (3, decode._SMALL, {"subgroup": 0}),
        *(pytest.param(7, config, {}, marks=pytest.mark.slow) for config in decode._FOR_SEVERAL),
    ],
)
def test_heads_with_the_same_keys_read_them_together_in_pieces(sharing, config, target, monkeypatch):
    monkeypatch.setattr(decode, "_FOR_SEVERAL", [])
    monkeypatch.setattr(decode, "_SMALL", config)
    monkeypatch.setattr(decode, "FEW_KEYS", 1000)
    g = Sketch()
    batch, keys = sym.symbol("batch", 1, 4, 2), sym.symbol("keys", 1, 2000, 500)
    q, k, v = (
        g.input(batch, 2 * sharing, 1, DEPTH),
        g.input(batch, 2, keys, DEPTH),
        g.input(batch, 2, keys, WIDTH),
    )
    mask = g.input(batch, 1, 1, keys, dtype=DType.bool)
    result = g("relu", g("scaled_dot_product_attention", q, k, v, mask, enable_gqa=True))
    runner = runner_for(g, result, target={"software": False, **target})
    random = np.random.default_rng(0)
    # One kernel for few keys, one for a single piece, and two for several, of which some may be empty.
    for count, length, first, dispatches in (
        (1, 50, 7, 1),
        (3, 200, 0, 1),
        (2, 1500, 333, 2),
        (1, 900, 898, 2),
    ):
        q, k, v = (
            random.standard_normal((count, *shape), np.float32)
            for shape in ((2 * sharing, 1, DEPTH), (2, length, DEPTH), (2, length, WIDTH))
        )
        visible = np.arange(length) >= first + np.arange(count).reshape(-1, 1, 1, 1)
        weights = np.exp(q @ k.repeat(sharing, 1).mT / DEPTH**0.5) * visible
        expected = np.maximum(weights / weights.sum(-1, keepdims=True) @ v.repeat(sharing, 1), 0)
        np.testing.assert_allclose(*runner.run([q, k, v, visible]), expected, rtol=1e-5, atol=1e-5)
        labels = [
            t.dispatch.label for t in runner.profile([q, k, v, visible]) if "decode" in t.dispatch.label
        ]
        assert len(labels) == dispatches and labels[0].startswith(f"decode {1 if length == 50 else sharing}x")
