"""Checks that a program gives eager PyTorch's results. Replaying goldens needs no torch."""

from typing import TYPE_CHECKING, Any

from etwgpu.errors import needing_torch
from etwgpu.testing.goldens import assert_matches_goldens

if TYPE_CHECKING:
    from etwgpu.testing.eager import assert_matches_eager, compare, save_goldens

__all__ = ["assert_matches_eager", "assert_matches_goldens", "compare", "save_goldens"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'etwgpu.testing' has no attribute {name!r}")
    return getattr(needing_torch("etwgpu.testing.eager", f"etwgpu.testing.{name}"), name)
