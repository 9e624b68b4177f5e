"""The planner's passes, in their order."""

import sys
from collections.abc import Callable
from typing import TypeAlias

from etwgpu import ops
from etwgpu.ir.graph import Graph
from etwgpu.ir.tensor import Tensor
from etwgpu.ir.tensor_graph import TensorGraph
from etwgpu.plan.plan import Options, Plan
from etwgpu.plan.target import Target, best_shape
from etwgpu.planner.emit import emit
from etwgpu.planner.fusion import Fusion, fuse
from etwgpu.planner.generate import Ready, Schedule, generate, merge
from etwgpu.planner.in_place import Placement, place_writes
from etwgpu.planner.materialize import materialize
from etwgpu.planner.memory import allocate
from etwgpu.planner.rewrites import REWRITES
from etwgpu.planner.rewrites.integer_products import multiply_row_codes
from etwgpu.planner.storage import Storages, assign_storages
from etwgpu.planner.verify import verify

Result: TypeAlias = TensorGraph | Placement | set[Tensor] | Fusion | Storages | Schedule
# Takes the name of a pass, and its result.
Watch: TypeAlias = Callable[[str, Result], object]

# Expressions are walked recursively, and inlining nests them a few thousand calls deep.
RECURSION = 10_000


def plan(
    graph: Graph,
    data: Callable[[str], memoryview],
    target: Target,
    options: Options | None = None,
    ready: Ready | None = None,
    watch: Watch | None = None,
) -> Plan:
    """How to run `graph` on `target`. `data` gives the bytes of a weight.

    `ready` hears of the largest shaders as they are written, and `watch` of the result of each pass.
    """
    options = options or Options()
    watch = watch or (lambda name, result: None)
    half = graph.precision == "f16"
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION))

    tensors = ops.lower(graph, data, dict(options.size_hints), options.outputs)
    watch("lower", tensors)
    # Float16 units are three times as fast as int8 ones that must stop for each scale.
    on_int8_units = not half and best_shape(target.matrices, "i8") is not None
    for rewrite in (*REWRITES, multiply_row_codes) if on_int8_units else REWRITES:
        tensors = rewrite(tensors)
        watch(rewrite.__name__, tensors)
    placement = place_writes(tensors, options.undo)
    watch("place_writes", placement)
    stored = materialize(placement.flow, target, options.fuse)
    watch("materialize", stored)
    fusion = fuse(placement.flow, stored, target, options.fuse)
    watch("fuse", fusion)
    storages = assign_storages(placement, fusion, target, half)
    watch("assign_storages", storages)
    schedule = generate(placement, fusion.groups, storages, target, options, half, ready)
    watch("generate", schedule)
    if options.fuse and options.batch:
        schedule = merge(schedule)
        watch("merge", schedule)
    memory = allocate(schedule, storages.fixed)
    verify(schedule, memory)
    return emit(placement, schedule, memory)
