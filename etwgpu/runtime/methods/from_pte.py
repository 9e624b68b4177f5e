"""Turns the instructions of a .pte into steps. Plain kernel calls join into graphs for the GPU."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from etwgpu.ir import sym
from etwgpu.ir.graph import Graph, Node, Ref, StateSpec, TensorType
from etwgpu.runtime.methods import cpu, scalars
from etwgpu.runtime.methods.scalars import APPEND, MOVE
from etwgpu.runtime.methods.steps import (
    HOST_ONLY,
    GpuStep,
    HostStep,
    Jump,
    MethodSteps,
    Step,
    mapped,
    move,
    reads,
    writes,
)
from etwgpu.runtime.methods.verdicts import Verdicts
from etwgpu.serialization import checks, kernels, model, pte
from etwgpu.serialization.blob import Blob

# An address in ExecuTorch's memory plan.
_Place = tuple[int, int, int]


def steps_of(file: model.Model, verdicts: Verdicts | None = None) -> dict[str, MethodSteps]:
    verdicts = verdicts or Verdicts()
    methods = file.methods.values()
    blobs = [blob for method in methods for blob in method.blobs.values()]
    # A buffer that one method only reads is a constant there, though another may write to it.
    shared = {(s.name, s.type): s.key for blob in blobs if not blob.bounded for s in blob.graph.states}
    for method in methods:
        for _, tensor, name in _named(method):
            if name and tensor.place:
                shared.setdefault((name, tensor.type), tensor.key)
    precision = blobs[0].graph.precision if blobs else "f32"
    return {
        name: _Builder(method, shared, precision, verdicts).build() for name, method in file.methods.items()
    }


def _named(method: model.MethodFile) -> Iterator[tuple[int, pte.TensorSlot, str]]:
    """Each tensor that is no input, with its slot and, if it is a buffer, its name."""
    names = dict(enumerate(method.signature.outer))
    inputs = set(method.code.inputs)
    for slot, tensor in enumerate(method.code.slots):
        if isinstance(tensor, pte.TensorSlot) and slot not in inputs:
            yield slot, tensor, names.get(slot) or tensor.name


class _Builder:
    def __init__(
        self,
        method: model.MethodFile,
        shared: Mapping[tuple[str, TensorType], str],
        precision: str,
        verdicts: Verdicts,
    ) -> None:
        self.method = method
        self.code = method.code
        self.shared = shared
        self.precision = precision
        self.result = MethodSteps(list(self.code.slots))
        self.slots = self.result.slots
        self.steps = self.result.steps
        self.blocked = {omission.op for omission in method.signature.omissions if omission.blocked}
        self.variable = self.result.variable = set(self.code.inputs)
        self.tensor = self.result.tensor
        self.on_gpu = self.result.on_gpu
        self.empty = self.result.empty
        # The slot last written at each of ExecuTorch's addresses.
        self.tenants = {self.slots[i].place: i for i in self.code.inputs if self.place(i)}
        self.first: dict[_Place, int] = {}
        self.pending: list[Node] = []
        self.verdicts = verdicts

    def build(self) -> MethodSteps:
        code = self.code
        result = self.result
        self.find_buffers()
        calls = [self.translate(position, call) for position, call in enumerate(code.instructions)]
        written = {slot for call in checks.flat(calls) for slot in call.outputs}
        result.changed = [slot for slot in code.inputs if slot in written and self.tensor(slot)]
        self.result.numbers = {slot for slot in written | self.variable if not self.tensor(slot)}
        starts = {}
        targets = {call.target for call in code.instructions if isinstance(call, pte.JumpUnless)}
        for position, call in enumerate([*calls, []]):
            if position in targets:
                self.flush()
                starts[position] = len(self.steps)
            for step in call:
                self.add(step)
        count = len(list(self.method.signature.results.paths()))
        result.results = [
            self.visible(self.defined(slot)) for slot in code.outputs[len(code.outputs) - count :]
        ]
        self.flush()
        read = {*result.results, *result.changed, *(slot for step in self.steps for slot in step.inputs)}
        read |= set(result.states)
        for step in self.steps:
            if isinstance(step, Jump):
                step.target = starts[step.target]
            elif isinstance(step, GpuStep) and step.bounded and not read.issuperset(step.outputs):
                kept = [
                    (slot, value) for slot, value in zip(step.outputs, step.graph.outputs) if slot in read
                ]
                step.outputs = [slot for slot, _ in kept]
                step.graph = replace(step.graph, outputs=[value for _, value in kept])
        return result

    def place(self, slot: int) -> _Place | None:
        tensor = self.tensor(slot)
        return tensor.place if tensor else None

    def same_type(self, a: int, b: int) -> bool:
        first, second = self.tensor(a), self.tensor(b)
        return first is not None and second is not None and first.type == second.type

    def state(self, id: int, name: str, key: str, kind: TensorType, update: Ref | None = None) -> StateSpec:
        checks.stored(kind)
        # Buffers of equal name that differ in type cannot be the same.
        return StateSpec(
            id, f"{name} {kind.dtype}{list(kind.shape)}", self.shared.get((name, kind), key), kind, update
        )

    def find_buffers(self) -> None:
        for slot, tensor, name in _named(self.method):
            if tensor.place:
                # Later slots at a buffer's address are views of it.
                first = self.first.setdefault(tensor.place, slot) == slot and tensor.place not in self.tenants
                if first and (tensor.key or name):
                    self.declare(slot, name)
            elif tensor.key and (name, tensor.type) in self.shared:
                self.declare(slot, name)

    def declare(self, slot: int, name: str = "") -> None:
        tensor = self.slots[slot]
        self.result.states[slot] = self.state(
            slot, name or f"{self.code.name}/{slot}", tensor.key, tensor.type
        )
        self.wrote([slot])

    def wrote(self, slots: list[int]) -> None:
        self.variable.update(slots)
        self.tenants.update(
            {self.place(slot): slot for slot in slots if self.place(slot) and not self.empty(slot)}
        )

    def translate(self, position: int, call: pte.Instruction) -> list[Step]:
        match call:
            case pte.JumpUnless():
                return [Jump([call.condition], call.target)]
            case pte.Move():
                return [HostStep(move(call.source, call.target))]
            case pte.DelegateCall():
                blob = self.method.blobs[position]
                count = len(blob.graph.inputs)
                return [
                    GpuStep(self.graph(blob, position), call.args[:count], call.args[count:], blob.bounded)
                ]
            case pte.KernelCall():
                return [HostStep(node) for node in self.nodes(call)]
        return []

    def graph(self, blob: Blob, position: int) -> Graph:
        graph = replace(blob.graph, constants=[], states=[])
        for state in blob.graph.states:
            # A stock delegate does not name its buffers, so they are its own.
            name = f"{self.code.name}/{position}/{state.name}" if blob.bounded else state.name
            graph.states.append(self.state(state.id, name, state.key, state.type, state.update))
        for constant in blob.graph.constants:
            if ((name := blob.buffers.get(constant.id, "")), constant.type) in self.shared:
                graph.states.append(self.state(constant.id, name, constant.key, constant.type))
            else:
                graph.constants.append(constant)
        unknown = self.verdicts.unknown_ops(graph.nodes)
        self.result.missing |= dict.fromkeys(unknown, "a delegate holds it, and it has no GPU lowering")
        return graph

    def nodes(self, call: pte.KernelCall) -> Iterator[Node]:
        name = call.op.removeprefix("executorch_prim.").removesuffix(".Scalar")
        args = call.args
        if name in ("aten.copy_.default", "et_copy_index.tensor", "et_view.default"):
            checks.require(len(args) >= 3 and self.tensor(args[0]), f"a call of {call.op} is incomplete")
        if name == "et_copy_index.tensor":
            yield Node(APPEND, tuple(map(Ref, args)), {}, (args[0],))
        elif name == "aten.copy_.default" and self.same_type(args[0], args[1]):
            yield from (move(args[1], slot) for slot in dict.fromkeys((args[0], args[-1])))
        elif name in scalars.FUNCTIONS:
            checks.require(args, f"a call of {call.op} is incomplete")
            yield Node(name, tuple(map(Ref, args[:-1])), {}, (args[-1],))
        elif name == "et_view.default":
            yield kernels.OutVariant("aten.view_copy.default", (".", ".")).node(call, self.slots)
        elif (kernel := kernels.known(call.op) or cpu.describe(kernels.meant(call.op))) is None:
            self.result.missing[call.op] = "there is no GPU lowering of this op"
        else:
            node = kernel.node(call, self.slots)
            if kernel.op.startswith("aten.") and kernel.op.split(".")[1] + "_" == call.op.split(".")[1]:
                # The functional form of an in-place op has one result, which goes to both slots.
                results = writes(node)
                yield replace(node, results=(results[-1],))
                yield from (move(results[-1], slot) for slot in results[:-1])
            else:
                yield node

    def defined(self, slot: int) -> int:
        """Gives a value to a slot that no instruction writes: a view, or a buffer with no name."""
        place = self.place(slot)
        if slot in self.variable or not place or self.empty(slot):
            return slot
        if place not in self.tenants:
            self.declare(self.first.get(place, slot))
        if (base := self.tenants[place]) == slot:
            return slot
        view = self.temporary(slot)
        self.add(
            HostStep(
                Node("aten.view_copy.default", (Ref(base), list(self.slots[slot].type.shape)), {}, (view,))
            )
        )
        return view

    def temporary(self, slot: int) -> int:
        self.slots.append(replace(self.slots[slot], key="", name="", place=None))
        self.variable.add(len(self.slots) - 1)
        return len(self.slots) - 1

    def visible(self, slot: int) -> int:
        """A slot that the host can read."""
        if not self.on_gpu(slot):
            return slot
        self.pending.append(move(slot, copy := self.temporary(slot)))
        return copy

    def add(self, step: Step) -> None:
        if isinstance(step, HostStep):
            self.add_node(step.node)
        elif isinstance(step, Jump):
            step.inputs = [self.visible(self.defined(step.inputs[0]))]
            self.flush()
            self.steps.append(step)
        else:
            given = [(spec, self.defined(slot)) for spec, slot in zip(step.graph.inputs, step.inputs)]
            self.flush()
            step.graph.inputs = []
            step.inputs = []
            for spec, slot in given:
                self.result.bind(step, spec, slot)
            self.steps.append(step)
        self.wrote(step.outputs)

    def add_node(self, node: Node) -> None:
        appends = node.op == APPEND
        node = mapped(
            node, lambda slot: Ref(slot if appends and slot in node.results else self.defined(slot))
        )
        reason = self.refusal(node)
        if reason is None:
            self.pending.append(node)
            return
        if node.op not in scalars.FUNCTIONS and cpu.find(node.op) is None:
            self.result.missing[node.op] = reason
        node = mapped(node, lambda slot: Ref(self.visible(slot)))
        self.flush()
        results = [self.temporary(slot) if self.on_gpu(slot) else slot for slot in writes(node)]
        self.steps.append(HostStep(replace(node, results=tuple(results)), node.op not in scalars.FUNCTIONS))
        self.pending += [move(new, old) for new, old in zip(results, writes(node)) if new != old]

    def refusal(self, node: Node) -> str | None:
        tensors = [tensor for slot in (*reads(node), *writes(node)) if (tensor := self.tensor(slot))]
        if any(tensor.type.dtype in HOST_ONLY for tensor in tensors):
            return "WebGPU has no float64"
        if node.op == MOVE:
            return None
        if any(type(self.slots[slot]) in (float, bool) for slot in writes(node)):
            return "its result is a number that the host works out"
        if node.op in self.blocked:
            return "it was kept off the GPU at export"
        # The file has a stand-in for each number that is computed, which may or may not suit the op.
        reason = self.verdict(node, lambda slot: sym.symbol(f"s{slot}", 0, 2**31 - 1))
        if reason is not None and node.op not in scalars.FUNCTIONS:
            reason = self.verdict(node, lambda slot: self.slots[slot] or 1)
        return reason

    def verdict(self, node: Node, number: Callable[[int], sym.Size]) -> str | None:
        """Why the GPU cannot run the node, if `number` gives the value of each computed integer."""

        def described(slot: int) -> object:
            if tensor := self.tensor(slot):
                return tensor.type
            computed = slot in self.result.numbers and type(self.slots[slot]) is int
            return number(slot) if computed else self.slots[slot]

        typed = mapped(node, described)
        return self.verdicts.refusal(node.op, typed.args, typed.kwargs)

    def flush(self) -> None:
        """Makes one graph of the nodes since the last step, if any of them needs the GPU."""
        nodes = self.pending
        self.pending = []
        touched = [slot for node in nodes for slot in (*reads(node), *writes(node))]
        if all(node.op in scalars.FUNCTIONS for node in nodes) and not any(map(self.on_gpu, touched)):
            self.steps += map(HostStep, nodes)
        else:
            self.steps.append(self.result.region(nodes, self.precision))
