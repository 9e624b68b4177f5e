import pytest

from etwgpu.ir import sym
from etwgpu.shaders.job import PlanContext
from etwgpu.shaders.kernels.matmul import tiles


class Kernels(list):
    """Those that were generated, before any are merged."""

    def that_ran(self, runner, **sizes):
        """The ones with a choice that the last call dispatched, where its symbols had these values."""
        dispatches = [step for step in runner.plan.steps if sym.evaluate(step.groups, sizes)]
        assert runner.dispatches == len(dispatches)
        problems = {problem for dispatch in dispatches for problem in dispatch.problem.splitlines()}
        return [kernel for kernel in self if kernel.problem in problems]

    def taken(self, runner, **sizes):
        return {choice.taken for kernel in self.that_ran(runner, **sizes) for choice in kernel.choices}


@pytest.fixture
def kernels(monkeypatch):
    made, record = Kernels(), PlanContext.record

    def recording(context, kernel):
        made.append(kernel)
        record(context, kernel)

    monkeypatch.setattr(PlanContext, "record", recording)
    return made


@pytest.fixture
def force_tile(monkeypatch):
    """Makes a tile the only candidate, on wgpu, which has no matrix units to prefer. It also lets a tile have
    the workgroup memory that Mesa's software driver has, but does not report."""
    monkeypatch.setenv("ETWGPU_DRIVER", "wgpu")
    return lambda tile: monkeypatch.setattr(tiles, "candidates", lambda *_: {tile: 1.0})
