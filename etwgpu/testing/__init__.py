"""Checks that a program gives eager PyTorch's results. Replaying goldens needs no torch."""

from typing import TYPE_CHECKING, Any

from etwgpu.errors import needing_torch

if TYPE_CHECKING:
    from etwgpu.testing.eager import assert_matches_eager, compare, save_goldens
    from etwgpu.testing.goldens import assert_matches_goldens

__all__ = ["assert_matches_eager", "assert_matches_goldens", "compare", "save_goldens"]


def __getattr__(name: str) -> Any:
    """Imports on first use, since pytest loads this package in every project that has etwgpu installed."""
    if name not in __all__:
        raise AttributeError(f"module 'etwgpu.testing' has no attribute {name!r}")
    home = "goldens" if name == "assert_matches_goldens" else "eager"
    return getattr(needing_torch(f"etwgpu.testing.{home}", f"etwgpu.testing.{name}"), name)
