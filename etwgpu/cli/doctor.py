"""Lists the adapters with their features and limits, and tests the one that etwgpu would use."""

import argparse
import importlib.metadata
import platform
from typing import Any

import numpy as np

from etwgpu import cli
from etwgpu.cli import common
from etwgpu.errors import DeviceError
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, TensorType
from etwgpu.runtime.gpu import discovery
from etwgpu.runtime.gpu.device import INSTALL_HINT, Device, adapters, get_device
from etwgpu.runtime.gpu.driver import FEATURES, Adapter
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore
from etwgpu.testing.tolerance import relative_error

_LIMITS = {
    "max-buffer-size": "a buffer",
    "max-storage-buffer-binding-size": "a binding",
    "max-compute-workgroup-storage-size": "a workgroup",
}
_PACKAGES = ("etwgpu", "wgpu", "wgpudawn", "torch", "executorch")
_GAIN = (
    "Matrix units (NVIDIA since Turing, AMD since RDNA 3, Intel Xe2, Apple silicon) make float16 and int8 "
    "products about three times as fast, but only Dawn can use them"
)


def arguments(parser: argparse.ArgumentParser) -> None:
    common.device_option(parser)


def run(args: argparse.Namespace) -> int:
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    found = [_describe(adapter) for adapter in adapters()]
    lines = [
        platform.platform(),
        ", ".join(f"{name} {number or 'not installed'}" for name, number in versions.items()),
    ]
    for index, entry in enumerate(found):
        lines += ["", f"{index}: {entry['name']}", common.table(_rows(entry), indent=3)]

    data: dict[str, Any] = {
        "versions": versions,
        "adapters": found,
        "device": None,
        "driver": None,
        "self_test": None,
    }
    try:
        device = get_device(args.device)
        error = _self_test(device)
    except DeviceError as problem:
        code = cli.NO_DEVICE
        advice = [str(problem)]
    else:
        code = 0 if error < 1e-5 else cli.FAILED
        data |= {"device": device.name, "driver": device.driver.name, "self_test": error}
        lines += [
            "",
            f"The driver is {device.driver.name}.",
            f"The self-test on {device.name} {'FAILED' if code else 'passed'}, with an error of {error:.1e}.",
        ]
        advice = []
        if code:
            advice.append("Update the graphics driver, or choose another adapter with --device.")
        if not device.target.dawn:
            advice += _advice_on_wgpu()
        if device.target.software:
            advice.append(f"This adapter is the CPU. If the machine has a GPU: {INSTALL_HINT}")
    if not versions["executorch"]:
        advice.append('To export models too, run this in a clone of etwgpu: pip install ".[export]"')
    common.emit(args, data | {"ok": not code, "advice": advice}, *lines, *advice)
    return code


def _describe(adapter: Adapter) -> dict[str, Any]:
    return {
        "name": adapter.name,
        "type": adapter.info["adapter_type"],
        "driver": adapter.info["description"],
        "through": adapter.driver,
        "features": sorted(adapter.features),
        "matrices": [shape._asdict() for shape in adapter.matrices],
        "limits": dict(adapter.limits),
    }


def _rows(entry: dict[str, Any]) -> list[tuple[str, str]]:
    features = [f"{name} {'yes' if name in entry['features'] else 'no'}" for name in FEATURES]
    limits = [f"{common.size(entry['limits'][key])} {what}" for key, what in _LIMITS.items()]
    rows = [
        ("Type", f"{entry['type']}, {entry['driver']}, through {entry['through']}"),
        ("Features", ", ".join(features)),
        ("Limits", ", ".join(limits)),
    ]
    if entry["matrices"]:
        shapes = ["{terms} to {sums} {m}x{n}x{k}".format_map(shape) for shape in entry["matrices"]]
        rows.append(("Matrices", ", ".join(shapes)))
    return rows


def _advice_on_wgpu() -> list[str]:
    advice = []
    if reason := discovery.why_slow():
        advice.append(f"This is the slower of two ways to wgpu, since {reason}.")
    if setting := discovery.why_wgpu_only():
        advice.append(f"{_GAIN}, and {setting}.")
    elif failure := discovery.start_dawn().failure:
        advice.append(f"{_GAIN}, and {failure}")
    return advice


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _self_test(device: Device) -> float:
    """The error of `softmax(a @ b)`, which takes tiles, barriers and a reduction, against NumPy."""
    a, b = (np.random.default_rng(0).random(shape, np.float32) for shape in ((65, 33), (33, 129)))
    graph = Graph(
        inputs=[
            InputSpec(i, name, TensorType(DType.float32, x.shape))
            for i, (name, x) in enumerate({"a": a, "b": b}.items())
        ],
        nodes=[
            Node("aten.mm.default", (Ref(0), Ref(1)), {}, (2,)),
            Node("aten._softmax.default", (Ref(2), 1, False), {}, (3,)),
        ],
        outputs=[Ref(3)],
    )
    (got,) = GraphRunner(graph, WeightStore(device, dict[str, memoryview]().__getitem__)).run([a, b])
    weights = np.exp(a.astype(np.float64) @ b)
    return relative_error(np.asarray(got), weights / weights.sum(1, keepdims=True))
