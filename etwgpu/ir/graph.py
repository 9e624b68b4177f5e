"""A graph of ATen-level ops: what a delegate blob holds, whoever wrote it.

Only the inputs carry shapes. Lowerings derive all the others, so size arithmetic (`sym_size`,
`add`, `floordiv`, ...) appears as ordinary nodes.
"""

from dataclasses import dataclass, field
from typing import TypeAlias

from etwgpu.ir.dtype import DType
from etwgpu.ir.sym import Size, Sym

# The name and the data of the state that random ops draw from. Whoever loads a graph supplies it.
SEED_KEY = "etwgpu/seed"


@dataclass(frozen=True)
class Ref:
    """A value that an input, a constant, a state or an earlier node defines."""

    id: int


# Layouts, devices and memory formats mean nothing to a lowering, and are stored as None.
Argument: TypeAlias = "bool | int | float | str | DType | Sym | Ref | list[Argument] | None"


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class InputSpec:
    """A tensor, or an integer when `type` is a size.

    Each symbol of the graph is, on its own, a dimension or the value of some input.
    """

    id: int
    name: str
    type: TensorType | Size


@dataclass(frozen=True)
class WeightSpec:
    """A weight, whose contiguous little-endian elements are the named data `key`."""

    id: int
    key: str
    type: TensorType


@dataclass(frozen=True)
class StateSpec:
    """A mutable buffer, shared between graphs by `name`.

    It starts as the named data `key` (zeros if that is empty), and after a call it holds `update`.
    """

    id: int
    name: str
    key: str
    type: TensorType
    update: Ref | None = None


@dataclass(frozen=True)
class Node:
    """One op, named like `aten.add.Tensor`; size arithmetic has bare names like `add`.

    `results` has an id per returned tensor or number, lists flattened; None marks an unused one.
    `module` and `source` say where the model called it.
    """

    op: str
    args: tuple[Argument, ...]
    kwargs: dict[str, Argument]
    results: tuple[int | None, ...]
    module: str = ""
    source: str = ""


@dataclass
class Graph:
    inputs: list[InputSpec] = field(default_factory=list)
    constants: list[WeightSpec] = field(default_factory=list)
    states: list[StateSpec] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Argument] = field(default_factory=list)
    precision: str = "f32"
