"""The device's ceilings, and how near a large matmul and a one-op program come to them."""

import statistics

import numpy as np
import torch
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

import etwgpu
from benchmarks import common
from etwgpu import profiler
from etwgpu.runtime.gpu.device import get_device

ADD_ONE = """
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@compute @workgroup_size(256) fn main(@builtin(local_invocation_index) i: u32) { x[i] += 1.0; }
"""


def matmul_tflops(size: int, precision: str) -> float:
    """By the GPU's own clock, over all the dispatches of `a @ b`."""
    a, b = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0))
    with etwgpu.load(etwgpu.export(lambda a, b: a @ b, (a, b), precision=precision).buffer) as program:
        common.verified(
            program(a, b)[::61], a[::61].double() @ b.double(), 1e-5 if precision == "f32" else 1e-2
        )
        kernels = profiler.profile(program, (a, b), calls=10).kernels
    return 2 * size**3 / sum(kernel.seconds for kernel in kernels) / 1e12


def round_trips(calls: int) -> tuple[float, float]:
    """The microseconds of one dispatch and one read through wgpu-py alone, and of a one-op program."""
    # Like our own instance. Mesa's OpenGL would also bring an LLVM that crashes torch's import of Triton.
    set_instance_extras(backends=["Primary"], flags=["Empty"])
    name = get_device().adapter.info["device"]
    adapter = next(each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["device"] == name)
    gpu = adapter.request_device_sync()
    x = np.ones(256, np.float32)
    buffer = gpu.create_buffer(size=x.nbytes, usage="STORAGE|COPY_SRC")
    pipeline = gpu.create_compute_pipeline(
        layout="auto", compute={"module": gpu.create_shader_module(code=ADD_ONE)}
    )
    entries = [{"binding": 0, "resource": {"buffer": buffer}}]
    group = gpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

    def bare() -> None:
        encoder = gpu.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(1)
        compute.end()
        gpu.queue.submit([encoder.finish()])
        gpu.queue.read_buffer(buffer)

    with etwgpu.load(etwgpu.export(lambda x: x + 1, torch.zeros(256)).buffer) as program:
        common.verified(program(x), x + 1)
        times = [[common.median_ms(call, calls) for call in (bare, lambda: program(x))] for _ in range(3)]
    floor, ours = (statistics.median(column) * 1e3 for column in zip(*times))
    return floor, ours


def main() -> None:
    args = common.parser(__doc__).parse_args()
    size = 256 if args.small else 4096
    ceilings = profiler.ceilings(get_device())
    floor, ours = round_trips(5 if args.small else 300)
    rows = [
        ["Ceiling: copy, GB/s", f"{ceilings.bytes_per_second / 1e9:.4g}"],
        ["Ceiling: f32 multiply-add, TFLOP/s", f"{ceilings.flops_per_second / 1e12:.3g}"],
        *([f"{p} matmul {size}, kernel TFLOP/s", f"{matmul_tflops(size, p):.3g}"] for p in ("f32", "f16")),
        ["Bare submit and read, µs", f"{floor:.0f}"],
        ["One-op program, µs", f"{ours:.0f}"],
        ["One-op program over bare", f"{ours / floor:.2f}x"],
    ]
    common.report(["Measure", "Value"], rows, args.json)


if __name__ == "__main__":
    main()
