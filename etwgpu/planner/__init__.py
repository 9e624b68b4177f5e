"""From a graph to a Plan: what is stored, what fuses, layouts, kernels and memory."""

from etwgpu.planner.pipeline import Ready, plan

__all__ = ["Ready", "plan"]
