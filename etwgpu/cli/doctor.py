"""Lists the adapters with their features and limits, and tests the one that etwgpu would use."""

import argparse
import importlib.metadata
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

from etwgpu import cli
from etwgpu.cli import common, op_checks, report
from etwgpu.errors import DeviceError
from etwgpu.runtime.gpu import discovery
from etwgpu.runtime.gpu.device import INSTALL_HINT, Device, adapters, get_device
from etwgpu.runtime.gpu.driver import FEATURES, Adapter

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
    parser.add_argument(
        "--report",
        nargs="?",
        const=Path("etwgpu-report.json"),
        type=Path,
        metavar="FILE",
        help="check and time each kind of kernel, into a file for a bug report (default: %(const)s)",
    )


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
        "system": platform.platform(),
        "versions": versions,
        "adapters": found,
        "device": None,
        "driver": None,
        "self_test": None,
    }
    device = None
    try:
        device = get_device(args.device)
        error = op_checks.SELF_TEST.error(op_checks.SELF_TEST.runner(device), seed=0)
    except DeviceError as problem:
        code = cli.NO_DEVICE
        advice = [str(problem)]
    else:
        code = 0 if error < op_checks.SELF_TEST.tolerance else cli.FAILED
        data |= {"device": device.name, "driver": device.driver.name, "self_test": error}
        data |= {"turned_off": device.turned_off, "target": asdict(device.target)}
        data |= {"speed": device.speed._asdict() if device.speed.cores else None}
        lines += [
            "",
            f"The driver is {device.driver.name}.",
            _measured(device),
            f"The self-test on {device.name} {'FAILED' if code else 'passed'}, with an error of {error:.1e}.",
        ]
        advice = []
        if code:
            advice.append("Update the graphics driver, or choose another adapter with --device.")
        if device.turned_off:
            advice.append(
                f"These failed their own test, so slower kernels stand in: {', '.join(device.turned_off)}. "
                "A newer graphics driver may mend that."
            )
        if not device.target.dawn:
            advice += _advice_on_wgpu()
        if device.target.software:
            advice.append(f"This adapter is the CPU. If the machine has a GPU: {INSTALL_HINT}")
    if not versions["executorch"]:
        advice.append('To export models too, run this in a clone of etwgpu: pip install ".[export]"')
    if args.report:
        failed = report.write(args.report, data | {"advice": advice}, device)
        data |= {"report": str(args.report), "failed": failed}
        if failed:
            code = code or cli.FAILED
            advice.append(f"These checks FAILED: {'; '.join(failed)}.")
        advice.append(f"Wrote {args.report}, which you can attach to a bug report.")
    common.emit(args, data | {"ok": not code, "advice": advice}, *lines, *advice)
    return code


def _measured(device: Device) -> str:
    subgroups = f"subgroups of {device.target.subgroup}" if device.target.subgroup else "no subgroups"
    cores, flops, nbytes = device.speed
    if not cores:
        return f"Kernels are chosen for {subgroups}, and a device of unknown speed."
    speed = f"{cores} cores, {flops / 1e12:.1f} TFLOP/s and {nbytes / 1e9:,.0f} GB/s"
    return f"Kernels are chosen for {subgroups}, {speed}."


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
