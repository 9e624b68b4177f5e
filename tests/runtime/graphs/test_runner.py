import json
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from etwgpu.errors import DeviceError, Error, InputError
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, TensorType
from etwgpu.plan.codec import from_json, to_json
from etwgpu.runtime import plan_cache
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore
from tests.runtime import plans


def vector_graph(size=plans.N):
    return Graph([InputSpec(0, "x", TensorType(DType.float32, (size,)))])


@pytest.fixture
def executable(monkeypatch):
    """Makes an GraphRunner whose planner is the given function of the data and the options."""
    monkeypatch.setenv("ETWGPU_CACHE", "off")

    def make(planner, graph=None, data=None):
        monkeypatch.setattr(
            plan_cache, "make_plan", lambda graph, data, _, options, ready: planner(data, options)
        )
        return GraphRunner(
            graph or vector_graph(), WeightStore(get_device(), lambda key: memoryview(data[key]))
        )

    return make


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((np.zeros(2, "f"),), r"takes 3 inputs \(x, y, k\), but got 1"),
        ((np.zeros(2), np.zeros((4, 3), "f"), 2), "x: the dtype is float64, but this file takes float32"),
        ((np.zeros(2, ">f4"), np.zeros((4, 3), "f"), 2), "x: the dtype is >f4"),
        ((np.zeros((2, 1), "f"), np.zeros((4, 3), "f"), 2), r"x: the shape is \[2, 1\]"),
        ((np.zeros(9, "f"), np.zeros((18, 3), "f"), 9), "x: dimension 0 is 9, but this file takes 1 to 8"),
        ((np.zeros(2, "f"), np.zeros((4, 5), "f"), 2), "y: dimension 1 is 5, but this file takes 3"),
        ((np.zeros(2, "f"), np.zeros((5, 3), "f"), 2), "is 5, but it must be 4, since x: dimension 0 is 2"),
        ((np.zeros(2, "f"), np.zeros((4, 3), "f"), 2.0), "k: expected an integer, but got float"),
        (([1.0, 2.0], np.zeros((4, 3), "f"), 2), "x: expected a tensor, but got list"),
    ],
)
def test_inputs_that_do_not_fit_are_named(executable, inputs, message):
    n = sym.symbol("n", 1, 8)
    graph, plan = vector_graph(n), plans.chain(n=n)
    graph.inputs += [InputSpec(1, "y", TensorType(DType.float32, (2 * n, 3))), InputSpec(2, "k", n)]
    plan.inputs += [plans.Port(DType.float32, (2 * n, 3), ()), n]
    program = executable(lambda *_: plan, graph)
    good = (np.zeros(2, "f"), np.zeros((4, 3), "f"), 2)
    assert program.run(good)[0].tolist() == [1, 1]
    with pytest.raises(InputError, match=message):
        program.run(inputs)
    assert program.run(good)[0].tolist() == [1, 1]


def test_a_failed_guard_gets_a_plan_that_reaches_further(executable):
    asked = []

    def planner(data, options):
        asked.append((options.outputs, options.size_hints))
        return plans.paged(4096 if options.size_hints else 256)

    program = executable(planner)
    for n, outputs in ((5, None), (1000, None), (5, None), (5, (0,)), (2000, None)):
        x = np.arange(n, dtype="f")
        np.testing.assert_array_equal(program.run([x], outputs)[0], x + 1)
    assert asked == [(None, ()), (None, (("n", 1000),)), ((0,), ())]
    with pytest.raises(DeviceError, match="too large"):
        program.run([np.zeros(5000, "f")])


def test_results_on_the_device_outlive_the_next_call_and_the_program(executable):
    program = executable(lambda *_: plans.chain())
    first = program.run([np.zeros(3, "f")], on_device=True)[0]
    second = program.run([first], on_device=True)[0]
    program.close()
    assert (first.shape, first.dtype, program.gpu_bytes) == ((3,), DType.float32, 0)
    assert (first.numpy().tolist(), second.numpy().tolist()) == ([1] * 3, [2] * 3)
    with pytest.raises(Error, match="closed"):
        program.run([first])


def test_eight_threads_share_one_executable(executable):
    program = executable(lambda *_: plans.chain(3))

    def work(seed):
        for n in np.random.default_rng(seed).integers(0, 3000, 40):
            x = np.arange(n, dtype="f") * seed
            np.testing.assert_array_equal(program.run([x])[0], x + 3)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("plan", [plans.chain(3), plans.paged(256), plans.accumulate(), plans.positives()])
def test_a_plan_survives_json(plan):
    assert from_json(json.loads(json.dumps(to_json(plan)))) == plan


def test_cached_plans_are_reused_until_damaged_or_stale(executable, monkeypatch, tmp_path):
    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path))
    monkeypatch.setattr(plan_cache, "WORTH_SECONDS", 0)
    made = []

    def planner(data, options):
        made.append(data("steps")[0])
        return plans.chain(made[-1])

    def answer(steps, graph=None):
        return executable(planner, graph, {"steps": bytes([steps])}).run([np.zeros(1, "f")])[0].item()

    assert (answer(2), answer(2), made) == (2, 2, [2])
    assert (answer(3), answer(3), made) == (3, 3, [2, 3])
    (entry,) = (tmp_path / "plans").iterdir()
    good = entry.read_bytes()
    for damaged in (b"", good[:-5], good[:60] + bytes([good[60] ^ 4]) + good[61:]):
        entry.write_bytes(damaged)
        made.clear()
        assert (answer(3), answer(3), made) == (3, 3, [3])
    assert (answer(3, vector_graph(sym.symbol("n", 0, 5))), made) == (3, [3, 3])
    monkeypatch.setattr(plan_cache, "source_digest", lambda: "another release")
    assert (answer(3), made) == (3, [3, 3, 3])


def test_adapters_are_chosen_by_index_or_name():
    device = get_device(0)
    assert get_device(device.name[:6].upper()) is device and get_device("0") is device
    for selector in ("no such adapter", 15, -1):
        with pytest.raises(DeviceError, match="No adapter matches .* 0: "):
            get_device(selector)


PRELUDE = """
import os, sys, numpy as np, pytest
from etwgpu.errors import DeviceError
from etwgpu.runtime import plan_cache
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore
from tests.runtime import plans
from tests.runtime.graphs import test_runner

def load(plan, data=None):
    plan_cache.make_plan = lambda *_: plan
    store = WeightStore(get_device(), lambda key: memoryview(data[key]))
    program = GraphRunner(test_runner.vector_graph(), store)
    program.prepare()
    return program

def works(program, n=3):
    x = np.arange(n, dtype="f")
    np.testing.assert_array_equal(program.run([x])[0], x + 2)
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals or /proc")


def in_a_process(script, **env):
    """What these tests guard against would abort or hang the test run."""
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"ETWGPU_CACHE": "off"} | env,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.mark.parametrize("public", ["0", "1"])
def test_a_lost_device_raises(public):
    script = """
    program = load(plans.chain(2))
    works(program), works(program)
    kept = program.run([np.zeros(2, "f")], on_device=True)[0]
    get_device().driver.gpu.destroy()
    for attempt in (lambda: works(program, 2), lambda: works(program, 9000), kept.numpy, program.store.reset):
        with pytest.raises(DeviceError, match="lost"):
            attempt()
    program.close(), program.store.close()
    """
    in_a_process(script, ETWGPU_PUBLIC_API=public)


@linux_only
def test_running_out_of_memory_raises_and_the_program_goes_on():
    script = """
    import resource
    program = load(plans.chain(2))
    works(program)
    size = min(get_device().target.max_binding_bytes, 128 << 20)
    x, hoard = np.zeros(size // 4, "f"), []
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    # A software driver allocates address space. A GPU has to be filled.
    if get_device().target.software:
        resource.setrlimit(resource.RLIMIT_AS, (used + 6 * size, -1))
    with pytest.raises(DeviceError, match="out of memory"):
        while True:
            hoard.append(program.run([x], on_device=True))
    hoard.clear()
    works(program)
    """
    in_a_process(script)


@linux_only
def test_use_after_fork_raises():
    script = """
    program = load(plans.chain(2))
    works(program)
    if (child := os.fork()) == 0:
        for attempt in (lambda: works(program), get_device):
            with pytest.raises(DeviceError, match="spawn"):
                attempt()
        program.close()
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    works(program)
    """
    in_a_process(script)


@linux_only
@pytest.mark.parametrize("public", ["0", "1"])
def test_an_interrupt_at_any_line_leaves_a_usable_program(public):
    script = """
    def interrupted_at(line, call):
        def trace(frame, event, arg):
            nonlocal line
            if "etwgpu" + os.sep + "runtime" not in frame.f_code.co_filename:
                return None
            line -= event == "line"
            if line == 0:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return line <= 0

    for n in (3, 5000):
        line, more = 0, True
        while more:
            line, program = line + 1, load(plans.chain(2))
            works(program)
            more = interrupted_at(line, lambda: works(program, n))
            for size in (n, 3) if line % 2 else (3, n):
                works(program, size)
        assert line > 100
    """
    in_a_process(script, ETWGPU_PUBLIC_API=public)


@linux_only
def test_without_a_driver_the_error_says_what_to_install():
    script = """
    with pytest.raises(DeviceError, match="No WebGPU adapter .* mesa-vulkan-drivers"):
        get_device()
    """
    in_a_process(script, VK_ICD_FILENAMES=os.devnull, VK_DRIVER_FILES=os.devnull)


def test_portable_means_the_default_limits_and_a_software_driver_is_named_once():
    script = """
    from etwgpu.plan.target import Target
    device = get_device()
    assert get_device().target == Target(software=device.target.software)
    assert not device.driver.gpu.features & {"shader-f16", "subgroup"}
    assert device.driver.gpu.limits["max-storage-buffers-per-shader-stage"] == 8
    print(int(device.target.software))
    """
    done = in_a_process(script, ETWGPU_PORTABLE="1", ETWGPU_DEVICE="")
    assert done.stderr.count("runs slowly on the CPU") == int(done.stdout)


@linux_only
@pytest.mark.slow
def test_many_calls_and_loads_leak_nothing():
    script = """
    import wgpu
    rng = np.random.default_rng(0)

    def memory():
        objects = wgpu.diagnostics.wgpu_native_counts.get_dict()["total"]["count"]
        return np.array([int(open("/proc/self/statm").read().split()[1]), objects])

    def exercise(calls, loads):
        for n in rng.integers(0, 20_000, calls):
            works(program, n)
        for _ in range(loads):
            other = load(plans.accumulate(100_000), plans.accumulate_data(100_000))
            other.run([np.ones(100_000, "f")], on_device=True)
            other.close(), other.store.close()

    program = load(plans.chain(2))
    exercise(1000, 20)
    before, gpu_bytes = memory(), program.gpu_bytes
    exercise(10_000, 200)
    assert (memory() <= 1.02 * before).all() and program.gpu_bytes <= 1.02 * gpu_bytes, (before, memory())
    """
    in_a_process(script)


@pytest.mark.parametrize("public", ["0", "1"])
def test_a_call_that_was_encoded_ahead_in_vain_is_freed(public):
    script = """
    import gc, wgpu

    def objects():
        program = load(plans.chain(2))
        for n in (3, 3, 9, 9, 3, 3):
            works(program, n)
        program.close()
        gc.collect()
        return wgpu.diagnostics.wgpu_native_counts.get_dict()["total"]["count"]

    assert objects() == objects()
    """
    in_a_process(script, ETWGPU_PUBLIC_API=public)
