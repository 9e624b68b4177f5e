"""Int8 ResNet-50 against our own f32, and the int4 GEMV against the copy bandwidth."""

import timm
import torch

import etwgpu
from benchmarks import common
from etwgpu import exporter, profiler
from etwgpu.runtime.gpu.device import get_device


def resnet_ms(small: bool) -> list[float]:
    """The time of a call in f32 and in int8."""
    model = timm.create_model("resnet10t" if small else "resnet50", zero_init_last=False)
    x = torch.randn(2, 3, 32, 32) if small else torch.randn(32, 3, 224, 224)
    for layer in model.modules():  # Random weights stay in range only under the data's own statistics.
        layer.momentum = 1.0
    model(x[:4])
    model.eval()
    times = []
    for options in ({}, {"quantize": "int8", "calibration": [x]}):
        exported = exporter.trace(model, x, **options)
        with etwgpu.load(etwgpu.export(exported).buffer) as program:
            # One step of difference in an early layer spreads through all the others.
            common.verified(program(x), exported.module()(x), 0.1 if options else 1e-4)
            times.append(common.median_ms(lambda: program(x.numpy()), 2 if small else 30))
    return times


def gemv_bytes_per_second(rows: int, columns: int, matrices: int, length: int) -> float:
    """Of a chain of products, launch gaps included. Its matrices together are more than a cache holds."""
    layers = torch.nn.ModuleList(torch.nn.Linear(columns, rows, bias=False) for _ in range(matrices))
    for layer in layers:
        layer.weight *= 3**0.5

    class Chain(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = layers

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            for n in range(length):
                x = self.layers[n % matrices](x[:, -columns:])
            return x

    exported = exporter.trace(Chain(), x := torch.randn(1, columns), quantize="int4")
    with etwgpu.load(etwgpu.export(exported).buffer) as program:
        common.verified(program(x), exported.module()(x))
        ms = common.median_ms(lambda: list(program.map([x.numpy()] * 10)), 10) / 10
    return length * rows * columns * (1 / 2 + 2 / 32) / ms * 1e3


@torch.no_grad()
def main() -> None:
    args = common.parser(__doc__).parse_args()
    torch.manual_seed(0)
    plain, int8 = resnet_ms(args.small)
    speed = gemv_bytes_per_second(*((256, 64, 2, 4) if args.small else (16384, 2048, 8, 64)))
    copy = profiler.ceilings(get_device()).bytes_per_second
    rows = [
        ["ResNet-50 b32 in f32, ms", f"{plain:.2f}"],
        ["ResNet-50 b32 in int8, ms", f"{int8:.2f}"],
        ["int8 speed over f32", f"{plain / int8:.2f}x"],
        ["Int4 GEMV 16384x2048, GB/s", f"{speed / 1e9:.4g}"],
        ["Its share of the copy bandwidth", f"{speed / copy:.0%}"],
    ]
    common.report(["Measure", "Value"], rows, args.json)


if __name__ == "__main__":
    main()
