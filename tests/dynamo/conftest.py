import contextlib

import pytest
import torch

from etwgpu.dynamo.notices import say_once

HEAVY = ("addmm", "bmm", "convolution", "linear", "matmul", "mm", "scaled_dot_product_attention")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    say_once.cache_clear()


@pytest.fixture
def heavy_ops():
    """A context, whose list then has the products that torch itself ran in it."""

    @contextlib.contextmanager
    def heavy_ops():
        found = []
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            yield found
        names = (event.name.removeprefix("aten::") for event in profile.events())
        found += [name for name in names if name in HEAVY]

    return heavy_ops
