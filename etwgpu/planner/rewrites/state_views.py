"""Turns each state's new value into a series of writes to the state itself.

Export writes `cache[0, :, at] = x` as a select, a scatter into that copy, and a new cache with the copy in
its place. Here that becomes one scatter into the cache, and later reads of the copy become views of it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from etwgpu.ir import expr, formula, shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Scatter
from etwgpu.ir.promotion import I32
from etwgpu.ir.rewrite import rewrite
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Map, State, Tensor, bind, build, pointwise, variables
from etwgpu.ir.tensor_graph import TensorGraph


def write_through_views(graph: TensorGraph) -> TensorGraph:
    """Each update is then a Scatter on the one before. The first may be a materialized Map instead.

    No rewrite may follow, since it could make one tensor of two states' equal updates.
    """
    replaced: dict[Tensor, Tensor] = {}
    updates: dict[State, tuple[Tensor, ...]] = {}
    with shapes.requirements():
        for state, (*_, value) in graph.updates.items():
            history = _History(state, replaced)
            history.follow(value, variables(state.shape))
            if len(history.versions) > 1:
                updates[state] = tuple(history.versions[1:])
    return rewrite(replace(graph, updates=updates), replaced=replaced, share=False)


class _Patch(NamedTuple):
    """`base`, with `values` in a box. `box` is where each element of `values` goes."""

    base: Tensor
    box: Index
    values: Tensor


class _History:
    """The versions of one state. A window has, for each element of some tensor, an index of the state."""

    def __init__(self, state: State, replaced: dict[Tensor, Tensor]) -> None:
        self.state = state
        self.versions: list[Tensor] = [state]
        self.replaced = replaced

    def follow(self, value: Tensor, window: Index) -> bool:
        """Adds versions until the last has `value` in `window`, if `value` is a change of what is there."""
        if self._holds(value, window):
            return True
        if value not in self.replaced and self._follow_change(value, window):
            return True
        if len(self.versions) > 1 or not self._is_whole(value.shape, window):
            return False
        if (
            isinstance(value, Map)
            and value.reads
            and value not in self.replaced
            and not formula.only_moves(value)
        ):
            at = shapes.reindex(variables(self.state.shape), self.state.shape, value.shape)
            body = expr.moved(value.body, bind(value.shape, at))
            self.versions.append(Map(self.state.shape, body, tuple(range(self.state.rank))))
            self._replace(value, window)
        else:
            self.versions.append(value.reshape(*self.state.shape).materialized())
        return True

    def _follow_change(self, value: Tensor, window: Index) -> bool:
        if isinstance(value, Scatter):
            if not self.follow(value.base, window):
                return False
            self._write(value.op, self._offsets(value.offsets, value.shape, window), value.values)
        elif patch := _patch(value):
            if not self.follow(patch.base, window):
                return False
            inner = _composed(window, value.shape, patch.box)
            if not self.follow(patch.values, inner):
                flat = shapes.flatten(inner, self.state.shape)
                self._write("set", build(patch.values.shape, lambda *_: expr.of(flat, I32)), patch.values)
        else:
            found = _rearranged(value)
            return found is not None and self.follow(found[0], _composed(window, value.shape, found[1]))
        self._replace(value, window)
        return True

    def _write(self, op: str, offsets: Tensor, values: Tensor) -> None:
        if offsets.numel != 0:
            self.versions.append(Scatter(op, self.versions[-1], offsets, values))

    def _replace(self, value: Tensor, window: Index) -> None:
        self.replaced[value] = build(value.shape, lambda *_: self.versions[-1].at(*window))

    def _holds(self, value: Tensor, window: Index) -> bool:
        read = value.at(*variables(value.shape))
        while read.op == "read" and (read.detail in self.replaced or formula.only_moves(read.detail)):
            source = self.replaced.get(read.detail)
            read = _inlined(read) if source is None else source.at(*read.sizes)
        if read.op != "read" or read.detail is not self.versions[-1]:
            return False
        return shapes.flatten(read.sizes, self.state.shape) == shapes.flatten(window, self.state.shape)

    def _is_whole(self, shape: Index, window: Index) -> bool:
        return formula.keeps_order(expr.make("read", I32, sizes=window, detail=self.state), shape)

    def _offsets(self, offsets: Tensor, shape: Index, window: Index) -> Tensor:
        """Offsets into a tensor of `shape`, as offsets into the state."""
        if self._is_whole(shape, window):
            return offsets
        count = sym.product(shape)

        def moved(offset: Expr) -> Expr:
            index = shapes.unflatten(expr.as_index(offset.call("max", 0), count), shape)
            flat = shapes.flatten(_composed(window, shape, index), self.state.shape)
            return expr.select((offset < 0) | (offset >= count), -1, expr.of(flat, I32))

        return pointwise(moved, offsets)


def _composed(outer: Sequence[Size], shape: Index, inner: Index) -> Index:
    """`outer`, which is over the variables of `shape`, at `inner`."""
    bound = bind(shape, inner)
    return tuple(sym.substitute(position, sym.of, bound) for position in outer)


def _inlined(read: Expr) -> Expr:
    return expr.moved(read.detail.body, bind(read.detail.shape, read.sizes))


def _through_views(read: Expr) -> Iterator[Expr]:
    """A read, and then the same element in each tensor behind it."""
    while read.op == "read":
        yield read
        if not formula.only_moves(read.detail):
            break
        read = _inlined(read)


def _rearranged(view: Tensor) -> tuple[Tensor, Index] | None:
    """A tensor that `view` reshapes or permutes, and the index in `view` of each of its elements."""
    if not isinstance(view, Map) or not formula.only_moves(view):
        return None
    own = variables(view.shape)
    for read in _through_views(view.body):
        source = read.detail
        if formula.keeps_order(read, view.shape):
            return source, shapes.reindex(variables(source.shape), source.shape, view.shape)
        theirs = dict(zip(read.sizes, variables(source.shape)))
        if source.numel == view.numel and {*theirs, 0} == {*own, 0} and theirs.get(0, 0) == 0:
            return source, tuple(theirs.get(variable, 0) for variable in own)
    return None


def _patch(value: Tensor) -> _Patch | None:
    """Reads a choice by index between something new and another tensor's own element."""
    if not isinstance(value, Map) or value.order is not None or value.body.op not in ("branch", "select"):
        return None
    test, yes, no = value.body.args
    condition = formula.as_size(formula.expand(test, formula.is_generated))
    if condition is None:
        return None
    own = variables(value.shape)
    for inside, new, old in ((condition, yes, no), (formula.negated(condition), no, yes)):
        for read in _through_views(old):
            if (
                read.sizes == own
                and read.detail.shape == value.shape
                and (found := _box(inside, value.shape))
            ):
                starts, lengths, rest = found
                box = tuple(start + i for start, i in zip(starts, variables(lengths)))
                body = expr.moved(expr.branch(rest, new, old), bind(value.shape, box))
                return _Patch(read.detail, box, build(lengths, lambda *_, body=body: body))
    return None


def _box(condition: Size, shape: Index) -> tuple[Index, Index, Size] | None:
    """The starts and lengths of a box outside which `condition` fails, and what is left of it inside."""
    (factors, scale), *others = sym.terms(condition)
    if others or scale != 1:
        return None
    own = [(sym.as_atom(variable),) for variable in variables(shape)]
    starts: list[Size] = [0] * len(shape)
    stops = list(shape)
    rest: Size = 1
    for atom in factors:
        parts = dict(sym.by_index(atom.args[0])) if atom.op in ("positive", "zero") else {}
        offset = parts.pop((), 0)
        if len(parts) != 1 or next(iter(parts)) not in own or next(iter(parts.values())) not in (1, -1):
            rest *= sym.of(atom)
            continue
        ((variable, sign),) = parts.items()
        dim, root = own.index(variable), -offset * sign  # type: ignore[arg-type]
        if atom.op == "zero":
            rest *= (root >= starts[dim]) * (root < stops[dim])
            starts[dim] = sym.clamp(root, 0, shape[dim] - 1)
            stops[dim] = starts[dim] + 1
        elif sign == 1:
            starts[dim] = sym.clamp(root + 1, starts[dim], stops[dim])
        else:
            stops[dim] = sym.clamp(root, starts[dim], stops[dim])
    lengths = tuple(sym.max(stop - start, 0) for start, stop in zip(starts, stops))
    return None if lengths == shape else (tuple(starts), lengths, rest)
