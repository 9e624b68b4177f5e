"""The tensors that some results need, in running order, and who reads which."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from etwgpu.ir import sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Scatter
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Constant, Input, Map, State, Tensor
from etwgpu.ir.tensor_graph import TensorGraph

# The most `if`s that inlining may nest. Mesa's software driver gives wrong results from about 80.
MAX_NESTING = 16
_MOVES = frozenset({"read", "branch", "size", "const", "cast"})


def typical_bytes(tensor: Tensor) -> int:
    return sym.typical(tensor.numel) * tensor.dtype.itemsize


def viewed(tensor: Tensor) -> Expr | None:
    """Its read of one other tensor, if it only rearranges, pads or widens that, and is not worth storing.

    A gather of whole rows counts, once its positions are checked and in memory.
    """
    if not isinstance(tensor, Map) or tensor.order is not None or not tensor.reads:
        return None
    read, *positions = tensor.reads
    if tensor.dtype.itemsize < read.dtype.itemsize or any(part.op not in _MOVES for part in tensor.parts):
        return None
    if positions and tensor.body is not read:
        return None
    by_rows = (isinstance(x, Map) and x.order and x.shape[-1] == 1 for x in (p.detail for p in positions))
    return read if all(by_rows) else None


def is_view(tensor: Tensor) -> bool:
    return viewed(tensor) is not None


def makes_checks(tensor: Tensor) -> bool:
    return isinstance(tensor, Map) and any(part.op == "checked" for part in tensor.parts)


def nesting(tensor: Tensor, inlined: Callable[[Tensor], int]) -> int:
    """How many `if`s deep its code is, given that of each operand's."""
    if not isinstance(tensor, Map):
        return max(map(inlined, tensor.operands), default=0)
    depths = tensor.branch_depths.items()
    return max(depth + (inlined(part.detail) if part.op == "read" else 0) for part, depth in depths)


@dataclass
class Writes:
    """Which tensors take the memory of others, and what has to wait for that."""

    # The tensor whose memory each one takes over. Every Scatter has one.
    overwrites: dict[Tensor, Tensor] = field(default_factory=dict)
    # The readers of the old contents, which come first.
    after: dict[Tensor, Sequence[Tensor]] = field(default_factory=dict)
    # Maps of the old contents that must be in memory before those go.
    saved: set[Tensor] = field(default_factory=set)
    # Maps whose kernel reads each element that it overwrites. They are no other kernel's epilogue.
    alone: set[Tensor] = field(default_factory=set)


class Flow:
    """`results` are written at every call."""

    def __init__(self, graph: TensorGraph, results: Iterable[Tensor], writes: Writes) -> None:
        self.writes = writes
        # The tensors whose value the host reads back, by the symbol that stands for it.
        self.items: dict[str, Tensor] = {}
        # The items that a tensor's sizes depend on.
        self.awaits: dict[Tensor, list[Tensor]] = {}
        self._sources = graph.items
        sizes: list[Size] = [x for x in graph.outputs if isinstance(x, sym.Sym)]
        sizes += [size for r in graph.requirements for size in (r.condition, *r.values)]
        roots = [*results, *self._items_in(sizes)]
        self.tensors = self._in_running_order(roots, graph.origins)
        self.results = {*roots, *self.items.values()}
        self.consumers: dict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor in self.tensors:
            for operand in self.operands(tensor):
                self.consumers[operand].append(tensor)
        # What is computed once, at load.
        self.constant = self._constants()

    @staticmethod
    def is_leaf(tensor: Tensor) -> bool:
        return isinstance(tensor, Input | Constant | State)

    def operands(self, tensor: Tensor) -> tuple[Tensor, ...]:
        if isinstance(tensor, Scatter):
            return tuple(dict.fromkeys((self.writes.overwrites[tensor], tensor.offsets, tensor.values)))
        return tuple(dict.fromkeys(tensor.operands))

    def needs(self, tensor: Tensor) -> list[Tensor]:
        """All that must have happened before it."""
        return [*self.operands(tensor), *self.awaits[tensor], *self.writes.after.get(tensor, ())]

    def _in_running_order(self, roots: list[Tensor], origins: Mapping[Tensor, int]) -> list[Tensor]:
        """The model's own order, which keeps few tensors alive at a time."""
        moments: dict[Tensor, int] = {}
        stack = roots[::-1]
        while stack:
            tensor = stack[-1]
            if tensor not in self.awaits:
                self.awaits[tensor] = self._items_in(tensor.sizes)
                stack += [t for t in reversed(self.needs(tensor)) if t not in moments]
            elif stack.pop() not in moments:
                moments[tensor] = max([origins.get(tensor, 0), *(moments[t] for t in self.needs(tensor))])
        return sorted(moments, key=moments.__getitem__)

    def _items_in(self, sizes: Iterable[Size]) -> list[Tensor]:
        atoms = {atom for size in sizes if not isinstance(size, int) for atom in sym.symbols(size)}
        found = {name: self._sources[name] for name in sorted(a.name for a in atoms if a.source is not None)}
        self.items |= found
        return list(found.values())

    def _constants(self) -> set[Tensor]:
        per_call = set(self.results)
        while True:
            constant: set[Tensor] = set()
            for tensor in self.tensors:
                if tensor not in per_call and self._follows_from(tensor, constant):
                    constant.add(tensor)
            # What a call overwrites, each call must make anew.
            lost = {old for new, old in self.writes.overwrites.items() if new not in constant} & constant
            if not lost:
                return constant
            per_call |= lost

    def _follows_from(self, tensor: Tensor, constant: set[Tensor]) -> bool:
        if self.is_leaf(tensor):
            return isinstance(tensor, Constant)
        return (
            constant.issuperset(self.operands(tensor))
            and not any(map(sym.symbols, tensor.sizes))
            and not makes_checks(tensor)
        )
