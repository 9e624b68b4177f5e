"""Your own ops on the GPU, as formulas or as WGSL. docs/custom.md has examples."""

from etwgpu.custom import math
from etwgpu.custom.definitions import Result, formula, kernel

__all__ = ["Result", "formula", "kernel", "math"]
