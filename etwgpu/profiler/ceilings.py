"""The most that a shader can move and compute on a device, by measurement."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2

from etwgpu.errors import DeviceError
from etwgpu.plan.plan import Buffer, Dispatch, Plan, Shader
from etwgpu.runtime.gpu.device import Device
from etwgpu.runtime.player.player import Player, Timing
from etwgpu.runtime.player.weights import WeightStore

CHAINS = 16
ROUNDS = 512
THREADS = 256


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
    multiplies = 16 if device.target.software else 4096
    copies = min(copies, device.target.max_binding_bytes // (16 * THREADS))
    nbytes = copies * THREADS * 16
    flops = multiplies * THREADS * CHAINS * ROUNDS * 8
    plan = Plan(device.target.max_binding_bytes, [Buffer("scratch", nbytes), Buffer("scratch", nbytes)])
    for name, groups in (("copy", copies), ("multiply", multiplies)):
        template = jinja2.Template(Path(__file__).with_name(f"{name}.wgsl").read_text(encoding="utf-8"))
        plan.steps += [Dispatch(len(plan.shaders), (0, 1), (), groups, name)] * 4
        plan.shaders.append(Shader(template.render(chains=CHAINS, rounds=ROUNDS), (False, True)))
    timings: list[Timing] = []
    with device.use():
        player = Player(plan, WeightStore(device, dict[str, memoryview]().__getitem__))
        # An idle GPU takes a while to raise its clocks.
        while len(timings) < 4000 and sum(timing.seconds for timing in timings) < 0.5:
            player.start([], {}, timings=timings).result()
        player.close()

    def best(label: str) -> float:
        # A clock too coarse for a dispatch reads zero.
        readings = [t.seconds for t in timings if t.dispatch.label == label and t.seconds > 0]
        if not readings:
            raise DeviceError(
                f"The clock of {device.name} read zero for every dispatch, so it cannot profile."
            )
        return min(readings)

    return Ceilings(2 * nbytes / best("copy"), flops / best("multiply"))
