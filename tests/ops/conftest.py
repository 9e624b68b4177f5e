import os

import pytest
import torch

import etwgpu


@pytest.fixture
def check(export, each_driver):
    """Asserts that a function gives eager's results, with every op on the GPU.

    One program gets the example, `runs` or else other values, and the example again.
    `dynamic` names, for each argument, the dimensions that `runs` vary. `exact` allows no error.
    """

    def check(model, *example, dynamic=None, runs=(), exact=False, **options):
        if dynamic:
            options["dynamic_shapes"] = [dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in dynamic]
        options |= {"rtol": 0, "atol": 0} if exact else {}
        etwgpu.testing.assert_matches_eager(model, example, runs=[example, *runs], widen=False, **options)

    torch.manual_seed(0)
    return check


@pytest.fixture(autouse=True)
def runtime(request, monkeypatch):
    """With ETWGPU_PLAYER set to the name of a plan, each program runs in a browser instead."""
    if plan := os.environ.get("ETWGPU_PLAYER"):
        from tests.browser import InBrowser

        page = request.getfixturevalue("page")
        monkeypatch.setattr(etwgpu, "load", lambda file, **options: InBrowser(page, file, plan, **options))
