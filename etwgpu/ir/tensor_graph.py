"""A whole graph as tensors: what lowering makes, rewrites change, and the planner takes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from etwgpu.ir.shapes import Requirement
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import State, Tensor

Output: TypeAlias = Tensor | Size | float | None


@dataclass
class TensorGraph:
    """Tensors are values: nothing here is written in place, and nothing has a layout yet."""

    inputs: list[Tensor | Size] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    # For each output, the dimensions that it drops at calls where their size is 1.
    optional: list[tuple[int, ...]] = field(default_factory=list)
    # The values that each state takes in turn during a call. It keeps the last.
    updates: dict[State, tuple[Tensor, ...]] = field(default_factory=dict)
    # The tensors whose one number may be used as a size, by the name of its symbol.
    items: dict[str, Tensor] = field(default_factory=dict)
    requirements: list[Requirement] = field(default_factory=list)
    # The position of the graph node that each tensor stems from.
    origins: dict[Tensor, int] = field(default_factory=dict)

    @property
    def roots(self) -> list[Tensor]:
        outputs = [x for x in self.outputs if isinstance(x, Tensor)]
        return [*outputs, *(x for values in self.updates.values() for x in values), *self.items.values()]

    def tensors(self) -> list[Tensor]:
        return in_order(self.roots)


def in_order(roots: Iterable[Tensor]) -> list[Tensor]:
    """The roots and all that they are made of, each after its operands."""
    ordered: dict[Tensor, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [operand for operand in stack[-1].operands if operand not in ordered]
        if waiting:
            stack += reversed(waiting)
        else:
            ordered[stack.pop()] = None
    return list(ordered)
