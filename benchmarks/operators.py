"""Single operators as models, and their files."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks import sizes
from benchmarks.files import QUANTIZED, File

Case = tuple[nn.Module, tuple[torch.Tensor, ...]]


class LinearGelu(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        # Results of about one reach GELU's bend, and a missing bias shows.
        nn.init.normal_(self.linear.weight, std=width**-0.5)
        nn.init.normal_(self.linear.bias, std=0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.gelu(self.linear(x))


class Attention(nn.Module):
    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return nn.functional.scaled_dot_product_attention(query, key, value)


class Chain(nn.Module):
    """Products of one row, each of which waits for the one before."""

    def __init__(self, size: sizes.Chain) -> None:
        super().__init__()
        self.size = size
        self.layers = nn.ModuleList(
            nn.Linear(size.columns, size.rows, bias=False) for _ in range(size.matrices)
        )
        for weight in self.parameters():
            weight.data *= 3**0.5

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for number in range(self.size.length):
            x = self.layers[number % self.size.matrices](x[:, -self.size.columns :])
        return x


def build(name: str, small: bool) -> Case:
    """In f32, with values that f16 holds exactly. Every process gets the same ones."""
    torch.manual_seed(0)
    model: nn.Module
    if name == "linear":
        width = sizes.linear_width(small)
        model = LinearGelu(width)
        inputs = [torch.randn(width, width)]
    elif name == "gemv":
        model = Chain(sizes.chain(small))
        inputs = [torch.randn(1, sizes.chain(small).columns)]
    else:
        model = Attention()
        inputs = [torch.randn(sizes.attention(name, small)) for _ in range(3)]
    return model.half().float().eval().requires_grad_(False), tuple(x.half().float() for x in inputs)


def write(file: File, path: Path) -> None:
    model, inputs = build(file.model, file.small)
    if file.kind == "npz":
        np.savez(path, *(x.numpy() for x in inputs), model(*inputs).numpy())
        return

    from etwgpu import exporter

    precision, _, quantize = file.precision.partition("-")
    if quantize:
        # In f32, since eager multiplies f16 slowly on most CPUs. The codes and scales are the same.
        quantized = exporter.trace(model, inputs, quantize=quantize, calibration=[inputs])
        np.save(path.with_name(QUANTIZED), quantized.module()(*inputs).numpy())
        if precision == "f32":
            exporter.export(quantized).save(path)
            return
    halves = tuple(x.half() for x in inputs)
    exporter.export(model.half(), halves, precision="f16", quantize=quantize or None).save(path)
