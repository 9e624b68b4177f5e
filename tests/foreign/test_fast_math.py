"""Arithmetic that a compiler with fast-math would regroup into a wrong answer."""

import pytest
import torch
import torch.nn.functional as F

from etwgpu.runtime.gpu import self_test
from tests.foreign import fast_math

INF = float("inf")
LEAST = torch.finfo(torch.float32).min
LOADED = torch.full((40,), -1e9)


def kahan(x, mask):
    total = x * 4096
    following = total + x
    return (following - total) - x


def two_sum(x, mask):
    a, b = x * 4096, x.flip(0)
    total = a + b
    part = total - a
    return (a - (total - part)) + (b - part)


EXACT = {
    "BERT's mask": lambda x, mask: x + (1 - mask) * -1e4,
    "a larger mask": lambda x, mask: x + (1 - mask) * -1e9,
    "the least float": lambda x, mask: x + (1.0 - mask) * LEAST,
    "a mask turned round": lambda x, mask: x + (mask - 1) * 1e9,
    "a mask that is taken away": lambda x, mask: x - 1e9 * (1 - mask),
    "a mask from memory": lambda x, mask: x + (1 - mask) * LOADED,
    "rounding by a large constant": lambda x, mask: (x * 8 + 12582912.0) + -12582912.0,
    "constants that would overflow together": lambda x, mask: x * 2.0**-100 * 2.0**100 * 2.0**100,
    "an infinity that is chosen": lambda x, mask: x.masked_fill(mask == 0, -INF) + x,
    "an infinity that is added": lambda x, mask: (x + INF).clamp(max=3),
    "a test for infinity": lambda x, mask: (x / mask).isinf(),
    "a test for NaN": lambda x, mask: (mask / mask).isnan() | (x / mask * mask).isnan(),
    "nan_to_num": lambda x, mask: (x / mask * (x > 0)).nan_to_num(1, 2, 3),
    "the largest of hidden scores": lambda x, mask: x.masked_fill(mask == 0, -INF).amax(1),
    "the inverse root of infinity": lambda x, mask: (x.abs() / mask).rsqrt() == 0,
    "zero over zero": lambda x, mask: torch.zeros_like(x) / mask,
    "a division by zero": lambda x, mask: x * mask / 0,
    "infinity times zero": lambda x, mask: (x / mask * 0).isnan(),
    "the mean of nothing": lambda x, mask: x[:, :0].mean(1),
    "a compensated sum": kahan,
    "the error of a sum": two_sum,
}
CLOSE = {
    "softmax": lambda x, mask: (x + (1 - mask) * -1e9).softmax(1),
    "softmax with infinities": lambda x, mask: x.masked_fill(mask == 0, -INF).softmax(1),
    "logsumexp": lambda x, mask: (x + mask.log()).logsumexp(1),
    "attention": lambda x, mask: F.scaled_dot_product_attention(
        x[None, :, :6], x.T[None], x.T[None], mask.bool()
    ),
    "a norm far from zero": lambda x, mask: F.layer_norm(x + 64, (40,)),
    "a window that starts on a pixel": lambda x, mask: F.interpolate(
        x[None, None], (6, 24), mode="bilinear", antialias=True
    ),
    "functions that carry their own error terms": lambda x, mask: torch.stack(
        [(x * 20).exp(), x.abs() ** 7.3, (x * 1e4).sin(), (x / 1e4).expm1(), (x.abs() / 1e4).log1p()]
    ),
}


def inputs(seed):
    """Nothing in the first row is seen."""
    torch.manual_seed(seed)
    mask = (torch.rand(6, 40) > 0.3).float()
    mask[0] = 0
    return torch.randn(6, 40), mask


@pytest.mark.parametrize("name", [*EXACT, *CLOSE])
def test_it_gives_eagers_results(name, load_on_gpu):
    model = EXACT.get(name) or CLOSE[name]
    tolerance = {"rtol": 0, "atol": 0} if name in EXACT else {"rtol": 1e-5, "atol": 2e-5}
    program = load_on_gpu(model, *inputs(0), load={"device": fast_math.device()})
    for seed in (0, 1, 0):
        torch.testing.assert_close(program(*inputs(seed)), model(*inputs(seed)), equal_nan=True, **tolerance)
        assert not program.stats.cpu_ops


def test_the_compiler_does_erase_a_score_that_is_not_fenced():
    body = "found[0] = given[0] + (1.0 - given[1]) * -1e9;"
    shader = self_test._shader("", 1, body, "f32")
    test = self_test.SelfTest(shader, torch.tensor([3.0, 1.0]).numpy(), 1, lambda found: found.view("f")[0])
    device = fast_math.device()
    assert test.run(device.driver, device.compile(shader, False).result()) == 0
