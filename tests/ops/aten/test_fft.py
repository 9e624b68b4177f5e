import pytest
import torch

from etwgpu import planner
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, TensorType
from etwgpu.plan.plan import Options
from etwgpu.plan.target import Target


def test_lengths_that_are_short_or_have_small_factors(check):
    def model(short, prime, even):
        spectrum = torch.fft.rfft(prime, norm="ortho")
        return (
            torch.fft.fft2(short, norm="ortho"),
            spectrum.abs(),
            torch.fft.irfft(spectrum * 2, 17, norm="ortho"),
            torch.fft.irfft(torch.fft.rfft(even) * 2, 1024),
        )

    check(model, torch.randn(3, 12), torch.randn(3, 17), torch.randn(3, 1024))


@pytest.mark.slow
def test_inverse_transforms_of_a_length_with_a_large_factor(check):
    def model(z):
        return torch.fft.ifft(z, dim=0, norm="ortho"), torch.fft.irfft(z, 521, dim=0, norm="ortho")

    check(model, torch.randn(2 * 521, 2, dtype=torch.complex64))


@pytest.mark.slow
def test_a_prime_length_whose_squares_pass_32_bits(check):
    check(lambda x: torch.fft.rfft(x, norm="ortho"), torch.randn(70_001))


@pytest.mark.slow
@pytest.mark.parametrize("most", [20_000, None])
def test_a_dynamic_length(most, check):
    runs = [torch.randn(2, n) for n in (16_000, 4, 683, 684, 5461, 5462, 10_007)]
    shapes = [{1: torch.export.Dim.DYNAMIC(max=most)}]
    check(
        lambda x: torch.fft.rfft(x) / x.shape[1] ** 0.5, torch.randn(2, 128), dynamic_shapes=shapes, runs=runs
    )


def plan_of(length):
    node = Node("aten._fft_r2c.default", (Ref(0), [0], 0, True), {}, (1,))
    graph = Graph([InputSpec(0, "x", TensorType(DType.float32, (length,)))], nodes=[node], outputs=[Ref(1)])
    return planner.plan(graph, None, Target(), Options())


def memory(plan, **sizes):
    return sum(sym.evaluate(buffer.nbytes, sizes) for buffer in plan.buffers)


@pytest.mark.parametrize("most", [None, 160_000])
def test_memory_follows_a_dynamic_length_linearly(most):
    plan = plan_of(sym.symbol("n", 2, most, 128))
    for n in (16, 100, 683, 1600, 5461, 16_000, *([] if most else [43_690, 160_000])):
        assert memory(plan, n=10 * n) <= 15 * memory(plan, n=n), n
    assert memory(plan, n=16_000) < 2 << 20


def test_memory_follows_a_prime_length_linearly():
    small, middle, large = (memory(plan_of(n)) for n in (1009, 10_007, 100_003))
    assert middle <= 15 * small and large <= 15 * middle
