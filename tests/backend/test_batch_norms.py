import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

import etwgpu


class Shared(nn.Module):
    """One linear layer, whose uses are followed by the norms at `which`, or by none for None."""

    def __init__(self, *which):
        super().__init__()
        torch.manual_seed(0)
        self.which = which
        self.linear = nn.Linear(16, 16)
        self.norms = nn.ModuleList(nn.BatchNorm1d(16) for _ in range(2))
        for norm in self.norms:
            norm.running_mean.normal_()
            norm.running_var.uniform_(0.1, 0.5)

    def forward(self, x):
        products = [self.linear(x * (use + 1)) for use in range(len(self.which))]
        return [y if n is None else self.norms[n](y) for y, n in zip(products, self.which)]


class Forked(Shared):
    def forward(self, x):
        y = self.linear(x)
        return *super().forward(x), y, self.norms[0](y), self.norms[1](self.norms[0](self.linear(-x)))


@pytest.mark.slow
def test_int8_keeps_each_use_of_a_layer_with_its_own_norm(load_on_gpu):
    model = Forked(0, 1, None).eval()
    samples = [torch.randn(32, 16) for _ in range(4)]
    program = load_on_gpu(model, samples[0], quantize="int8", calibration=samples)
    for x in samples[:2]:
        for got, wanted in zip(program(x), model(x), strict=True):
            assert (got - wanted).norm() < 0.05 * wanted.norm()
    assert not program.stats.cpu_ops


@pytest.mark.usefixtures("export")
def test_the_quantizer_refuses_only_a_fold_that_went_wrong():
    def prepare(*which):
        module = torch.export.export(Shared(*which).eval(), (torch.ones(4, 16),)).module()
        return prepare_pt2e(module, etwgpu.WgpuQuantizer())

    for which in [(0, 1), (None, 0)]:
        with pytest.raises(etwgpu.ExportError, match="linear: this layer is used several times"):
            prepare(*which)
    x = torch.randn(4, 16)
    torch.testing.assert_close(prepare(1, 1)(x), Shared(1, 1).eval()(x))
