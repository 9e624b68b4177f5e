"""Checks that no call can depend on an earlier one, except through the states.

A pass that breaks this gives right results at the first call and wrong ones later, so it is checked for
every plan, on the kernels and buffers as they will run.
"""

from etwgpu.errors import Error
from etwgpu.ir.primitives import Scatter
from etwgpu.planner.generate import Schedule
from etwgpu.planner.memory import Memory
from etwgpu.shaders.job import Kernel
from etwgpu.shaders.wgsl.storage import Storage


class UnsoundPlan(Error):
    """The planner has made a plan that could give wrong results."""

    def __init__(self, kernel: Kernel, problem: str) -> None:
        super().__init__(f"This is a bug in etwgpu: it planned a {kernel.label} kernel that {problem}.")


def verify(schedule: Schedule, memory: Memory) -> None:
    """No kernel of a call writes what the load fills, nor reads scratch that this call has not written."""
    # What each buffer holds. Scratch is shared, so it is not enough that something was written to it.
    steps = [kernel for stage in schedule.stages for kernel in stage.kernels]
    used = {place for kernel in steps for place in kernel.storages}
    inputs = [place for place, buffer in memory.fixed.items() if buffer.kind == "input" and place in used]
    holder: dict[int, Storage] = {buffer: place for place in inputs for buffer in memory.segments(place)}
    for kernel in [*steps, *(kernel for stage in schedule.stages for kernel in stage.undo)]:
        roots = [root for group in schedule.groups[kernel] for root in group.roots]
        partly_written = {schedule.context.storages[root] for root in roots if isinstance(root, Scatter)}
        bound = [
            (place, writes, buffer)
            for place, writes in zip(kernel.storages, kernel.writes, strict=True)
            for buffer in memory.segments(place)
        ]
        if len({buffer for _, _, buffer in bound}) < len(bound):
            raise UnsoundPlan(kernel, "has two tensors in one buffer")
        for place, writes, buffer in bound:
            kind = memory.buffers[buffer].kind
            if kind in ("weight", "derived") and writes:
                raise UnsoundPlan(kernel, "writes a buffer that is filled at load")
            needs_contents = not writes or place in partly_written
            if kind in ("scratch", "input", "output") and needs_contents and holder.get(buffer) is not place:
                raise UnsoundPlan(kernel, "reads memory that this call has not written")
        holder |= {buffer: place for place, writes, buffer in bound if writes}
