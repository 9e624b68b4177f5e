"""Set ETWGPU_GRAPHS for a longer run, and ETWGPU_SEED for another one."""

import os
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

from etwgpu import InputError
from etwgpu.plan.plan import Options
from etwgpu.plan.target import Target
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore
from tests.planner.random_graphs import RUNS, STEPS, Builder
from tests.planner.random_states import StatefulModel

pytestmark = pytest.mark.usefixtures("each_driver")


def random_cases(quick):
    def decorate(test):
        limits = settings(
            max_examples=int(os.environ.get("ETWGPU_GRAPHS", quick)),
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        return seed(int(os.environ.get("ETWGPU_SEED", 0)))(
            limits(given(st.randoms(use_true_random=True))(test))
        )

    return decorate


def describe(graph):
    note("\n".join(map(str, [*graph.inputs, *graph.states, *graph.nodes, graph.outputs])))


def some_target(random):
    target = get_device().target
    return random.choice([target, replace(Target(), software=target.software)])


@random_cases(quick=20)
def test_random_graphs_match_eager_with_fusion_on_and_off(random):
    built = Builder(random).grow(STEPS, random.randint(2, 14))
    describe(built.graph)
    target = some_target(random)
    for fuse in (True, False):
        store = WeightStore(get_device(), built.data.__getitem__)
        runner = GraphRunner(built.graph, store, Options(fuse=fuse), target)
        for run in (*range(RUNS), 0):
            results = runner.run([value.runs[run].numpy() for value in built.inputs])
            for result, value in zip(results, built.outputs, strict=True):
                expected = value.runs[run]
                scale = 0 if value.exact or not expected.numel() else max(float(expected.abs().max()), 1)
                torch.testing.assert_close(torch.from_numpy(result), expected, rtol=0, atol=1e-4 * scale)
        runner.close()


@random_cases(quick=8)
def test_random_methods_change_their_states_as_in_eager(random):
    model = StatefulModel(random)
    store, target = WeightStore(get_device(), model.data.__getitem__), some_target(random)
    options = Options(fuse=random.random() < 0.8, undo=random.choice(["faults", "faults", "always"]))
    runners = [GraphRunner(method.graph, store, options, target) for method in model.methods]
    reader = GraphRunner(model.reader, store, options, target)
    for method in model.methods:
        describe(method.graph)
    for _ in range(8):
        chosen = random.randrange(len(runners))
        method = model.methods[chosen]
        inputs = [value.runs[run].clone() for run in [random.randrange(RUNS)] for value in method.inputs]
        note(f"method {chosen} at {[list(x.shape) for x in inputs]}")
        if method.indices and random.random() < 0.15:
            inputs[random.choice(method.indices)][-1] = 1000
            with pytest.raises(InputError, match="1000"):
                runners[chosen].run([x.numpy() for x in inputs])
        elif (expected := model.call(method, inputs)) is not None:
            results = runners[chosen].run([x.numpy() for x in inputs])
            torch.testing.assert_close(list(map(torch.from_numpy, results)), expected, rtol=0, atol=0)
        states = list(map(torch.from_numpy, reader.run([])))
        torch.testing.assert_close(states, model.states, rtol=0, atol=0)
    for runner in (*runners, reader):
        runner.close()
