"""Finds out which fast routes of a device work, and how fast it is. The answer is cached."""

import contextlib
import hashlib
import json
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from etwgpu import cache
from etwgpu.errors import DeviceError
from etwgpu.plan.plan import Shader
from etwgpu.plan.target import MatrixShape, best_shape
from etwgpu.runtime.gpu import self_test, speed
from etwgpu.runtime.gpu.driver import Adapter, Driver, Pipeline
from etwgpu.runtime.gpu.self_test import SelfTest
from etwgpu.runtime.gpu.speed import Speed

SUBGROUPS = "subgroups"
F16 = "float16 arithmetic"
PACKED_DOTS = "packed int8 products"
_MANY_REGISTERS = 160

Compile = Callable[[Shader], Future[Pipeline]]


class Survey(NamedTuple):
    # The smallest subgroup, or 0 where subgroups must not be used.
    subgroup: int = 0
    # The routes whose self-test failed.
    turned_off: tuple[str, ...] = ()
    speed: Speed = Speed()


def route_of(shape: MatrixShape) -> str:
    return f"matrix units for {shape.terms}"


def survey(adapter: Adapter, driver: Driver, features: Sequence[str], compile_shader: Compile) -> Survey:
    path = _path(adapter, driver)
    if path:
        with contextlib.suppress(OSError, ValueError, TypeError):
            subgroup, cores, flops, nbytes = map(int, json.loads(cache.load(path)))
            if subgroup in (0, 2, 4, 8, 16, 32) and min(cores + 1, flops, nbytes) > 0:
                return Survey(subgroup, (), Speed(cores, flops, nbytes))
    tests = [(route, test, compile_shader(test.shader)) for route, test in _tests(adapter, features)]
    can_time = "timestamp-query" in features and not adapter.software
    timed = [compile_shader(shader) for shader in (speed.COPY, speed.MULTIPLY) if can_time]
    answers = [(route, _answer(driver, test, pipeline)) for route, test, pipeline in tests]
    sizes = [lanes for route, lanes in answers if route == SUBGROUPS]
    if sizes and adapter.min_subgroup:
        sizes.append(adapter.min_subgroup)
    turned_off = tuple(dict.fromkeys(route for route, answer in answers if not answer))
    found = Survey(min(sizes, default=0), turned_off)
    if timed:
        # Memory may be short, and a model may still fit.
        with contextlib.suppress(DeviceError):
            found = found._replace(speed=speed.measure(driver, *(each.result() for each in timed)))
    # A failure may pass, so it is not remembered.
    if path and not turned_off and (found.speed.cores or not can_time):
        with contextlib.suppress(OSError):
            cache.save(path, json.dumps([found.subgroup, *found.speed]).encode())
    return found


def _tests(adapter: Adapter, features: Sequence[str]) -> list[tuple[str, SelfTest]]:
    tests = [(PACKED_DOTS, self_test.packed_dots())]
    if "shader-f16" in features:
        tests.append((F16, self_test.half_floats()))
    if "subgroup" in features:
        # wgpu rejects the directive that Dawn demands.
        directive = "enable subgroups;" if adapter.driver == "dawn" else ""
        shaders = [(256, 1)]
        if not adapter.min_subgroup and not adapter.software:
            shaders += [(4, 1), (256, _MANY_REGISTERS)]
        tests += [(SUBGROUPS, self_test.subgroups(directive, *sizes)) for sizes in shaders]
    shapes = (best_shape(adapter.matrices, terms) for terms in ("f16", "i8"))
    return tests + [(route_of(shape), self_test.matrices(shape)) for shape in shapes if shape]


def _answer(driver: Driver, test: SelfTest, pipeline: Future[Pipeline]) -> int:
    try:
        return test.run(driver, pipeline.result())
    except DeviceError:
        if driver.failure:
            raise
        return 0


def _path(adapter: Adapter, driver: Driver) -> Path | None:
    folder = cache.cache_dir()
    if folder is None:
        return None
    # Metal's driver has the system's version.
    identity = f"{sorted(adapter.info.items())} {adapter.min_subgroup} {driver.name} {platform.release()}"
    digest = hashlib.sha256(identity.encode())
    for source in (__file__, self_test.__file__, speed.__file__):
        digest.update(Path(source).read_bytes())
    return folder / "devices" / digest.hexdigest()
