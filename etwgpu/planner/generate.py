"""Turns groups into kernels, and puts those in the order in which they run."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from etwgpu.ir import sym
from etwgpu.ir.primitives import Matmul
from etwgpu.ir.tensor import Tensor, variables
from etwgpu.plan.plan import Options, Shader
from etwgpu.plan.target import Target
from etwgpu.planner.dataflow import Flow
from etwgpu.planner.fusion import Group
from etwgpu.planner.in_place import Placement
from etwgpu.planner.merge import merge_independent, stays_alone
from etwgpu.planner.repeats import KernelMemo
from etwgpu.planner.storage import Storages
from etwgpu.shaders.job import Job, Kernel, PlanContext

# Takes a shader, and whether it has parameters.
Ready: TypeAlias = Callable[[Shader, bool], object]

MIN_SPLIT_K_BYTES = 1 << 20


@dataclass
class Stage:
    """The kernels up to a read-back."""

    kernels: list[Kernel] = field(default_factory=list)
    # What the host then reads, by the symbol that stands for it.
    items: dict[str, Tensor] = field(default_factory=dict)
    # The kernels that take back its writes to states.
    undo: list[Kernel] = field(default_factory=list)


@dataclass
class Schedule:
    context: PlanContext
    # What runs once, at load.
    setup: list[Kernel]
    stages: list[Stage]
    # The groups whose work each kernel does.
    groups: dict[Kernel, list[Group]]


def generate(
    placement: Placement,
    groups: Sequence[Group],
    storages: Storages,
    target: Target,
    options: Options,
    half: bool,
    ready: Ready | None,
) -> Schedule:
    """`ready` hears of the largest shaders as they are written, so that they can compile meanwhile."""
    flow = placement.flow
    spare = _split_k_bytes(flow, storages) if options.split else 0
    context = PlanContext(
        target, spare, half, storages.of, storages.strides, storages.status, dict(options.choices)
    )
    undo = {
        write: Group(x.shape, [x], {x: variables(x.shape)}, [x], frozenset())
        for write, x in placement.undo.items()
    }
    columns = _shared_columns(flow, groups) if options.fuse and options.batch else Counter()
    kernels = _kernels([*groups, *undo.values()], context, storages, columns, ready)

    schedule = Schedule(context, [], [Stage()], {k: [group] for group in kernels for k in kernels[group]})
    for group in groups:
        if group.roots[0] in flow.constant:
            schedule.setup += kernels[group]
            continue
        stage = schedule.stages[-1]
        stage.kernels += kernels[group]
        stage.undo[:0] = [k for x in group.stored if x in undo for k in kernels[undo[x]]]
        stage.items = {name: x for name, x in flow.items.items() if x in group.stored}
        if stage.items:
            schedule.stages.append(Stage())
    return schedule


def merge(schedule: Schedule) -> Schedule:
    """Lets small kernels that do not depend on each other share a dispatch."""
    groups = dict(schedule.groups)
    stages = []
    for stage in schedule.stages:
        merged = merge_independent(stage.kernels, schedule.context.status)
        groups |= {kernel: [g for part in parts for g in schedule.groups[part]] for kernel, parts in merged}
        stages.append(Stage([kernel for kernel, _ in merged], stage.items, stage.undo))
    return Schedule(schedule.context, schedule.setup, stages, groups)


def _split_k_bytes(flow: Flow, storages: Storages) -> int:
    """The size of the largest activation. Partial sums then add little to the peak of memory."""
    states = {place for place, buffer in storages.fixed.items() if buffer.kind == "state"}
    varying = (place for x, place in storages.of.items() if x not in flow.constant and place not in states)
    return max([MIN_SPLIT_K_BYTES, *(sym.typical(place.nbytes) for place in varying)])


def _shared_columns(flow: Flow, groups: Sequence[Group]) -> Counter[Tensor]:
    """By their left operand, the columns of the products that may come to share a dispatch."""
    columns: Counter[Tensor] = Counter()
    for first, *others in (group.roots for group in groups):
        if isinstance(first, Matmul) and not others and first.b in flow.constant:
            columns[first.a] += sym.typical(first.shape[-1])
    return columns


def _kernels(
    groups: Sequence[Group],
    context: PlanContext,
    storages: Storages,
    columns: Mapping[Tensor, int],
    ready: Ready | None,
) -> dict[Group, list[Kernel]]:
    """Readers come first, so that each group knows which of its members anybody loads."""
    needed = {place for place, buffer in storages.fixed.items() if buffer.kind in ("output", "state")}
    kernels: dict[Group, list[Kernel]] = {group: [] for group in groups}
    memo = KernelMemo()
    for group in reversed(groups):
        written = [x for x in group.stored if storages.of[x] in needed and x.numel != 0]
        if not written:
            continue
        root = group.roots[0]
        shared = columns.get(root.a, 0) if isinstance(root, Matmul) else 0
        kernels[group] = memo.kernels(Job(context, group.space, group.roots, group.members, written, shared))
        for kernel in kernels[group]:
            needed.update(kernel.storages)
            if ready and stays_alone(kernel) and len(kernel.shader.writes) <= context.target.max_bindings:
                ready(kernel.shader, bool(kernel.params))
    return kernels
