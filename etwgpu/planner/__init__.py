"""From a graph to a Plan: what is stored, what fuses, layouts, kernels and memory."""

from etwgpu.planner.generate import Ready
from etwgpu.planner.pipeline import plan

__all__ = ["Ready", "plan"]
