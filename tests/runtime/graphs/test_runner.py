import json
from concurrent.futures import ThreadPoolExecutor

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
from tests.runtime.plans import vector_graph


@pytest.fixture
def executable(monkeypatch):
    """Makes a GraphRunner whose planner is the given function of the data and the options."""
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


def test_a_plan_that_is_outgrown_after_it_changed_a_state_is_undone_and_replaced(executable):
    graph = Graph([InputSpec(0, "x", TensorType(DType.int32, (4,)))])
    program = executable(lambda _, options: plans.ledger(1000 if options.size_hints else 100), graph)
    total = np.zeros(4, "i")
    for first in (3, 500, 4):
        total = (total + (x := np.array([first, 1, 2, 3], "i"))) * 2
        np.testing.assert_array_equal(program.run([x])[0], total)


def test_results_on_the_device_outlive_the_next_call_and_the_program(executable):
    program = executable(lambda *_: plans.chain())
    first = program.run([np.zeros(3, "f")], on_device=True)[0]
    second = program.run([first], on_device=True)[0]
    program.close()
    assert (first.shape, first.dtype, program.gpu_bytes) == ((3,), DType.float32, 0)
    assert (first.numpy().tolist(), second.numpy().tolist()) == ([1] * 3, [2] * 3)
    with pytest.raises(Error, match="closed"):
        program.run([first])


def test_eight_threads_share_one_executable(each_driver, executable):
    program = executable(lambda *_: plans.chain(3))

    def work(seed):
        for n in np.random.default_rng(seed).integers(0, 3000, 40):
            x = np.arange(n, dtype="f") * seed
            np.testing.assert_array_equal(program.run([x])[0], x + 3)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("plan", [plans.chain(3), plans.paged(256), plans.accumulate(), plans.ledger()])
def test_a_plan_survives_json(plan):
    assert from_json(json.loads(json.dumps(to_json(plan)))) == plan


def test_cached_plans_are_reused_until_damaged_or_stale(executable, monkeypatch, tmp_path):
    monkeypatch.setenv("ETWGPU_CACHE", str(tmp_path))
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
