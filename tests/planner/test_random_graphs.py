"""Set ETWGPU_GRAPHS for a longer run, and ETWGPU_SEED for another one."""

import os
from dataclasses import replace

import torch
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

from etwgpu.plan.plan import Options
from etwgpu.plan.target import Target
from etwgpu.runtime.gpu.device import get_device
from etwgpu.runtime.graphs.runner import GraphRunner
from etwgpu.runtime.player.weights import WeightStore
from tests.planner.random_graphs import RUNS, Builder


@seed(int(os.environ.get("ETWGPU_SEED", 0)))
@settings(
    max_examples=int(os.environ.get("ETWGPU_GRAPHS", 60)),
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(use_true_random=True))
def test_random_graphs_match_eager_with_fusion_on_and_off(random):
    built, device = Builder(random), get_device()
    note("\n".join(map(str, [built.symbols, *built.graph.inputs, *built.graph.nodes, built.graph.outputs])))
    target = random.choice([device.target, replace(Target(), software=device.target.software)])
    for fuse in (True, False):
        executable = GraphRunner(
            built.graph, WeightStore(device, built.data.__getitem__), Options(fuse=fuse), target
        )
        for run in range(RUNS):
            results = executable.run([value.runs[run].numpy() for value in built.inputs])
            for result, value in zip(results, built.outputs, strict=True):
                expected = value.runs[run]
                scale = 0 if value.exact or not expected.numel() else max(float(expected.abs().max()), 1)
                torch.testing.assert_close(torch.from_numpy(result), expected, rtol=0, atol=1e-4 * scale)
        executable.close()
