"""Each runtime as a function from a host array to a host array."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import median_ms, relative_error
from benchmarks.files import FUSED

Array = np.ndarray[Any, Any]
Call = Callable[[Array], Array]
TOLERANCE = {"f32": 1e-4, "f16": 1e-2}


@contextmanager
def etwgpu_runner(path: Path, precision: str, x: Array, y: Array) -> Iterator[Call]:
    import etwgpu

    with etwgpu.load(path) as program:
        yield program
        if program.stats.cpu_ops:
            raise RuntimeError(f"ops ran on the CPU: {program.stats.cpu_ops}")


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


@contextmanager
def torch_runner(path: Path, precision: str, x: Array, y: Array) -> Iterator[Call]:
    import torch

    from benchmarks.models import Half

    if not torch.cuda.is_available():
        raise RuntimeError("no CUDA device")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    model = torch.load(path, weights_only=False).cuda()
    model = Half(model) if precision == "f16" else model
    with torch.inference_mode():
        yield lambda x: model(torch.from_numpy(x).cuda()).cpu().numpy()


# By name: the kind of file that a runner loads, and how.
RUNNERS: dict[str, tuple[str, Callable[[Path, str, Array, Array], AbstractContextManager[Call]]]] = {
    "etwgpu": ("pte", etwgpu_runner),
    "ort": ("onnx", ort_runner),
    "ort-capture": ("onnx", partial(ort_runner, capture=True)),
    "ort-fused": ("onnx", lambda path, *rest: ort_runner(path.with_name(FUSED), *rest, capture=True)),
    "torch": ("pt", torch_runner),
}


_open: list[tuple[ExitStack, Call, Array, Array]] = []


def start(runner: str, path: Path, reference: Path, precision: str) -> None:
    """Loads and compiles a model in this process, for `measure`."""
    x, y = np.load(reference).values()
    with ExitStack() as stack:
        call = stack.enter_context(RUNNERS[runner][1](path, precision, x, y))
        # Another input comes first, so that a runner which replays its first result is caught.
        call(np.zeros_like(x))
        _open.append((stack.pop_all(), call, x, y))


def measure(calls: int) -> dict[str, float]:
    """The median time of a call, and the error of one more call against f32 eager on the CPU."""
    stack, call, x, y = _open.pop()
    with stack:
        return {"ms": median_ms(lambda: call(x), calls), "error": relative_error(call(x), y)}
