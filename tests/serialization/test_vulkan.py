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
from etwgpu.testing.tolerance import relative_error

pytestmark = pytest.mark.usefixtures("export")


def stock(model, example, dynamic_shapes=None, **options):
    model = model if isinstance(model, torch.fx.GraphModule) else model.eval()
    exported = torch.export.export(model, example, dynamic_shapes=dynamic_shapes)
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


def test_an_int8_convolutional_network():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.depthwise = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 1, 1, groups=8)
            self.pointwise, self.last = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 6, 3)

        def forward(self, x):
            x = self.first(x).relu()
            return self.last(x + self.pointwise(self.depthwise(x)))

    torch.manual_seed(0)
    x, quantizer = torch.randn(1, 3, 24, 20), xnnpack.XNNPACKQuantizer()
    quantizer.set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))
    observed = prepare_pt2e(torch.export.export(Net(), (x,)).module(), quantizer)
    observed(x)
    program = stock(model := convert_pt2e(observed), (x,))
    assert relative_error(program(x), model(x)) < 2e-3 and program.stats.cpu_ops == []
    assert {f"et_vk.q8ta_{op}.default" for op in ("conv2d", "conv2d_dw", "conv2d_pw", "add")} <= ops_of(
        program
    )


def ops_of(program):
    return {node.op for executable in program.method().executables for node in executable.graph.nodes}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "op"),
    [
        ("IntxWeightOnlyConfig", "linear_q4gsw"),
        ("Int8DynamicActivationIntxWeightConfig", "linear_dq8ca_q4gsw"),
    ],
)
def test_an_int4_decoder_block_with_a_dynamic_length(config, op):
    from torchao import quantization

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = (
                nn.RMSNorm(64),
                nn.Linear(64, 192, False),
                nn.Linear(64, 64, False),
            )
            self.gate, self.up, self.down = (
                nn.Linear(64, 96, False),
                nn.Linear(64, 96, False),
                nn.Linear(96, 64, False),
            )

        def forward(self, x, mask):
            q, k, v = (
                part.view(1, -1, 4, 16).transpose(1, 2) for part in self.qkv(self.norm(x)).split(64, -1)
            )
            x = x + self.out(((q @ k.mT / 4 + mask).softmax(-1) @ v).transpose(1, 2).flatten(2))
            return x + self.down(nn.functional.silu(self.gate(self.norm(x))) * self.up(self.norm(x)))

    def call(length):
        return torch.randn(1, length, 64), torch.full((length, length), -1e9).triu(1)

    torch.manual_seed(0)
    model, length = Block().requires_grad_(False), Dim("length", max=24)
    quantization.quantize_(model, getattr(quantization, config)(torch.int4, quantization.PerGroup(32)))
    program = stock(model, call(24), [{1: length}, {0: length, 1: length}])
    for args in map(call, (24, 5, 1)):
        assert relative_error(program(*args), model(*args)) < (1e-3 if "8" in op else 1e-5)
    assert program.stats.cpu_ops == [] and f"et_vk.{op}.default" in ops_of(program)
