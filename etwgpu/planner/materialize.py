"""Which Maps are worth computing once, into memory. The others are inlined where they are read.

The limits here, with those of fusion, bound every shader's depth and size, whatever the graph.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, sym
from etwgpu.ir.primitives import Attention, Matmul, NormedMatmul, Scatter
from etwgpu.ir.tensor import Map, Tensor, variables
from etwgpu.plan.target import Target
from etwgpu.planner.bindings import Loads, buffers, loads_of
from etwgpu.planner.dataflow import MAX_NESTING, Flow, is_view, nesting, typical_bytes, viewed

# Costs in arithmetic instructions: an element from memory, one from a cache, and a dispatch.
LOAD = 40
CACHED = 4
DISPATCH = 4_000_000
# Limits on the code that is inlined: its cost, its Maps, and the cost of its copies in all shaders.
MAX_COST = 400
MAX_MAPS = 48
MAX_CODE = 4000
# A small Map that many kernels read, such as RoPE's angles, adds its latency to each of them.
MANY_READERS = 8
TABLE = 1 << 14

_FREE = frozenset({"read", "const", "size", "after"})
_CHEAP = frozenset(
    {"add", "sub", "mul", "neg", "lt", "le", "eq", "and", "or", "not", "select", "branch", "cast"}
)


@dataclass
class _Costs:
    # Of one element of each Map, with all that is inlined into it.
    element: dict[Tensor, int] = field(default_factory=dict)
    # Maps that are too large or too deep to inline.
    oversized: set[Tensor] = field(default_factory=set)
    # Maps of weights that are computed at load.
    folded: set[Tensor] = field(default_factory=set)
    # Maps that expand quantized weights, and are never stored.
    packed: set[Tensor] = field(default_factory=set)


def materialize(flow: Flow, target: Target, fuse: bool) -> set[Tensor]:
    """The tensors that must be in memory, or in the registers of the kernel that reads them."""
    stored = {x for x in flow.tensors if not isinstance(x, Map) or x.order is not None} | flow.writes.saved
    costs = _costs(flow, stored)
    stored |= costs.oversized
    # How often each distinct inlined copy of a tensor is evaluated, by kernel and path to it.
    uses: dict[Tensor, dict[tuple[Tensor, int], int]] = defaultdict(dict)
    multiplied: set[Tensor] = set()
    for tensor in reversed(flow.tensors):
        copies = uses.pop(tensor, {})
        if tensor not in stored and _pays(flow, tensor, copies, costs, tensor in multiplied or not fuse):
            stored.add(tensor)
        if isinstance(tensor, NormedMatmul):
            multiplied.add(tensor.b)
        elif isinstance(tensor, Matmul | Attention) or (tensor in multiplied and tensor not in stored):
            multiplied.update(tensor.operands)
        if tensor in stored:
            copies = {(tensor, 0): sym.typical(tensor.numel)}
        if isinstance(tensor, Map):
            for read in tensor.reads:
                same = read.detail.shape == tensor.shape and read.sizes == variables(tensor.shape)
                # What a branch computes, the code outside it cannot use.
                scope = tensor if tensor.branch_depths[read] else None
                for (kernel, path), times in copies.items():
                    step = path if same and scope is None else hash((path, read.sizes, scope))
                    uses[read.detail][kernel, step] = times
        else:
            for operand in flow.operands(tensor):
                uses[operand][tensor, 0] = sym.typical(operand.numel)
    while _relieve_bindings(flow, stored, target):
        pass
    return stored


def _pays(
    flow: Flow, tensor: Tensor, copies: dict[tuple[Tensor, int], int], costs: _Costs, is_wanted: bool
) -> bool:
    """Whether to store a Map. One that `is_wanted` is stored if it does any work."""
    if tensor in costs.packed:
        return False
    if len(copies) > MAX_CODE // 4:
        return True
    cost = costs.element[tensor]
    times = sum(copies.values())
    dearer = times * cost > sym.typical(tensor.numel) * (cost + LOAD) + times * LOAD + DISPATCH
    if not tensor.operands or is_view(tensor):
        return dearer and not tensor.operands
    folds = tensor in costs.folded and any(kernel not in flow.constant for kernel, _ in copies)
    too_much_code = len(copies) > 1 and len(copies) * cost > MAX_CODE
    is_table = len({kernel for kernel, _ in copies}) >= MANY_READERS and sym.typical(tensor.numel) <= TABLE
    return is_wanted or dearer or folds or too_much_code or is_table


def _costs(flow: Flow, stored: set[Tensor]) -> _Costs:
    costs = _Costs()
    # What each Map inlines and loads, with the cost of each.
    cones: dict[Tensor, dict[Tensor, int]] = {}
    depths: dict[Tensor, int] = defaultdict(int)
    # Weights, and rows of them that data chooses.
    weights = set(flow.constant)
    # These cost their readers a load, since fusion will most likely make them an epilogue.
    epilogues: set[Tensor] = set()

    def is_stored(x: Tensor) -> bool:
        return x in stored or x in costs.oversized

    for tensor in flow.tensors:
        if tensor in stored or not isinstance(tensor, Map):
            continue
        cone: dict[Tensor, int] = {tensor: sum(_instructions(part.op) for part in tensor.parts)}
        for operand, times in Counter(read.detail for read in tensor.reads).items():
            small = 8 * sym.typical(operand.numel) <= sym.typical(tensor.numel)
            if is_stored(operand) or operand in epilogues or operand in costs.folded:
                cone[operand] = max(cone.get(operand, 0), times * (CACHED if small else LOAD))
            else:
                cone |= {x: min(cost, CACHED) if small else cost for x, cost in cones[operand].items()}
        cones[tensor] = cone
        costs.element[tensor] = sum(cone.values())
        read = viewed(tensor)
        if tensor.operands and weights.issuperset([read.detail] if read is not None else tensor.operands):
            weights.add(tensor)
        if tensor in weights and read is None:
            sources = [x for x in cone if is_stored(x) or x in costs.folded]
            if tensor in flow.constant and typical_bytes(tensor) <= sum(map(typical_bytes, sources)):
                costs.folded.add(tensor)
            elif (
                any(x.dtype.itemsize == 1 for x in sources)
                or any(x in costs.packed for x in cone)
                or any(part.op in expr.UNPACKING for part in tensor.parts)
            ):
                costs.packed.add(tensor)
        elif any(
            (x in epilogues or (is_stored(x) and not flow.is_leaf(x)))
            and len(flow.consumers[x]) == 1
            and x.numel == tensor.numel
            for x in tensor.operands
        ):
            epilogues.add(tensor)
        depth = nesting(tensor, depths.__getitem__)
        large = costs.element[tensor] > MAX_COST or len(cone) > MAX_MAPS
        if (
            depth > MAX_NESTING
            or len(cone) > 2 * MAX_MAPS
            or (large and read is None and tensor not in costs.packed)
        ):
            costs.oversized.add(tensor)
        else:
            depths[tensor] = depth
    return costs


def _instructions(op: str) -> int:
    if op in _FREE:
        return 0
    return 1 if op in _CHEAP else 8


def _relieve_bindings(flow: Flow, stored: set[Tensor], target: Target) -> bool:
    """Stores operands until no kernel binds more buffers than the device allows. Says whether it had to."""
    before = len(stored)
    loads: dict[Tensor, Loads] = {}
    for tensor in flow.tensors:
        written = buffers([tensor], target) if tensor in stored and not isinstance(tensor, Scatter) else 1
        while True:
            loads[tensor] = loads_of(flow, tensor, stored, loads)
            if flow.is_leaf(tensor) or buffers(loads[tensor], target) + written <= target.max_bindings:
                break
            inlined = [x for x in flow.operands(tensor) if x not in stored]
            gain = {x: buffers(loads[x], target) - buffers([x], target) for x in inlined}
            if not any(value > 0 for value in gain.values()):
                total = sum(typical_bytes(x) for x in loads[tensor] if x is not None)
                raise Unsupported(
                    f"one kernel needs more than the {target.max_bindings} buffers that this device binds; "
                    f"its tensors take {total:,} bytes"
                )
            stored.add(max(gain, key=gain.__getitem__))
    return len(stored) > before
