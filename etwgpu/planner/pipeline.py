"""Runs the planner's passes, and puts their results together."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import etwgpu.shaders.kernels  # noqa: F401
from etwgpu import ops
from etwgpu.errors import Unsupported
from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph
from etwgpu.ir.primitives import Matmul
from etwgpu.ir.promotion import U32
from etwgpu.ir.tensor import Constant, Input, Map, State, Tensor, variables
from etwgpu.plan.plan import Buffer, Check, Dispatch, Options, Plan, Port, Readback, Shader
from etwgpu.plan.target import Target
from etwgpu.planner.dataflow import Flow
from etwgpu.planner.fusion import Fusion, Group
from etwgpu.planner.layout import layouts
from etwgpu.planner.materialize import realize
from etwgpu.planner.memory import Memory
from etwgpu.planner.merge import merge_independent, stays_alone
from etwgpu.planner.precision import halved
from etwgpu.planner.repeats import KernelMemo
from etwgpu.shaders.job import Job, Kernel, PlanContext
from etwgpu.shaders.wgsl.storage import MAX_INDEX, Storage

# Expressions are walked recursively, and inlining nests them a few thousand calls deep.
RECURSION = 10_000
MIN_SPARE = 1 << 20
# Takes a shader, and whether it has parameters.
Ready = Callable[[Shader, bool], object]


def plan(
    graph: Graph,
    data: Callable[[str], memoryview],
    target: Target,
    options: Options | None = None,
    ready: Ready | None = None,
) -> Plan:
    """How to run `graph` on `target`. `data` gives the bytes of a weight.

    `ready` hears of the largest shaders as they are written, so that they can compile meanwhile.
    """
    options = options or Options()
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION))
    lowered = ops.lower(graph, data, dict(options.size_hints), options.outputs)
    return _Planner(lowered, target, options, graph.precision == "f16").plan(ready)


class _Planner:
    def __init__(self, lowered: ops.Lowered, target: Target, options: Options, half: bool) -> None:
        self.lowered, self.target, self.batch = lowered, target, options.fuse and options.batch
        wanted = range(len(lowered.outputs)) if options.outputs is None else options.outputs
        self.outputs = [
            x.materialized() if isinstance(x, Tensor) else x for x in (lowered.outputs[n] for n in wanted)
        ]
        self.optional = [lowered.optional[n] for n in wanted]
        flow, self.in_place, staged = self._flow()

        @cache
        def segments(tensor: Tensor | None) -> int:
            return (
                1
                if tensor is None
                else -(-max(sym.typical(tensor.numel), 1) * tensor.dtype.itemsize // target.segment_bytes)
            )

        stored = realize(flow, options.fuse, segments, target.max_bindings)
        self.flow, fusion = flow, Fusion(flow, stored, options.fuse, segments, target.max_bindings)
        orders, strides = layouts(fusion)
        narrow = halved(flow, stored) if half else set()
        self.storages: dict[Tensor, Storage] = {
            s: Storage.of(s.dtype, s.shape, target) for s in lowered.updates
        }
        self.storages |= {copy: self.storages[state] for copy, state in self.in_place.items()}
        # A state whose old value nothing reads takes its new one directly.
        for state in [state for state in staged if not flow.consumers.get(state)]:
            self.storages[staged.pop(state)] = self.storages[state]
        for tensor in flow.tensors:
            if (shared := getattr(tensor, "overwrites", None)) is not None:
                self.storages[tensor] = self.storages[shared]
            elif tensor in stored and tensor not in self.storages:
                dtype = DType.float16 if tensor in narrow else tensor.dtype
                self.storages[tensor] = Storage.of(dtype, tensor.shape, target, orders[tensor])
        # The load's work comes first. States change last, once nothing reads their old values any more.
        self.groups = sorted(fusion.groups, key=lambda group: group.roots[0] not in flow.constant)
        for state, value in staged.items():
            copy = value.materialized()
            self.storages[copy], strides[copy] = self.storages[state], strides[value]
            self.groups.append(Group(copy.shape, [copy], {copy: variables(copy.shape)}, [copy], frozenset()))
        status = Storage.of(U32, (4,), target)
        held = {s for t, s in self.storages.items() if isinstance(t, State)}
        varying = (s for t, s in self.storages.items() if t not in flow.constant and s not in held)
        # Partial sums then add little to the peak of memory.
        spare = max([MIN_SPARE, *(sym.typical(s.nbytes) for s in varying)]) * options.split
        self.context = PlanContext(target, spare, half, self.storages, strides, status, dict(options.choices))

    def _flow(self) -> tuple[Flow, dict[Tensor, State], dict[State, Tensor]]:
        """Also the copies of states that can be the states themselves, and the other states' new values."""
        updates = self.lowered.updates
        results = [x for x in self.outputs if isinstance(x, Tensor)]
        sizes: list[sym.Size] = [x for x in self.outputs if isinstance(x, sym.Sym)]
        sizes += [size for r in self.lowered.requirements for size in (r.condition, *r.values)]
        in_place: dict[Tensor, State] = {}
        for state, update in updates.items():
            copy = getattr(update, "overwrites", None)
            whole = state.materialized()
            if isinstance(copy, Map) and (copy.body, copy.order) == (whole.body, whole.order):
                in_place[copy] = state
        if in_place:
            readers = Flow([*results, *updates.values()], sizes, set(), {}).consumers
            taken = set(updates.values())
            in_place = {c: s for c, s in in_place.items() if readers[s] == [c] and s not in taken}
        direct = set(in_place.values())
        staged: dict[State, Tensor] = {
            state: value.materialized() for state, value in updates.items() if state not in direct
        }
        results += [staged.get(state, value) for state, value in updates.items()]
        return Flow(results, sizes, set(in_place), self.lowered.origins), in_place, staged

    def _fixed(self) -> dict[Storage, Buffer]:
        fixed = {self.context.status: Buffer("status", 16)}
        handed_out = {*self.flow.items, *(x for x in self.outputs if isinstance(x, Tensor))}
        for tensor, storage in self.storages.items():
            if isinstance(tensor, Constant):
                fixed[storage] = Buffer("weight", storage.nbytes, tensor.key)
            elif isinstance(tensor, State):
                fixed[storage] = Buffer("state", storage.nbytes, tensor.key, name=tensor.name)
            elif isinstance(tensor, Input) or tensor in handed_out:
                fixed[storage] = Buffer("input" if isinstance(tensor, Input) else "output", storage.nbytes)
        return fixed

    def _kernels(self, fixed: Mapping[Storage, Buffer], ready: Ready | None) -> dict[Group, list[Kernel]]:
        """Readers come first, so that each group knows which of its members anybody loads."""
        needed = {storage for storage, buffer in fixed.items() if buffer.kind in ("output", "state")}
        kernels: dict[Group, list[Kernel]] = {}
        repeats, columns = KernelMemo(), Counter[Tensor | None]()
        for first, *others in (group.roots for group in self.groups if self.batch):
            if isinstance(first, Matmul) and not others and first.b in self.flow.constant:
                columns[first.a] += sym.typical(first.shape[-1])
        for group in reversed(self.groups):
            written = [t for t in group.stored if self.storages[t] in needed and t.numel != 0]
            if written:
                job = Job(
                    self.context,
                    group.space,
                    group.roots,
                    group.members,
                    written,
                    columns[getattr(group.roots[0], "a", None)],
                )
                kernels[group] = repeats.kernels(job)
                needed.update(storage for kernel in kernels[group] for storage in kernel.storages)
                for kernel in kernels[group]:
                    if (
                        ready
                        and stays_alone(kernel)
                        and len((shader := kernel.shader).writes) <= self.target.max_bindings
                    ):
                        ready(shader, bool(kernel.params))
        return {group: kernels.get(group, []) for group in self.groups}

    def _stages(
        self, kernels: Mapping[Group, list[Kernel]], nodes: dict[Kernel, tuple[int, ...]]
    ) -> list[tuple[list[Kernel], list[Tensor]]]:
        """The dispatches up to each read-back, with what it reads. `nodes` gains the merged ones."""
        stages: list[tuple[list[Kernel], list[Tensor]]] = [([], [])]
        for group, made in kernels.items():
            stages[-1][0].extend(made)
            stages[-1][1].extend(t for t in group.stored if t in self.flow.items)
            stages += [([], [])] * bool(stages[-1][1])
        for stage, _ in stages if self.batch else ():
            merged = merge_independent(stage, self.context.status)
            stage[:] = [kernel for kernel, _ in merged]
            nodes |= {k: tuple(sorted({n for p in parts for n in nodes[p]})) for k, parts in merged}
        return stages

    def plan(self, ready: Ready | None) -> Plan:
        fixed = self._fixed()
        kernels = self._kernels(fixed, ready)
        at_load = {group for group in kernels if group.roots[0] in self.flow.constant}
        setup = [kernel for group in kernels if group in at_load for kernel in kernels[group]]
        nodes: dict[Kernel, tuple[int, ...]] = {}
        for group, made in kernels.items():
            nodes |= dict.fromkeys(made, self._nodes(group))
        stages = self._stages({group: kernels[group] for group in kernels if group not in at_load}, nodes)
        steps = [kernel for stage, _ in stages for kernel in stage]
        memory = Memory(setup, steps, fixed, self.target.segment_bytes, apart=bool(self.flow.items))
        result = Plan(self.target.segment_bytes, memory.buffers)
        shaders: dict[Shader, int] = {}

        def dispatch(kernel: Kernel) -> Dispatch:
            shader = shaders.setdefault(kernel.shader, len(shaders))
            buffers = tuple(segment for storage in kernel.storages for segment in memory.segments(storage))
            if len(buffers) > self.target.max_bindings:
                raise Unsupported(
                    f"a {kernel.label} kernel needs {len(buffers)} buffers, more than the device binds"
                )
            traffic = sym.total(storage.nbytes for storage in kernel.storages)
            about = (kernel.label, nodes[kernel], kernel.flops, traffic, kernel.problem)
            return Dispatch(shader, buffers, kernel.params, kernel.groups, *about)

        result.setup = list(map(dispatch, setup))
        for stage, items in stages:
            result.steps += map(dispatch, stage)
            result.steps += (
                Readback(self.flow.items[t], memory.segments(self.storages[t])[0]) for t in items
            )
        used = dict.fromkeys(storage for kernel in steps for storage in kernel.storages)

        def port(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            unread = isinstance(value, Input) and self.storages.get(value) not in used
            return Port(value.dtype, value.shape, () if unread else memory.segments(self.storages[value]))

        result.shaders = list(shaders)
        result.inputs, result.outputs = list(map(port, self.lowered.inputs)), list(map(port, self.outputs))
        result.outputs = [
            replace(out, optional=dims) if isinstance(out, Port) else out
            for out, dims in zip(result.outputs, self.optional)
        ]
        checks = {
            r.condition: Check(r.condition, r.message, r.values) for r in reversed(self.lowered.requirements)
        }
        result.checks = list(reversed(checks.values()))
        room = (
            s.nbytes <= min(s.segments * self.target.segment_bytes, MAX_INDEX * s.dtype.itemsize)
            for s in used
        )
        result.guards = [guard for guard in dict.fromkeys([*room, *self.context.guards]) if guard != 1]
        if 0 in result.guards:
            raise Unsupported("a loop is longer than this software driver runs; use a real GPU")
        result.faults = [Check(0, message, (size,)) for message, size in self.context.faults]
        result.problems = self.context.problems
        return result

    def _nodes(self, group: Group) -> tuple[int, ...]:
        """The graph nodes whose work a group does, those inlined into it included."""
        seen, stack = set(group.stored), list(group.stored)
        while stack:
            fresh = [t for t in stack.pop().operands if t not in seen and t not in self.storages]
            seen.update(fresh)
            stack += fresh
        return tuple(sorted({self.lowered.origins[t] for t in seen if t in self.lowered.origins}))
