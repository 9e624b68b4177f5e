import torch
import torch.nn.functional as F

import etwgpu

COUNT = 20_000


def draws(x):
    uniform = torch.rand(COUNT), torch.rand_like(x), torch.randint(-3, 4, [COUNT])
    return *uniform, torch.randn(COUNT), torch.randperm(500), torch.bernoulli(x * 0.2), F.dropout(x, 0.75)


def test_random_ops_have_their_distributions_and_repeat_with_a_seed(export):
    x = torch.ones(COUNT)
    file = export(draws, x).buffer
    program = etwgpu.load(file, seed=1)
    first = a, b, dice, normal, order, coins, dropped = program(x)
    assert not program.stats.cpu_ops
    steps = torch.arange(0.5, COUNT) / COUNT
    # Kolmogorov's distance, which chance exceeds once in 10,000 times.
    assert (a.sort().values - steps).abs().max() < 0.016
    assert (torch.special.ndtr(normal).sort().values - steps).abs().max() < 0.016
    assert (torch.corrcoef(torch.stack([a, b, normal, a.roll(1)])) - torch.eye(4)).abs().max() < 0.03
    assert ((dice + 3).bincount() / COUNT - 1 / 7).abs().max() < 0.01
    assert sorted(order.tolist()) == list(range(500)) != order.tolist()
    assert abs(coins.mean() - 0.2) < 0.012
    assert dropped.unique().tolist() == [0, 4] and abs(dropped.mean() - 1) < 0.05

    assert not program(x)[0].equal(a)
    program.reset()
    torch.testing.assert_close(program(x), first, rtol=0, atol=0)
    assert etwgpu.load(file, seed=1)(x)[0].equal(a)
    assert not etwgpu.load(file, seed=2)(x)[0].equal(a)
    assert not etwgpu.load(file)(x)[0].equal(etwgpu.load(file)(x)[0])
