import os
from unittest import mock

import pytest
import torch

import etwgpu
from etwgpu import exporter
from tests.drivers import drivers_to_test, on_driver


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


@pytest.fixture(autouse=True)
def runtime(request, monkeypatch):
    """With ETWGPU_PLAYER set to the name of a plan, each program runs in a browser instead."""
    if plan := os.environ.get("ETWGPU_PLAYER"):
        from tests.browser import InBrowser

        page = request.getfixturevalue("page")
        monkeypatch.setattr(etwgpu, "load", lambda file, **options: InBrowser(page, file, plan, **options))
