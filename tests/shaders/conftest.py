import pytest

from etwgpu.shaders.job import PlanContext
from etwgpu.shaders.kernels.matmul import tiles
from tests.graphs import live


class Kernels(list):
    """Those that were generated, before any are merged."""

    def that_ran(self, runner):
        """The ones with a choice that the last call dispatched. Its sizes must be the typical ones."""
        dispatches = live(runner.plan)
        assert runner.dispatches == len(dispatches)
        problems = {problem for dispatch in dispatches for problem in dispatch.problem.splitlines()}
        return [kernel for kernel in self if kernel.problem in problems]

    def taken(self, runner):
        return {choice.taken for kernel in self.that_ran(runner) for choice in kernel.choices}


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
    """Makes a tile the only candidate. Mesa's software driver has more workgroup memory than it reports."""
    return lambda tile: monkeypatch.setattr(tiles, "candidates", lambda *_: {tile: 1.0})
