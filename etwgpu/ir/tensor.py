"""Symbolic tensors: the leaves of a graph, and `Map`, an expression per element."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache
from typing import Any, Self

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Arithmetic, Expr, Index, Number
from etwgpu.ir.promotion import result_type, widened
from etwgpu.ir.sym import Size

MAX_RANK = 32
_maps: weakref.WeakValueDictionary[tuple[Index, Expr], Map] = weakref.WeakValueDictionary()


def variables(shape: Sequence[Size]) -> Index:
    """An index variable for each dimension."""
    return _variables(*shape)


@lru_cache(maxsize=1024)
def _variables(*shape: Size) -> Index:
    return tuple(sym.index(f"i{dim}", size) for dim, size in enumerate(shape))


def bind(shape: Index, index: Index) -> dict[sym.Atom, Size]:
    """The substitution that moves `variables(shape)` to `index`."""
    pairs = zip(map(sym.as_atom, variables(shape)), index, strict=True)
    return {atom: value for atom, value in pairs if atom}


class Tensor(Arithmetic):
    """A shape, a dtype, and a way to compute the elements. It has no layout: the planner picks one.

    Operators broadcast and work in register types, so narrow results need a closing `to`.
    """

    operands: tuple[Tensor, ...] = ()

    def __init__(self, shape: Sequence[Size], dtype: DType) -> None:
        if len(shape) > MAX_RANK:
            raise Unsupported(f"rank {len(shape)} is above the limit of {MAX_RANK}")
        self.shape: Index = tuple(shape)
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"{type(self).__name__}:{self.dtype}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def numel(self) -> Size:
        return sym.product(self.shape)

    @property
    def sizes(self) -> Index:
        """Every size that the elements depend on."""
        return self.shape

    def with_operands(self, new: Callable[[Tensor], Tensor]) -> Tensor:
        """The same computation on `new` of each operand; this tensor itself if none changes."""
        return self

    def recipe(self) -> Hashable | None:
        """Equal for tensors that are made in the same way from the same operands, or None if unique."""
        return None

    def axis(self, dim: int) -> int:
        return shapes.axis(dim, self.rank)

    def at(self, *index: Size | Expr) -> Expr:
        """One element. The index must be in range; `expr.checked` makes sure of that for data."""
        pairs = zip(index, self.shape, strict=True)
        sizes = tuple(expr.as_index(i, size) if isinstance(i, Expr) else i for i, size in pairs)
        value = self._read(tuple(0 if size == 1 else i for i, size in zip(sizes, self.shape, strict=True)))
        # Shaders hold an index that is data in its range, but an empty range has no place for it.
        extents = [atom.args[0] for i in sizes for atom in sym.indices(i) if atom.source is not None]
        if (exists := sym.product(extent > 0 for extent in extents)) != 1:
            value = expr.branch(exists, value, expr.const(0, value.dtype))
        for position in index:
            if isinstance(position, Expr) and position.op == "checked":
                value = expr.after(position, value)
        return value

    def _read(self, index: Index) -> Expr:
        if self.numel == 0:
            return expr.const(0, self.dtype)
        return expr.make("read", self.dtype, sizes=index, detail=self)

    def _apply(self, op: str, *operands: Any) -> Self:
        return pointwise(lambda *values: expr.apply(op, *values), *operands)  # type: ignore[return-value]

    def to(self, dtype: DType) -> Tensor:
        return self if dtype is self.dtype else pointwise(lambda x: x.to(dtype), self)

    def widen(self) -> Tensor:
        return self.to(widened(self.dtype))

    # Views

    def view(self, shape: Sequence[Size], source: Callable[..., Sequence[Size | Expr]]) -> Tensor:
        """A tensor of `shape` whose element `index` is element `source(*index)` of this one."""
        return build(shape, lambda *index: self.at(*source(*index)))

    def reindex(self, dim: int, length: Size, source: Callable[[Size], Size | Expr]) -> Tensor:
        dim = self.axis(dim)
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self.view(shape, lambda *i: (*i[:dim], source(i[dim]), *i[dim + 1 :]))

    def narrow(self, dim: int, start: Size, length: Size) -> Tensor:
        return self.reindex(dim, length, lambda i: start + i)

    def reshape(self, *shape: Size) -> Tensor:
        if -1 in shape:
            known = sym.product(size for size in shape if size != -1)
            shape = tuple(sym.floordiv(self.numel, known) if size == -1 else size for size in shape)
        shapes.same(self.numel, sym.product(shape), "the element counts of a reshape")
        return self.view(shape, lambda *index: shapes.reindex(index, shape, self.shape))

    def permute(self, *dims: int) -> Tensor:
        order = [self.axis(dim) for dim in dims]
        if sorted(order) != list(range(self.rank)):
            raise Unsupported(f"{list(dims)} is not a permutation of {self.rank} dimensions")
        shape = [self.shape[dim] for dim in order]
        return self.view(shape, lambda *index: [index[order.index(dim)] for dim in range(self.rank)])

    def movedim(self, source: int, target: int) -> Tensor:
        order = [dim for dim in range(self.rank) if dim != self.axis(source)]
        order.insert(self.axis(target), source)
        return self.permute(*order) if self.rank else self

    def transpose(self, a: int = -2, b: int = -1) -> Tensor:
        swap = {self.axis(a): b, self.axis(b): a}
        return self.permute(*(swap.get(dim, dim) for dim in range(self.rank)))

    def unsqueeze(self, dim: int) -> Tensor:
        dim = shapes.axis(dim, self.rank + 1)
        return self.view((*self.shape[:dim], 1, *self.shape[dim:]), lambda *i: (*i[:dim], *i[dim + 1 :]))

    def without(self, *dims: int) -> Tensor:
        """Drops dimensions of size one."""
        dropped = {self.axis(dim) for dim in dims}
        return self.reshape(*(size for dim, size in enumerate(self.shape) if dim not in dropped))

    def expand(self, *shape: Size) -> Tensor:
        if len(shape) < self.rank:
            raise Unsupported(f"rank {self.rank} does not expand to rank {len(shape)}")
        for size, full in zip(reversed(self.shape), reversed(shape), strict=False):
            fits = sym.eq(size, full) + sym.eq(size, 1) > 0
            shapes.require(fits, "size {} does not expand to {}", size, full)
        return self.view(shape, lambda *index: shapes.broadcast_index(index, self.shape, shape))

    def materialized(self, *order: int) -> Map:
        """A copy of its own in memory, dimensions in `order`, outermost first; contiguous by default."""
        return Map(self.shape, self.at(*variables(self.shape)), order or tuple(range(self.rank)))


class Input(Tensor):
    """An argument of the graph."""


class Constant(Tensor):
    def __init__(self, shape: Index, dtype: DType, key: str) -> None:
        super().__init__(shape, dtype)
        self.key = key


class State(Tensor):
    """A mutable buffer, as it is before the call."""

    def __init__(self, shape: Index, dtype: DType, name: str, key: str) -> None:
        super().__init__(shape, dtype)
        self.name = name
        self.key = key


class Map(Tensor):
    """Element `variables(shape)` is `body`. With an `order`, it is never inlined."""

    def __init__(self, shape: Index, body: Expr, order: tuple[int, ...] | None = None) -> None:
        super().__init__(shape, body.dtype)
        self.body = body
        self.order = order
        self.parts = list(expr.walk(body))
        self.reads = [part for part in self.parts if part.op == "read"]
        self.operands = tuple(dict.fromkeys(read.detail for read in self.reads))

    @property
    def sizes(self) -> Index:
        return (*self.shape, *(size for part in self.parts for size in part.sizes))

    @cached_property
    def branch_depths(self) -> dict[Expr, int]:
        """For each part, inside how many branches it is computed at most."""
        depths: dict[Expr, int] = {}
        stack = [(self.body, 0)]
        while stack:
            part, depth = stack.pop()
            if depths.get(part, -1) < depth:
                depths[part] = depth
                for position, child in enumerate(expr.children(part)):
                    stack.append((child, depth + 1 if part.op == "branch" and position > 0 else depth))
        return depths

    def inlined(self, index: Index, read: Callable[[Tensor, Index], Expr]) -> Expr:
        """The body at `index`, with each operand's element given by `read`."""
        return expr.rewrite(self.body, bind(self.shape, index), read)

    def with_operands(self, new: Callable[[Tensor], Tensor]) -> Tensor:
        # A subclass says something to lowerings only, and becomes a plain Map.
        if type(self) is Map and all(new(operand) is operand for operand in self.operands):
            return self
        body = expr.rewrite(self.body, {}, lambda operand, index: new(operand)._read(index))
        return build(self.shape, lambda *_: body) if self.order is None else Map(self.shape, body, self.order)

    def recipe(self) -> Hashable | None:
        # `build` has made the others one already.
        return None if self.order is None else (self.shape, self.body, self.order)

    def _read(self, index: Index) -> Expr:
        return self.body if self.body.op == "const" and self.order is None else super()._read(index)


class Scalar(Map):
    """A Python float that varies. Unlike a 0-d tensor, it is not rounded to the dtype of what it meets."""

    def __init__(self, value: Expr) -> None:
        super().__init__((), value)


def build(shape: Sequence[Size], element: Callable[..., Expr]) -> Tensor:
    """The tensor whose element at `index` is `element(*index)`."""
    shape = tuple(shape)
    for size in shape:
        shapes.require(size >= 0, "a size is {}, which is negative", size)
    index = variables(shape)
    body = element(*index)
    if body.op == "read" and body.sizes == index and body.detail.shape == shape:
        unchanged: Tensor = body.detail
        return unchanged
    if 0 in shape:
        body = expr.const(0, body.dtype)
    made = _maps.get((shape, body))
    if made is None:
        made = _maps[shape, body] = Map(shape, body)
    return made


def full(shape: Sequence[Size], value: Number, dtype: DType) -> Tensor:
    return build(shape, lambda *_: expr.of(value, dtype))


def pointwise(formula: Callable[..., Expr], *operands: Any) -> Tensor:
    """`formula` of the broadcast elements. Operands that are not tensors reach it as they are."""
    shape = shapes.broadcast(*(x.shape for x in operands if isinstance(x, Tensor)))

    def element(*index: Size) -> Expr:
        return formula(
            *(
                x.at(*shapes.broadcast_index(index, x.shape, shape)) if isinstance(x, Tensor) else x
                for x in operands
            )
        )

    return build(shape, element)


def where(condition: Tensor, a: Tensor | Number, b: Tensor | Number) -> Tensor:
    return pointwise(expr.select, condition, a, b)


def promoted(*operands: Tensor | Number) -> DType:
    """The dtype that eager gives an elementwise op of these operands."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    return result_type(
        (x.dtype for x in tensors if x.rank),
        (x.dtype for x in tensors if not x.rank),
        (expr.type_of(x) for x in operands if not isinstance(x, Tensor)),
    )
