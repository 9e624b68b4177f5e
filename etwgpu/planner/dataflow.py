"""The tensors that some results need, in running order, and who reads which."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from etwgpu.ir import sym
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Constant, Input, Map, State, Tensor

_MOVES = frozenset({"read", "branch", "size", "const", "cast"})


def typical_bytes(tensor: Tensor) -> int:
    return sym.typical(tensor.numel) * tensor.dtype.itemsize


def is_view(tensor: Tensor) -> bool:
    """Whether it only rearranges, pads or widens one other tensor, and so is not worth storing."""
    return (
        isinstance(tensor, Map)
        and tensor.order is None
        and len(tensor.reads) == 1
        and tensor.dtype.itemsize >= tensor.operands[0].dtype.itemsize
        and all(part.op in _MOVES for part in tensor.parts)
    )


def makes_checks(tensor: Tensor) -> bool:
    return isinstance(tensor, Map) and any(part.op == "checked" for part in tensor.parts)


class Flow:
    """`results` are written at every call. `given` tensors are in memory already, like arguments."""

    def __init__(
        self,
        results: Iterable[Tensor],
        sizes: Iterable[Size],
        given: set[Tensor],
        origins: Mapping[Tensor, int],
    ) -> None:
        # The tensors whose value the host reads back, with the symbol that stands for it.
        self.items: dict[Tensor, str] = {}
        self.awaits: dict[Tensor, list[Tensor]] = {}
        self.consumers: dict[Tensor, list[Tensor]] = defaultdict(list)
        self.given = given
        roots = [*results, *self._items_in(sizes)]
        moments: dict[Tensor, int] = {}
        stack = roots[::-1]
        while stack:
            tensor = stack[-1]
            if tensor not in self.awaits:
                self.awaits[tensor] = self._items_in(tensor.sizes)
                stack += [t for t in reversed(self._needs(tensor)) if t not in moments]
            elif stack.pop() not in moments:
                moments[tensor] = max([origins.get(tensor, 0), *(moments[t] for t in self._needs(tensor))])
        # The model's own order keeps few tensors alive at a time.
        self.tensors = sorted(moments, key=moments.__getitem__)
        self.results = {*roots, *self.items}
        self.constant: set[Tensor] = set()
        for tensor in self.tensors:
            for operand in self.operands(tensor):
                self.consumers[operand].append(tensor)
            if self._is_constant(tensor):
                self.constant.add(tensor)

    def is_leaf(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Input | Constant | State) or tensor in self.given

    def operands(self, tensor: Tensor) -> tuple[Tensor, ...]:
        extra = getattr(tensor, "overwrites", None)
        found = tensor.operands if extra is None else (*tensor.operands, extra)
        return () if tensor in self.given else tuple(dict.fromkeys(found))

    def _needs(self, tensor: Tensor) -> list[Tensor]:
        return [*self.operands(tensor), *self.awaits[tensor]]

    def _items_in(self, sizes: Iterable[Size]) -> list[Tensor]:
        atoms = {atom for size in sizes if not isinstance(size, int) for atom in sym.symbols(size)}
        found = {a.source: a.name for a in sorted(atoms, key=lambda a: a.name) if a.source is not None}
        self.items |= found
        return list(found)

    def _is_constant(self, tensor: Tensor) -> bool:
        if self.is_leaf(tensor):
            return isinstance(tensor, Constant)
        return (
            tensor not in self.results
            and all(operand in self.constant for operand in self.operands(tensor))
            and not any(map(sym.symbols, tensor.sizes))
            and not makes_checks(tensor)
        )
