"""How fast a device is, by the GPU's clock."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from etwgpu.plan.plan import Shader
from etwgpu.runtime.gpu.driver import Driver, Launch, Pipeline

THREADS = 256
CHAINS = 16
ROUNDS = 512
GROUP_FLOPS = THREADS * CHAINS * ROUNDS * 8
GROUP_BYTES = THREADS * 16
_MOST_CORES = 1024
# Their 64 MiB are more than a cache holds.
_COPY_GROUPS = 16384
_REPEATS = 3

_HEAD = f"""
@group(0) @binding(0) var<storage, read> source: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> result: array<vec4f>;

@compute @workgroup_size({THREADS})
fn main(@builtin(global_invocation_id) id: vec3u)"""
COPY = Shader(_HEAD + " { result[id.x] = source[id.x] + 1.0; }", (False, True), trusted=True)


def _multiply() -> Shader:
    """Independent chains keep a core full, and their seeds come from memory so that nothing folds."""
    sums = [f"sum{n}" for n in range(CHAINS)]
    lines = [
        "let x = source[id.x] + 0.5;",
        *(f"var {name} = source[id.x ^ {n + 1}u];" for n, name in enumerate(sums)),
        f"for (var k = 0u; k < {ROUNDS}u; k++) {{",
        *(f"{name} = fma({name}, x, x);" for name in sums),
        "}",
        f"result[id.x] = {' + '.join(sums)};",
    ]
    return Shader("\n".join([_HEAD + " {", *lines, "}"]), (False, True), trusted=True)


MULTIPLY = _multiply()


class Speed(NamedTuple):
    """The defaults are those of a small integrated GPU, and stand for one that cannot be measured."""

    # How many workgroups it runs side by side, each at full speed. 0 is unknown.
    cores: int = 0
    # In float32, where a multiply-add counts as two.
    flops_per_second: float = 200e9
    bytes_per_second: float = 20e9

    def seconds(self, flops: int, nbytes: int) -> float:
        return flops / self.flops_per_second + nbytes / self.bytes_per_second


class Stopwatch:
    """Times `COPY` and `MULTIPLY`, with up to `groups` workgroups."""

    def __init__(self, driver: Driver, groups: int) -> None:
        self._driver = driver
        self._buffers = [driver.buffer(groups * GROUP_BYTES) for _ in range(2)]

    def seconds(self, pipeline: Pipeline, *counts: int) -> list[float]:
        """The best time with each count of workgroups. It is infinite if the clock only ever read zero."""
        group = self._driver.group(pipeline.layout, [(buffer, 0, buffer.size) for buffer in self._buffers])
        launches: list[Launch] = [(pipeline, group, count, 1) for count in counts]
        times = self._driver.time(launches * _REPEATS)
        return [shortest(times[n :: len(counts)]) for n in range(len(counts))]


def shortest(times: Iterable[float]) -> float:
    return min((seconds for seconds in times if seconds > 0), default=math.inf)


def measure(driver: Driver, copy: Pipeline, multiply: Pipeline) -> Speed:
    watch = Stopwatch(driver, _COPY_GROUPS)

    def fit_side_by_side(count: int) -> bool:
        # A ratio within one submit does not depend on the GPU's clock rate, which may still be rising.
        alone, together = watch.seconds(multiply, 1, count)
        return together < 1.4 * alone

    cores = largest(fit_side_by_side, _MOST_CORES)
    (multiplying,) = watch.seconds(multiply, 8 * cores)
    (copying,) = watch.seconds(copy, _COPY_GROUPS)
    if cores == _MOST_CORES or math.inf in (multiplying, copying):
        return Speed()
    return Speed(cores, 8 * cores * GROUP_FLOPS / multiplying, 2 * _COPY_GROUPS * GROUP_BYTES / copying)


def largest(holds: Callable[[int], bool], most: int) -> int:
    """Of the counts from 1 to `most`, a power of two. It tries none above twice the answer."""
    step = 1
    while step < most and holds(2 * step):
        step *= 2
    found = step
    while found < most and (step := step // 2):
        if holds(found + step):
            found += step
    return found
