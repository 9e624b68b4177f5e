"""Files that ExecuTorch's own VulkanPartitioner wrote."""

import copy

import pytest
import torch
from executorch import exir
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import etwgpu

pytestmark = pytest.mark.usefixtures("export")


def stock(model, example, dynamic_shapes=None, **options):
    exported = torch.export.export(model.eval(), example, dynamic_shapes=dynamic_shapes)
    file = exir.to_edge_transform_and_lower(
        exported, partitioner=[VulkanPartitioner(options)]
    ).to_executorch()
    assert b"VulkanBackend" in file.buffer
    return etwgpu.load(file.buffer)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.linear, self.norm = nn.Embedding(50, 8), nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, ids):
        x = self.norm(self.embed(ids)).clamp(0.0, 1.0)
        heads = nn.functional.gelu(self.linear(x), approximate="tanh").view(ids.shape[0], ids.shape[1], 2, 4)
        # Vulkan has no cumsum, so the file has a plain kernel between two delegates.
        pooled = torch.cat([x, heads.flatten(2).cumsum(1)], 1).mean(1)
        return pooled.softmax(1), x[:, 1:] * 2, x[..., :2].argmax(-1)


def test_dynamic_sizes_plain_kernels_and_int64():
    shapes = [{0: Dim("batch", max=4), 1: Dim("length", min=3, max=16)}]
    program = stock(Encoder(), (torch.zeros(2, 5, dtype=torch.int64),), shapes)
    for size in [(2, 5), (4, 16), (1, 3), (3, 3), (4, 4), (2, 9)]:
        ids = torch.randint(50, size)
        assert_close(program(ids), Encoder()(ids), rtol=1e-4, atol=1e-5)
        assert program.stats.cpu_ops == []
    with pytest.raises(etwgpu.InputError, match="input_0: dimension 1 is 17"):
        program(torch.zeros(2, 17, dtype=torch.int64))


@pytest.mark.parametrize(
    ("half", "tolerance"), [(False, 1e-4), pytest.param(True, 1e-2, marks=pytest.mark.slow)]
)
def test_a_convolutional_network(half, tolerance):
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 8, 3, 2),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.ReLU6(),
    )
    model, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 5)), torch.randn(1, 3, 17, 17)
    program = stock(model, (x,), force_fp16=half)
    assert_close(program(x), model(x), rtol=tolerance, atol=tolerance)
    assert program.stats.cpu_ops == []


@pytest.mark.filterwarnings("ignore:Mutation on a buffer")
def test_a_buffer_inside_the_delegate_keeps_its_state():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.arange(4.0))

        def forward(self, x):
            self.total.add_(x)
            return self.total * x

    model, x = Sum(), torch.randn(4)
    program = stock(copy.deepcopy(model), (x,), alias_buffer_mutations=True)
    for _ in range(3):
        assert_close(program(x), model(x))
    program.reset()
    assert_close(program(x), Sum()(x))


@pytest.mark.slow
def test_mobilenet_v2():
    import torchvision

    model, x = torchvision.models.mobilenet_v2(), torch.randn(2, 3, 96, 96)
    for norm in model.modules():
        norm.momentum = 1.0
    model(x)  # Without real statistics in its batch norms, the signal of a random model dies out.
    program = stock(model, (x,))
    assert_close(program(x), model(x), rtol=1e-3, atol=1e-4)
    assert program.stats.cpu_ops == []
