"""From a graph to a Plan: what is stored, what fuses, layouts, kernels and memory."""

from etwgpu.planner.assemble import plan

__all__ = ["plan"]
