"""Tensors whose lifetimes do not overlap share memory."""

from tests.graphs import Sketch, memory


def test_a_long_chain_needs_two_of_its_tensors():
    def chain(layers):
        g = Sketch()
        x = g.input(300, 200)
        for _ in range(layers):
            x = g("_softmax", g("_softmax", x, 0, False), 1, False)
        return memory(g.plan(x))

    assert chain(8) <= 1.05 * 2 * 300 * 200 * 4


def test_a_block_needs_little_more_memory_than_its_live_tensors():
    g = Sketch()
    hidden = g("relu", g("linear", g.input(256, 384), g.weight(1536, 384), g.weight(1536)))
    plan = g.plan(g("linear", hidden, g.weight(384, 1536), g.weight(384)))
    assert memory(plan) <= 1.01 * 2 * 256 * 1536 * 4
