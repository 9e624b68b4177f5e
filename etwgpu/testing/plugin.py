"""Fixtures for pytest, which finds them through the installed package."""

from collections.abc import Callable, Iterator
from typing import Any

import pytest

import etwgpu


@pytest.fixture
def matches_eager() -> Callable[..., None]:
    """`etwgpu.testing.assert_matches_eager`, with torch's random numbers seeded."""
    check = etwgpu.testing.assert_matches_eager
    import torch

    torch.manual_seed(0)
    return check


@pytest.fixture
def etwgpu_load() -> Iterator[Callable[..., Any]]:
    """`etwgpu.load`, for programs that are closed when the test ends."""
    programs = []

    def load(*args: Any, **kwargs: Any) -> Any:
        programs.append(etwgpu.load(*args, **kwargs))
        return programs[-1]

    yield load
    for program in programs:
        program.close()
