"""Which Maps are worth computing once, into memory. The others are inlined where they are read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from etwgpu.errors import Unsupported
from etwgpu.ir import sym
from etwgpu.ir.primitives import Attention, Matmul
from etwgpu.ir.tensor import Map, Tensor, variables
from etwgpu.planner.dataflow import Flow, is_view, makes_checks, typical_bytes

# Costs in arithmetic instructions: an element from memory, one from a cache, and a dispatch.
LOAD, CACHED, DISPATCH = 40, 4, 4_000_000
# Limits on the code that is inlined: its cost, its Maps, and its copies in all shaders.
MAX_COST, MAX_MAPS, MAX_CODE = 400, 48, 4000

_FREE = frozenset({"read", "const", "size", "after"})
_CHEAP = frozenset(
    {"add", "sub", "mul", "neg", "lt", "le", "eq", "and", "or", "not", "select", "branch", "cast"}
)

# What a kernel binds in order to compute a tensor. None stands for the status buffer.
Loads = frozenset[Tensor | None]


def realize(flow: Flow, fuse: bool, segments: Callable[[Tensor | None], int], limit: int) -> set[Tensor]:
    """The tensors that must be in memory, or in the registers of the kernel that reads them."""
    stored = {t for t in flow.tensors if flow.is_leaf(t) or not isinstance(t, Map) or t.order is not None}
    costs, folded, packed = _costs(flow, stored)
    # How often each distinct inlined copy of a tensor is evaluated, by kernel and path to it.
    uses: dict[Tensor, dict[tuple[Tensor, int], int]] = defaultdict(dict)
    multiplied: set[Tensor] = set()
    for tensor in reversed(flow.tensors):
        own, count = uses.pop(tensor, {}), sym.typical(tensor.numel)
        if tensor not in stored and tensor not in packed:
            cost, times = costs[tensor], sum(own.values())
            dearer = times * cost > count * (cost + LOAD) + times * LOAD + DISPATCH
            worthwhile = tensor in multiplied or dearer or not fuse
            if tensor in folded:
                worthwhile |= any(kernel not in flow.constant for kernel, _ in own)
            too_much = len(own) * cost > MAX_CODE and len(own) > 1
            if (
                len(own) > MAX_CODE // 4
                or (tensor.operands and not is_view(tensor) and (worthwhile or too_much))
                or (not tensor.operands and dearer)
            ):
                stored.add(tensor)
        if isinstance(tensor, Matmul | Attention) or (tensor in multiplied and tensor not in stored):
            multiplied.update(tensor.operands)
        own = {(tensor, 0): count} if tensor in stored else own
        if isinstance(tensor, Map) and not flow.is_leaf(tensor):
            for read in tensor.reads:
                same = read.detail.shape == tensor.shape and read.sizes == variables(tensor.shape)
                for (kernel, path), times in own.items():
                    uses[read.detail][kernel, path if same else hash((path, read.sizes))] = times
        else:
            for operand in flow.operands(tensor):
                uses[operand][tensor, 0] = sym.typical(operand.numel)
    while _relieve_bindings(flow, stored, segments, limit):
        pass
    return stored


def _costs(flow: Flow, stored: set[Tensor]) -> tuple[dict[Tensor, int], set[Tensor], set[Tensor]]:
    """The cost of an element of each Map; the Maps of weights to compute at load; and those never to store.

    Maps that are too large to inline are added to `stored`.
    """
    costs, folded, packed = dict[Tensor, int](), set[Tensor](), set[Tensor]()
    cones: dict[Tensor, dict[Tensor, int]] = {}
    # These cost their readers a load, since fusion will most likely make them an epilogue.
    epilogues: set[Tensor] = set()
    for tensor in flow.tensors:
        if tensor in stored or not isinstance(tensor, Map):
            continue
        own = sum(0 if p.op in _FREE else 1 if p.op in _CHEAP else 8 for p in tensor.parts)
        cone: dict[Tensor, int] = {tensor: own}
        for operand, times in Counter(read.detail for read in tensor.reads).items():
            small = 8 * sym.typical(operand.numel) <= sym.typical(tensor.numel)
            if operand in stored or operand in epilogues or operand in folded:
                cone[operand] = max(cone.get(operand, 0), times * (CACHED if small else LOAD))
            else:
                cone |= {t: min(cost, CACHED) if small else cost for t, cost in cones[operand].items()}
        cones[tensor], costs[tensor] = cone, sum(cone.values())
        if tensor in flow.constant and not is_view(tensor):
            weights = [t for t in cone if t in stored or t in folded]
            if typical_bytes(tensor) <= sum(map(typical_bytes, weights)):
                folded.add(tensor)
            elif (
                any(t.dtype.itemsize == 1 for t in weights)
                or any(t in packed for t in cone)
                or any(part.op == "nibble" for part in tensor.parts)
            ):
                packed.add(tensor)
        elif any(
            (t in epilogues or (t in stored and not flow.is_leaf(t)))
            and len(flow.consumers[t]) == 1
            and t.numel == tensor.numel
            for t in tensor.operands
        ):
            epilogues.add(tensor)
        large = costs[tensor] > MAX_COST or len(cone) > MAX_MAPS
        if len(cone) > 2 * MAX_MAPS or (large and not is_view(tensor) and tensor not in packed):
            stored.add(tensor)
    return costs, folded, packed


def loads_of(flow: Flow, tensor: Tensor, stored: set[Tensor], known: dict[Tensor, Loads]) -> Loads:
    """The stored tensors behind the operands, given those of all earlier tensors in `known`."""
    parts: list[Iterable[Tensor | None]] = [[t] if t in stored else known[t] for t in flow.operands(tensor)]
    known[tensor] = frozenset([None] * makes_checks(tensor)).union(*parts)
    return known[tensor]


def _relieve_bindings(
    flow: Flow, stored: set[Tensor], segments: Callable[[Tensor | None], int], limit: int
) -> bool:
    """Stores operands until each kernel binds at most `limit` buffers. Says whether it had to."""
    before = len(stored)
    known: dict[Tensor, Loads] = {}
    for tensor in flow.tensors:
        written = segments(tensor) if tensor in stored and getattr(tensor, "overwrites", None) is None else 1
        while (
            not flow.is_leaf(tensor)
            and sum(map(segments, loads_of(flow, tensor, stored, known))) + written > limit
        ):
            inlined = [t for t in flow.operands(tensor) if t not in stored]
            gain = {t: sum(map(segments, known[t])) - segments(t) for t in inlined}
            if not any(value > 0 for value in gain.values()):
                total = sum(typical_bytes(t) for t in known[tensor] if t is not None)
                raise Unsupported(
                    f"one kernel needs more than the {limit} buffers that this device binds; "
                    f"its tensors take {total:,} bytes"
                )
            stored.add(max(gain, key=gain.__getitem__))
    return len(stored) > before
