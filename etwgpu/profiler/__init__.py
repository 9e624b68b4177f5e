"""Where the time of a call goes: each dispatch by the GPU's own clock, with the ops behind it."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from etwgpu.ir.graph import TensorType
from etwgpu.profiler.ceilings import Ceilings, ceilings
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.methods.arguments import to_device
from etwgpu.runtime.player.player import Timing
from etwgpu.runtime.program import Program

__all__ = ["Ceilings", "Kernel", "Profile", "ceilings", "profile"]

WARM_UP_SECONDS = 1.0


@dataclass(frozen=True)
class Kernel:
    """One dispatch. `traffic` is the bytes that it must read and write, were each touched once."""

    label: str
    ops: list[str]
    modules: list[str]
    sources: list[str]
    seconds: float
    groups: int
    flops: int
    traffic: int


@dataclass(frozen=True)
class Profile:
    """`call_seconds` is a whole ordinary call, and `host_seconds` its uploads, encoding and submits."""

    device: str
    kernels: list[Kernel]
    call_seconds: float
    host_seconds: float
    cpu_ops: list[str]

    @property
    def gpu_seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def trace(self) -> dict[str, Any]:
        """Chrome's trace format, which Perfetto opens. The dispatches lie end to end, after the submit."""

        def span(track: int, name: str, start: float, seconds: float, **details: Any) -> dict[str, Any]:
            times = {"ts": round(start * 1e6, 3), "dur": round(seconds * 1e6, 3)}
            return {"ph": "X", "pid": 1, "tid": track, "name": name, **times, "args": details}

        events = [
            {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}}
            for track, name in enumerate(("Host", self.device), 1)
        ]
        now = self.host_seconds
        events.append(span(1, "upload, encode, submit", 0, now))
        events.append(span(1, "wait, download", now, max(self.call_seconds - now, 0), cpu_ops=self.cpu_ops))
        for kernel in self.kernels:
            details = {name: value for name, value in vars(kernel).items() if name != "seconds"}
            events.append(
                span(2, " ".join([kernel.label, *kernel.modules[:1]]), now, kernel.seconds, **details)
            )
            # Slices that overlap by a rounding error would be dropped.
            now += kernel.seconds + 2e-9
        return {"traceEvents": events, "displayTimeUnit": "ms"}


def profile(
    program: Program,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str | None = None,
    calls: int = 10,
) -> Profile:
    """Medians over `calls` calls. They and the warm-up change the program's state as any call does."""
    chosen = program.method(method)
    executions: list[tuple[GraphRunner, list[Any]]] = []
    chosen.observe(lambda executable, inputs: executions.append((executable, inputs)), args, kwargs)
    call_seconds = _median(lambda: _timed(lambda: chosen.run(args, kwargs))[0], calls)

    def submit(executable: GraphRunner, inputs: list[Any]) -> float:
        seconds, pending = _timed(lambda: executable.start(inputs))
        pending.result()
        return seconds

    host_seconds = _median(lambda: sum(submit(*execution) for execution in executions), calls)
    kernels = []
    for executable, inputs in executions:
        for timings in zip(*_profiles(executable, inputs, calls)):
            first = timings[0]
            seconds = statistics.median(timing.seconds for timing in timings)
            nodes = [executable.graph.nodes[position] for position in first.dispatch.nodes]
            ops, modules, sources = (
                [name for name in dict.fromkeys(getattr(node, field) for node in nodes) if name]
                for field in ("op", "module", "source")
            )
            work = first.groups, first.flops, first.traffic
            kernels.append(Kernel(first.dispatch.label, ops, modules, sources, seconds, *work))
    return Profile(program.device.name, kernels, call_seconds, host_seconds, program.stats.cpu_ops)


def _profiles(executable: GraphRunner, inputs: list[Any], calls: int) -> Iterator[list[Timing]]:
    """The inputs stay on the GPU, which so has no pause in which to lower its clocks."""
    resident = [
        to_device(executable.device, x, spec.type.dtype)
        if isinstance(x, np.ndarray) and isinstance(spec.type, TensorType)
        else x
        for x, spec in zip(inputs, executable.graph.inputs)
    ]
    for call in range(calls):
        if not executable.target.software:
            executable.exercise(resident, WARM_UP_SECONDS / (30 if call else 1))
        yield executable.profile(resident)


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = call()
    return time.perf_counter() - began, result


def _median(measure: Callable[[], float], count: int) -> float:
    return statistics.median(measure() for _ in range(count))
