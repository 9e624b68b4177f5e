"""What `doctor --report` adds: the op checks and a short benchmark, in one file."""

import contextlib
import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from etwgpu import profiler
from etwgpu.cli import common, op_checks
from etwgpu.errors import Error
from etwgpu.runtime.gpu.device import Device
from etwgpu.serialization.files import replacing

_CALLS = 10


def write(path: Path, found: dict[str, Any], device: Device | None) -> list[str]:
    """Gives the names of what failed.

    A driver may crash, so the file is written before each step, and then names the one that was running.
    """
    steps: dict[str, Callable[[], dict[str, Any]]] = {}
    if device:
        steps = {name: partial(_checked, check, device) for name, check in op_checks.CHECKS.items()}
        side = 128 if device.target.software else 2048
        for m, precision in ((side, "f32"), (side, "f16"), (1, "f32")):
            check = op_checks.product(m, side, side, precision)
            steps[f"speed of {m}x{side}x{side}, {precision}"] = partial(_timed, check, device)
        if "timestamp-query" in device.features:
            steps["ceilings"] = lambda: {"ok": True, **asdict(profiler.ceilings(device))}
    results: dict[str, dict[str, Any]] = {}

    def save(running: str | None) -> None:
        with replacing(path) as file:
            report = found | {"results": results, "running": running}
            file.write(json.dumps(common.strict(report), indent=2).encode())

    for name in common.progress(list(steps), "Checking"):
        save(name)
        try:
            results[name] = steps[name]()
        except Error as error:
            results[name] = {"ok": False, "failure": str(error)}
    save(None)
    return [name for name, result in results.items() if not result["ok"]]


def _checked(check: op_checks.Check, device: Device) -> dict[str, Any]:
    with contextlib.closing(check.runner(device)) as runner:
        errors = [check.error(runner, seed) for seed in (0, 1, 0)]
    return {"ok": all(error <= check.tolerance for error in errors), "errors": errors}


def _timed(check: op_checks.Check, device: Device) -> dict[str, Any]:
    """The best call, and by the GPU's clock its kernels."""
    inputs = check.draw(0)
    with contextlib.closing(check.runner(device)) as runner:
        error = check.error(runner, 0)
        seconds = math.inf
        for _ in range(_CALLS):
            began = time.perf_counter()
            runner.run(inputs)
            seconds = min(seconds, time.perf_counter() - began)
        timings = runner.profile(inputs) if "timestamp-query" in device.features else []
    kernels = [{"label": t.dispatch.label, "seconds": t.seconds, "flops": t.flops} for t in timings]
    return {"ok": error <= check.tolerance, "errors": [error], "call_seconds": seconds, "kernels": kernels}
