"""The most that a shader can move and compute on a device, by a longer measurement than at its opening."""

import math
import time
from dataclasses import dataclass
from functools import cache

from etwgpu.errors import DeviceError
from etwgpu.runtime.gpu import speed
from etwgpu.runtime.gpu.device import Device

# An idle GPU takes a while to raise its clocks.
SECONDS = 0.5


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    # In float32, where a multiply-add counts as two.
    flops_per_second: float


@cache
def ceilings(device: Device) -> Ceilings:
    if "timestamp-query" not in device.features:
        raise DeviceError(f"{device.name} has no timestamp queries, which a profile needs.")
    # As much as one row of workgroups reaches, which is more than a cache holds.
    copies = 4096 if device.target.software else 65535
    copies = min(copies, device.target.max_binding_bytes // speed.GROUP_BYTES)
    multiplies = 16 if device.target.software else 32 * device.target.cores
    copy, multiply = (device.compile(shader, False).result() for shader in (speed.COPY, speed.MULTIPLY))
    copying = []
    multiplying = []
    with device.use():
        watch = speed.Stopwatch(device.driver, max(copies, multiplies))
        deadline = time.perf_counter() + SECONDS
        while time.perf_counter() < deadline:
            copying += watch.seconds(copy, copies)
            multiplying += watch.seconds(multiply, multiplies)
    if math.inf in (min(copying), min(multiplying)):
        raise DeviceError(f"The clock of {device.name} read zero for every dispatch, so it cannot profile.")
    return Ceilings(
        2 * copies * speed.GROUP_BYTES / min(copying), multiplies * speed.GROUP_FLOPS / min(multiplying)
    )
