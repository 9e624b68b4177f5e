"""How many buffers a kernel binds, against what the device allows."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from etwgpu.ir import sym
from etwgpu.ir.tensor import Tensor
from etwgpu.plan.target import Target
from etwgpu.planner.dataflow import Flow, makes_checks

# What a kernel binds in order to compute a tensor. None stands for the status buffer.
Loads: TypeAlias = frozenset[Tensor | None]


def buffers(tensors: Iterable[Tensor | None], target: Target) -> int:
    """A large tensor takes several."""
    return sum(
        1 if x is None else -(-max(sym.typical(x.numel), 1) * x.dtype.itemsize // target.segment_bytes)
        for x in tensors
    )


def loads_of(flow: Flow, tensor: Tensor, stored: set[Tensor], known: Mapping[Tensor, Loads]) -> Loads:
    """The stored tensors behind the operands, given those of all earlier tensors in `known`."""
    loads: set[Tensor | None] = {None} if makes_checks(tensor) else set()
    for operand in flow.operands(tensor):
        loads |= {operand} if operand in stored else known[operand]
    return frozenset(loads)
