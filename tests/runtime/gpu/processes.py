"""Runs scripts in processes of their own, with a few helpers defined."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import ctypes, os, sys, numpy as np, pytest
from etwgpu.errors import DeviceError
from etwgpu.runtime import plan_cache
from etwgpu.runtime.gpu import dawn_h, wgpu_native
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore
from etwgpu.runtime.player import transfers
from tests.runtime import plans

def load(plan, data=None):
    plan_cache.make_plan = lambda *_: plan
    store = WeightStore(get_device(), lambda key: memoryview(data[key]))
    program = GraphRunner(plans.vector_graph(), store)
    program.prepare()
    return program

def works(program, n=3):
    x = np.arange(n, dtype="f")
    np.testing.assert_array_equal(program.run([x])[0], x + 2)

def undeclared(name):
    on_dawn = get_device().target.dawn
    return (dawn_h.exports() if on_dawn else wgpu_native._library().__getitem__)(name)

def live_objects():
    if get_device().target.dawn:
        usage = (ctypes.c_uint64 * 7)()
        undeclared("wgpu_dawn_memory_usage")(get_device().driver.device, usage)
        return usage[0]
    report = (ctypes.c_size_t * 4 * 32)()
    undeclared("wgpuGenerateReport")(ctypes.c_void_p(get_device().adapter.instance), report)
    return sum(registry[1] for registry in report)
"""
WGPU = {"ETWGPU_DRIVER": "wgpu", "ETWGPU_PUBLIC_API": "0"}
DRIVERS = {
    "wgpu": WGPU,
    "public API": WGPU | {"ETWGPU_PUBLIC_API": "1"},
    "dawn": {"ETWGPU_DRIVER": "dawn", "ETWGPU_PUBLIC_API": "0"},
}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals or /proc")


def run_process(script, **env):
    """None unsets a variable."""
    environment = os.environ | {"ETWGPU_CACHE": "off"} | env
    return subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        cwd=Path(__file__).parents[3],
        env={name: value for name, value in environment.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=120,
    )


def in_a_process(script, **env):
    """What these tests guard against would abort or hang the test run."""
    done = run_process(script, **env)
    assert done.returncode == 0 and "Exception ignored" not in done.stderr, done.stderr[-3000:]
    return done
