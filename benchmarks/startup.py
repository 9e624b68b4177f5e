"""From a new process to the first result with cold caches, against ONNX Runtime and against depth."""

import os
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.files import File, prepare
from benchmarks.runners import RUNNERS
from benchmarks.table import preload

# Ours, NVIDIA's and Mesa's.
NO_CACHES = {"ETWGPU_CACHE": "off", "__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
IMPORTS = {"etwgpu": ("etwgpu.runtime.program",), "ort": ("onnxruntime", "onnxruntime_ep_webgpu")}
DEPTHS = ("stack20", "stack200")


def first_result(runner: str, path: Path, reference: Path, device_open: bool) -> tuple[float, float]:
    """The milliseconds of the imports, and of opening the device, loading and calling."""
    x, y = np.load(reference).values()
    imports = common.elapsed_ms(lambda: preload(*IMPORTS[runner]))
    if device_open:
        common.adapter_name()
    began = time.perf_counter()
    with RUNNERS[runner][1](path, "f32", x, y) as call:
        result = call(x)
        took = time.perf_counter() - began
    common.verified(result, y)
    return imports, took * 1e3


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--runners", nargs="+", choices=IMPORTS, default=list(IMPORTS))
    options.add_argument("--repeats", type=int, default=3, help="processes for each row (default: 3)")
    args = options.parse_args()

    def files(model: str, runner: str) -> list[File]:
        return [File(model, kind, small=args.small) for kind in (RUNNERS[runner][0], "npz")]

    def row(title: str, model: str, runner: str) -> list[str]:
        job = (runner, *(file.path for file in files(model, runner)), model in DEPTHS)
        times = [common.in_new_process(first_result, *job) for _ in range(args.repeats)]
        return [title, *(f"{statistics.median(column):.0f}" for column in zip(*times))]

    cold = [(f"ResNet-50, {runner}", "resnet50", runner) for runner in args.runners]
    cold += [(f"{model[5:]} layers, etwgpu, device already open", model, "etwgpu") for model in DEPTHS]
    prepare(file for _, model, runner in cold for file in files(model, runner))
    warm = ("ResNet-50, etwgpu, warm caches", "resnet50", "etwgpu")
    row(*warm)
    rows = [row(*warm)]
    os.environ.update(NO_CACHES)
    common.report(["ms", "Imports", "Load and first call"], [row(*each) for each in cold] + rows, args.json)


if __name__ == "__main__":
    main()
