"""What each op means, in a few primitives. Every module of this package may register lowerings."""

import importlib
import pkgutil

from etwgpu.ops.lower import Lowered, lower, refusal
from etwgpu.ops.registry import KEEP_WHOLE, LOWERINGS

__all__ = ["KEEP_WHOLE", "Lowered", "lower", "names", "refusal"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def names() -> frozenset[str]:
    """The registered ops."""
    return frozenset(LOWERINGS)
