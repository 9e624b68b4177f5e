"""Writes a schedule and its memory down as a Plan."""

from collections.abc import Sequence

from etwgpu.errors import Unsupported
from etwgpu.ir import sym
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor
from etwgpu.ir.tensor_graph import TensorGraph
from etwgpu.plan.plan import Check, Dispatch, Plan, Port, Readback, Shader
from etwgpu.planner.fusion import Group
from etwgpu.planner.generate import Schedule
from etwgpu.planner.in_place import Placement
from etwgpu.planner.index_limits import index_checks
from etwgpu.planner.memory import Memory
from etwgpu.shaders.job import Kernel
from etwgpu.shaders.wgsl.storage import MAX_INDEX


def emit(placement: Placement, schedule: Schedule, memory: Memory) -> Plan:
    graph = placement.graph
    context = schedule.context
    target = context.target
    storages = context.storages
    plan = Plan(target.segment_bytes, memory.buffers)
    shaders: dict[Shader, int] = {}

    def dispatch(kernel: Kernel) -> Dispatch:
        buffers = tuple(buffer for place in kernel.storages for buffer in memory.segments(place))
        if len(buffers) > target.max_bindings:
            raise Unsupported(
                f"a {kernel.label} kernel needs {len(buffers)} buffers, more than the device binds"
            )
        return Dispatch(
            shaders.setdefault(kernel.shader, len(shaders)),
            buffers,
            kernel.params,
            kernel.groups,
            kernel.label,
            _nodes(schedule.groups[kernel], graph, schedule),
            kernel.flops,
            sym.total(place.nbytes for place in kernel.storages),
            kernel.problem,
        )

    plan.setup = list(map(dispatch, schedule.setup))
    for stage in schedule.stages:
        plan.steps += map(dispatch, stage.kernels)
        plan.steps += [Readback(name, memory.segments(storages[x])[0]) for name, x in stage.items.items()]
        if placement.undo:
            # To a player, each read-back ends a stage.
            plan.undo += [list(map(dispatch, stage.undo)), *([] for _ in range(len(stage.items) - 1))]
    plan.shaders = list(shaders)

    kernels = [kernel for stage in schedule.stages for kernel in stage.kernels]
    used = dict.fromkeys(place for kernel in kernels for place in kernel.storages)
    for x in graph.inputs:
        if isinstance(x, Tensor):
            place = storages.get(x)
            plan.inputs.append(
                Port(x.dtype, x.shape, memory.segments(place) if place and place in used else ())
            )
        else:
            plan.inputs.append(x)
    for out, optional in zip(placement.outputs, graph.optional, strict=True):
        if isinstance(out, Tensor):
            plan.outputs.append(Port(out.dtype, out.shape, memory.segments(storages[out]), optional))
        else:
            plan.outputs.append(out)

    checks: dict[Size, Check] = {}
    for requirement in graph.requirements:
        checks.setdefault(
            requirement.condition, Check(requirement.condition, requirement.message, requirement.values)
        )
    plan.checks = list(checks.values())
    for submit in (schedule.setup, *(stage.kernels for stage in schedule.stages)):
        plan.checks += index_checks(submit)
    room = [p.nbytes <= min(p.segments * target.segment_bytes, MAX_INDEX * p.dtype.itemsize) for p in used]
    plan.guards = [guard for guard in dict.fromkeys([*room, *context.guards]) if guard != 1]
    if 0 in plan.guards:
        raise Unsupported("a loop is longer than this software driver runs; use a real GPU")
    plan.faults = [Check(0, message, (size,)) for message, size in context.faults]
    plan.problems = context.problems
    plan.copied_states = [state.name for state in placement.copied]
    return plan


def _nodes(groups: Sequence[Group], graph: TensorGraph, schedule: Schedule) -> tuple[int, ...]:
    """The graph nodes whose work some groups do, those inlined into them included."""
    stack = [x for group in groups for x in group.stored]
    seen = set(stack)
    while stack:
        fresh = [x for x in stack.pop().operands if x not in seen and x not in schedule.context.storages]
        seen.update(fresh)
        stack += fresh
    return tuple(sorted({graph.origins[x] for x in seen if x in graph.origins}))
