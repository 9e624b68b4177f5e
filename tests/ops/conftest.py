import os
from functools import partial
from unittest import mock

import pytest
import torch

import etwgpu
from etwgpu import exporter
from tests.drivers import drivers_to_test, on_driver
from tests.foreign import fast_math
from tests.foreign.compilers import has_tools
from tests.foreign.shaders import ForeignShaders


def once(owner, name):
    """Within this context, the function gives its first result again. Exports take most of a test's time."""
    function, results = getattr(owner, name), []

    def first_result(*args, **kwargs):
        if not results:
            results.append(function(*args, **kwargs))
        return results[0]

    return mock.patch.object(owner, name, first_result)


@pytest.fixture
def check(export, request):
    """Asserts that a function gives eager's results, with every op on the GPU, on each driver.

    One program gets the example, `runs` or else other values, and the example again.
    `dynamic` names, for each argument, the dimensions that `runs` vary. `exact` allows no error.
    """

    def check(model, *example, dynamic=None, runs=(), exact=False, **options):
        if dynamic:
            options["dynamic_shapes"] = [dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in dynamic]
        options |= {"rtol": 0, "atol": 0} if exact else {}
        options |= {"runs": [example, *runs], "widen": False}
        with once(exporter, "trace"), once(etwgpu, "export"):
            for driver in drivers_to_test():
                with on_driver(driver, request):
                    etwgpu.testing.assert_matches_eager(model, example, **options)

    torch.manual_seed(0)
    return check


@pytest.fixture(scope="module")
def foreign_shaders():
    """Those of a file's tests are compiled together at its end. A complaint names the test."""
    yield (shaders := ForeignShaders())
    shaders.compile()


@pytest.fixture(autouse=True)
def planned_for_other_systems(request, monkeypatch):
    """Each graph is also planned for Metal and for D3D12. Without the tools, tests/foreign says so."""
    if has_tools():
        request.getfixturevalue("foreign_shaders").watch(monkeypatch, request.node.name)


@pytest.fixture(autouse=True)
def runtime(request, monkeypatch):
    """ETWGPU_PLAYER may be "fast-math", or the name of a plan with which programs run in a browser."""
    if os.environ.get("ETWGPU_PLAYER") == "fast-math":
        monkeypatch.setattr(etwgpu, "load", partial(etwgpu.load, device=fast_math.device()))
    elif plan := os.environ.get("ETWGPU_PLAYER"):
        from tests.browser import InBrowser

        page = request.getfixturevalue("page")
        monkeypatch.setattr(etwgpu, "load", lambda file, **options: InBrowser(page, file, plan, **options))
