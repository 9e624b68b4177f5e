"""The steps of a method: graphs for the GPU, and the little that is left for the host.

The ids in a step's node are the method's slots, which unlike a graph's values may be written again.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from etwgpu.errors import FormatError
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, StateSpec, TensorType, WeightSpec
from etwgpu.runtime.methods.scalars import MOVE
from etwgpu.serialization import checks, pte

# No shader can hold these, so buffers of these types stay in host memory.
HOST_ONLY = (DType.float64, DType.complex128)


@dataclass
class GpuStep:
    """A graph, with the slots of its inputs and outputs. If `bounded`, its shapes are upper bounds."""

    graph: Graph
    inputs: list[int]
    outputs: list[int]
    bounded: bool = False


@dataclass
class HostStep:
    """A node that Python runs, or with `torch`, the CPU fallback."""

    node: Node
    torch: bool = False

    @property
    def inputs(self) -> list[int]:
        return reads(self.node)

    @property
    def outputs(self) -> list[int]:
        return writes(self.node)


@dataclass
class Jump:
    """Goes on at step `target` unless its one input is true."""

    inputs: list[int]
    target: int
    outputs: list[int] = field(default_factory=list)


Step: TypeAlias = GpuStep | HostStep | Jump


@dataclass
class MethodSteps:
    """`changed` are the inputs that the method writes to, and `missing` the ops that nothing can run.

    `variable` are the slots that a call gives a value; of these, `numbers` hold no tensor.
    """

    slots: list[Any]
    steps: list[Step] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)
    states: dict[int, StateSpec] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    variable: set[int] = field(default_factory=set)
    numbers: set[int] = field(default_factory=set)

    def tensor(self, slot: int) -> pte.TensorSlot | None:
        value = self.slots[slot]
        return value if isinstance(value, pte.TensorSlot) else None

    def on_gpu(self, slot: int) -> bool:
        """Whether the slot is a buffer that the GPU keeps."""
        return slot in self.states and self.states[slot].type.dtype not in HOST_ONLY

    def empty(self, slot: int) -> bool:
        return not checks.nbytes(self.slots[slot].type)

    def region(self, nodes: list[Node], precision: str) -> GpuStep:
        """One graph for these nodes, whose outputs are all the slots that they write."""
        region = GpuStep(Graph(precision=precision), [], [], bounded=True)
        ids = itertools.count(len(self.slots))
        values: dict[int, Any] = {}
        written: dict[int, Any] = {}

        def read(slot: int) -> Any:
            if slot not in values:
                tensor = self.tensor(slot)
                values[slot] = Ref(slot) if tensor or slot in self.numbers else self.slots[slot]
                if tensor or slot in self.numbers:
                    self.bind(region, InputSpec(slot, f"value {slot}", tensor.type if tensor else 0), slot)
            return values[slot]

        for node in nodes:
            slots = writes(node)
            node = mapped(node, read)
            if node.op != MOVE:
                region.graph.nodes.append(node := replace(node, results=tuple(next(ids) for _ in slots)))
            for slot, result in zip(slots, node.args if node.op == MOVE else map(Ref, writes(node))):
                if self.on_gpu(slot):
                    read(slot)
                values[slot] = written[slot] = result
        region.graph.states = [replace(s, update=written.pop(s.id, None)) for s in region.graph.states]
        region.outputs, region.graph.outputs = list(written), list(written.values())
        checks.graph(region.graph)
        return region

    def bind(self, region: GpuStep, spec: InputSpec, slot: int) -> None:
        """Weights and buffers become part of the graph, so that they stay on the GPU."""
        graph = region.graph
        tensor = self.tensor(slot)
        if bool(tensor) != isinstance(spec.type, TensorType):
            raise FormatError("a delegate's call does not fit it")
        same = tensor and isinstance(spec.type, TensorType) and tensor.type.dtype is spec.type.dtype
        if same and self.on_gpu(slot):
            graph.states.append(replace(self.states[slot], id=spec.id))
        elif tensor and same and slot not in self.variable and (tensor.key or self.empty(slot)):
            graph.constants.append(WeightSpec(spec.id, tensor.key, tensor.type))
        else:
            graph.inputs.append(spec)
            region.inputs.append(slot)


def reads(node: Node) -> list[int]:
    return [ref.id for ref in checks.flat([node.args, *node.kwargs.values()]) if isinstance(ref, Ref)]


def writes(node: Node) -> list[int]:
    return [slot for slot in node.results if slot is not None]


def mapped(node: Node, convert: Callable[[int], Any]) -> Node:
    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        return convert(value.id) if isinstance(value, Ref) else value

    args = tuple(map(visit, node.args))
    kwargs = {name: visit(value) for name, value in node.kwargs.items()}
    return replace(node, args=args, kwargs=kwargs)


def move(source: int, target: int) -> Node:
    return Node(MOVE, (Ref(source),), {}, (target,))
