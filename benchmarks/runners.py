"""Each runtime as a function from a host array to a host array."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import common, drivers
from benchmarks.common import Array, Call
from benchmarks.files import FUSED, QUANTIZED

# Int8 is held against the quantized model in eager. In ResNet-50, a few codes that round the other way
# spread to 3e-3, and another input differs by 5e-2.
TOLERANCE = {"f32": 1e-4, "f16": 1e-2, "int8": 3e-2}


@contextmanager
def etwgpu_runner(path: Path, precision: str, x: Array, y: Array, driver: str) -> Iterator[Call]:
    import etwgpu

    drivers.use(driver)
    with etwgpu.load(path) as program:
        program(np.zeros_like(x))
        if program.stats.cpu_ops:
            raise RuntimeError(f"ops ran on the CPU: {program.stats.cpu_ops}")
        yield program


@cache
def ort_device() -> Any:
    # The provider takes some real GPUs for software adapters, and would then list no device.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next(device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name())


def ort_session(path: Path, capture: bool = False) -> Any:
    """A session on the WebGPU provider. Making it fails if any node would run on the CPU."""
    device = ort_device()
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    settings = {"enableInt64": "1", "validationMode": "disabled", "enableGraphCapture": str(int(capture))}
    options.add_provider_for_devices([device], settings)
    return ort.InferenceSession(path, options, enable_fallback=False)


@contextmanager
def ort_runner(path: Path, precision: str, x: Array, y: Array, capture: bool = False) -> Iterator[Call]:
    session = ort_session(path, capture)
    if not capture:
        yield lambda x: session.run(None, {"x": x})[0]
        return

    import onnxruntime as ort

    # A captured graph replays only over buffers that stay on the GPU.
    memory = ort_device().memory_info(ort.OrtDeviceMemoryType.DEFAULT)
    gpu_x, gpu_y = (
        ort.OrtValue.ortvalue_from_shape_and_type(a.shape, a.dtype, memory_info=memory) for a in (x, y)
    )
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", gpu_x)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, gpu_y)
    result = np.zeros_like(y)
    host_y = ort.OrtValue.ortvalue_from_numpy(result)

    def call(x: Array) -> Array:
        ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(x)], [gpu_x])
        session.run_with_iobinding(binding)
        ort.copy_tensors([gpu_y], [host_y])
        return result

    yield call


def torch_runner(
    path: Path, precision: str, x: Array, y: Array, graphed: bool = False
) -> AbstractContextManager[Call]:
    from benchmarks import cuda

    return cuda.runner(path, precision, x, y, graphed)


def has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def reaches_cuda(worker: common.Worker) -> bool:
    """Says why, if it does not."""
    try:
        if worker(has_cuda):
            return True
        common.note("PyTorch is left out: there is no CUDA device")
    except Exception as error:
        common.note(f"PyTorch is left out: {common.reason(error)}")
    return False


# By name: the kind of file that a runner loads, and how.
RUNNERS: dict[str, tuple[str, Callable[[Path, str, Array, Array], AbstractContextManager[Call]]]] = {
    "wgpu": ("pte", partial(etwgpu_runner, driver="wgpu")),
    "dawn": ("pte", partial(etwgpu_runner, driver="dawn")),
    "ort": ("onnx", ort_runner),
    "ort-capture": ("onnx", partial(ort_runner, capture=True)),
    "ort-fused": ("onnx", lambda path, *rest: ort_runner(path.with_name(FUSED), *rest, capture=True)),
    "torch": ("pt", torch_runner),
    "cuda-graph": ("pt", partial(torch_runner, graphed=True)),
}


class Loaded(NamedTuple):
    resources: ExitStack
    call: Call
    x: Array
    y: Array
    quantized_y: Array | None


# This process's models, by runner.
_loaded: dict[str, Loaded] = {}


def start(runner: str, path: Path, reference: Path, precision: str) -> None:
    """Loads and compiles a model in this process, until `finish`."""
    (x,), y = common.load_reference(reference)
    quantized_y = np.load(path.with_name(QUANTIZED)) if precision == "int8" else None
    with ExitStack() as stack:
        call = stack.enter_context(RUNNERS[runner][1](path, precision, x, y))
        call(x)
        _loaded[runner] = Loaded(stack.pop_all(), call, x, y, quantized_y)


def loaded(runner: str) -> Loaded:
    if runner not in _loaded:
        raise RuntimeError("its process was lost to another runner's failure")
    return _loaded[runner]


def warm_up(runner: str, ms: float) -> None:
    model = loaded(runner)
    common.warm_up(partial(model.call, model.x), ms)


def take_turn(runner: str, calls: int) -> float:
    model = loaded(runner)
    return common.turn_ms(partial(model.call, model.x), calls)


def finish(runner: str) -> dict[str, float]:
    """The error of one more call against f32 eager on the CPU, and against the quantized model."""
    model = loaded(runner)
    del _loaded[runner]
    with model.resources:
        # Another input must give another result, so that a runner which only repeats one is caught.
        other = np.array(model.call(np.zeros_like(model.x)))
        result = model.call(model.x)
        if np.array_equal(result, other):
            raise RuntimeError("the result is wrong: it does not depend on the input")
        errors = {"error": common.relative_error(result, model.y)}
        if model.quantized_y is not None:
            errors["quantized_error"] = common.relative_error(result, model.quantized_y)
    return errors
