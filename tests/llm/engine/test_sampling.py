"""The sampler's ops, against transformers' processors."""

import numpy as np
import pytest
import torch
import transformers

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from tests.graphs import I64, Sketch

TOKENS = 700
ROWS = sym.symbol("rows", 1, None, 2)


def test_tokens_are_drawn_with_the_probabilities_of_the_softmax():
    g = Sketch()
    run = g.load(g("etwgpu.draw.default", g.input(ROWS, 40), g.input(ROWS), g.input(ROWS, dtype=I64)))
    random, count = np.random.default_rng(0), 20_000
    for temperature in (0.7, 1.5):
        logits = 2 * random.standard_normal(40, np.float32)
        logits[7] = -np.inf
        seeds = random.integers(-(2**63), 2**63, count)
        (tokens,) = run(np.tile(logits, (count, 1)), np.full(count, temperature, np.float32), seeds)
        expected = count * torch.softmax(torch.tensor(logits) / temperature, 0).numpy()
        counts = np.bincount(tokens, minlength=40)
        assert counts[7] == 0 and (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()
    ties = np.zeros((2, 40), np.float32)
    ties[0, [9, 30]] = 1
    assert run(ties, np.zeros(2, np.float32), seeds[:2])[0].tolist() == [9, 0]


def test_each_row_keeps_the_tokens_that_transformers_keeps():
    g = Sketch()
    count = g.integer(1, TOKENS)
    run = g.load(
        g("etwgpu.truncate_logits.default", g.input(ROWS, TOKENS), g.input(ROWS), g.input(ROWS, 3), count)
    )
    for sorted_count, limits in (
        (50, [(1, 1, 0), (5, 1, 0), (50, 0.7, 0), (0, 1, 0), (0, 1, 0.1), (20, 0.99, 0.3)]),
        (TOKENS, [(0, 0.4, 0), (3, 1, 0), (0, 0.999, 0), (0, 1, 0), (0, 1e-6, 0)]),
        (1, [(0, 1, 1), (0, 1, 0.01)]),
    ):
        logits = 3 * torch.randn(len(limits), TOKENS, generator=torch.Generator().manual_seed(sorted_count))
        (kept,) = run(
            sorted_count, logits, np.full(len(limits), 1.3, np.float32), np.array(limits, np.float32)
        )
        for row, own, (top_k, top_p, min_p) in zip(logits, kept, limits):
            steps = [
                transformers.TopKLogitsWarper(top_k or TOKENS),
                transformers.TopPLogitsWarper(top_p),
                transformers.MinPLogitsWarper(min_p),
            ]
            expected = transformers.LogitsProcessorList(steps)(None, row[None] / 1.3)[0]
            np.testing.assert_array_equal(own, row.where(expected.isfinite(), -np.inf))


@pytest.mark.parametrize("seed", [0, 1])
def test_penalties_biases_and_a_mask_apply_to_their_own_row(seed):
    g, random = Sketch(), np.random.default_rng(seed)
    inputs = (
        g.input(2, 40),
        g.input(2, 3, dtype=DType.int32),
        g.input(2, 3, 2),
        g.input(2, 2, dtype=DType.int32),
    )
    run = g.load(g("etwgpu.adjust_logits.default", *inputs))
    for tokens in ([[0, 39, 5], [7, -1, -1]], [[-1, -1, -1], [0, 1, 2]]):
        logits = random.standard_normal((2, 40), np.float32)
        allowed = random.random((2, 64)) < 0.8
        changes = np.tile(np.float32([2, 0.5]), (2, 3, 1))
        (got,) = run(logits, np.int32(tokens), changes, np.packbits(allowed, 1, "little").view(np.int32))
        for row, own in enumerate(tokens):
            named = torch.tensor([[token for token in own if token >= 0]], dtype=torch.int64)
            expected = transformers.RepetitionPenaltyLogitsProcessor(2.0)(named, torch.tensor(logits[[row]]))[
                0
            ]
            expected[named[0]] += 0.5
            np.testing.assert_array_equal(got[row], np.where(allowed[row, :40], expected, -np.inf))
