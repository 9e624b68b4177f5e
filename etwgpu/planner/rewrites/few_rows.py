"""Saves dispatches around products of few rows, as in decoding, where a dispatch is most of the time."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping

from etwgpu.ir import expr, formula, shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import ROW_TOTAL, Matmul, NormedMatmul, Reduce, Scatter
from etwgpu.ir.promotion import F32
from etwgpu.ir.rewrite import rewrite
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Map, Tensor, build, variables
from etwgpu.ir.tensor_graph import TensorGraph

# How many Maps may lie between a product and the factors of its input.
MAX_DEPTH = 10
# And how many between a product and the last that mixes its columns.
MAX_PAIRING_MAPS = 32


def _has_one_row(x: Tensor) -> bool:
    return type(x) is Matmul and x.shape[-2] == 1 and x.dtype is F32


def _readers(tensors: list[Tensor]) -> dict[Tensor, list[Tensor]]:
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for x in tensors:
        for operand in x.operands:
            readers[operand].append(x)
    return readers


def split_halves(graph: TensorGraph) -> TensorGraph:
    """A product whose two halves are used apart, as a gate's are, becomes two with one epilogue."""
    tensors = graph.tensors()
    if not any(map(_has_one_row, tensors)):
        return graph
    roots = set(graph.roots)
    readers = _readers(tensors)

    def last_views(x: Tensor, product: Tensor) -> Iterator[Tensor]:
        """Those that leave out elements, or that something other than a view reads."""
        if x.numel == product.numel and x not in roots and all(map(formula.only_moves, readers[x])):
            for reader in readers[x]:
                yield from last_views(reader, product)
        else:
            yield x

    replaced: dict[Tensor, Tensor] = {}
    for product in filter(_has_one_row, tensors):
        views = list(last_views(product, product))
        if len(views) == 2 and all(2 * view.numel == product.numel for view in views):
            halves = {view: half for view in views if (half := _own_product(view)) is not None}
            if len(halves) == 2:
                replaced |= halves
    return rewrite(graph, replaced=replaced) if replaced else graph


def _own_product(view: Tensor) -> Tensor | None:
    """The same elements from a product of only these columns, if the view's last dimension picks them."""
    read = formula.of(view)
    product = read.detail
    *rows, column = read.sizes
    last = view.rank - 1
    if last < 0 or 2 * view.shape[last] != product.shape[-1]:
        return None
    if formula.dims_used(column, view.shape) != {last}:
        return None
    if any(last in formula.dims_used(i, view.shape) for i in rows):
        return None
    own = _of_columns(product, column, variables(view.shape)[last], view.shape[last])
    return own.view(view.shape, lambda *index: (*rows, index[last]))


def pair_columns(graph: TensorGraph) -> TensorGraph:
    """A product whose columns are mixed in pairs, as by RoPE, becomes two with that as their epilogue."""
    tensors = graph.tensors()
    if not any(map(_has_one_row, tensors)):
        return graph
    roots = set(graph.roots)
    readers = _readers(tensors)
    replaced: dict[Tensor, Tensor] = {}
    for product in filter(_has_one_row, tensors):
        maps = _maps_after(product, readers)
        leaving = [x for x in maps if not maps.issuperset(readers[x])]
        if product.rank == 2 and len(leaving) == 1 and roots.isdisjoint(maps) and leaving[0] is not product:
            (last,) = leaving
            with shapes.requirements():
                replaced |= _in_pairs(product, last, maps, readers[last])
    return rewrite(graph, replaced=replaced) if replaced else graph


def _maps_after(product: Tensor, readers: Mapping[Tensor, list[Tensor]]) -> set[Tensor]:
    """The product and the Maps that follow from it with no kernel between. Of many, only the product."""
    found = {product}
    pending = [product]
    while pending and len(found) <= MAX_PAIRING_MAPS:
        fresh = {x for x in readers[pending.pop()] if isinstance(x, Map) and x.order is None} - found
        found |= fresh
        pending += fresh
    return {product} if pending else found


def _in_pairs(
    product: Tensor, last: Tensor, maps: set[Tensor], readers: list[Tensor]
) -> dict[Tensor, Tensor]:
    """What replaces `last`, or the Scatter that writes it. Pairs lie half a row apart, or side by side."""
    assert isinstance(product, Matmul)
    count = product.numel
    if (
        last.numel != count
        or not isinstance(count, int)
        or not last.rank
        or not sym.divides(2, last.shape[-1])
    ):
        return {}
    half = last.shape[-1] // 2
    shape = (1, count // 2, 2)
    _, pair, _ = variables(shape)
    for to_pair, to_partner in ((1, half), (2, 1)):

        def place(_: Size, pair: Size, side: Size, strides: Index = (to_pair, to_partner)) -> Index:
            *outer, inner = shapes.unflatten(pair, (*last.shape[:-1], half))
            return (*outer, inner * strides[0] + side * strides[1])

        sides = [formula.expand(last.at(*place(0, pair, side)), maps.__contains__) for side in range(2)]
        parts = [part for side in sides for part in expr.walk(side)]
        reads = list(dict.fromkeys(part for part in parts if part.op == "read" and part.detail is product))
        if len(reads) != 2 or not all(read in expr.walk(side) for read in reads for side in sides):
            continue
        if any(atom.source is not None for read in reads for atom in sym.indices(read.sizes[1])):
            continue
        halves = {read: _of_columns(product, read.sizes[1], pair, count // 2).at(0, pair) for read in reads}
        first, second = (expr.substitute(side, halves) for side in sides)
        pairs = Map(shape, expr.branch(variables(shape)[2], second, first), (2, 0, 1))
        reader, *others = readers
        if (
            isinstance(reader, Scatter)
            and not others
            and reader.operands.count(last) == 1
            and reader.values is last
        ):
            return {reader: Scatter(reader.op, reader.base, reader.offsets.view(shape, place), pairs)}

        def source(*index: Size, to_pair: int = to_pair) -> Index:
            *outer, at = index
            inner, side = (at % half, at // half) if to_pair == 1 else (at // 2, at % 2)
            return 0, shapes.flatten((*outer, inner), (*last.shape[:-1], half)), side

        return {last: pairs.view(last.shape, source)}
    return {}


def _of_columns(product: Matmul, column: Size, variable: Size, count: Size) -> Tensor:
    """The product with `count` of its columns: that `column` for each value of `variable`."""
    own = sym.as_atom(variable)
    assert own
    return Matmul(product.a, product.b.reindex(-1, count, lambda n: expr.moved_index(column, {own: n})))


def fold_norms(graph: TensorGraph) -> TensorGraph:
    """Moves the division of an RMS norm behind the products that read it, which find the divisor too."""
    return rewrite(graph, _folded) if any(map(_has_one_row, graph.tensors())) else graph


def _folded(x: Tensor) -> Tensor | None:
    if not _has_one_row(x) or not isinstance(x, Matmul) or x.a.dtype is not F32:
        return None
    shape = x.a.shape
    factors = list(_factors(x.a.at(*variables(shape))))
    for number, factor in enumerate(factors):
        others = factors[:number] + factors[number + 1 :]
        if not others or len(shape) - 1 in formula.dims_used(factor, shape):
            continue
        if found := _of_row_total(factor):
            total, scale = found
            source = total.detail.source
            if source.shape[-1] == shape[-1]:
                terms = source.at(*total.sizes[:-1], variables(shape)[-1])
                return NormedMatmul(
                    _tensor(x.a, functools.reduce(operator.mul, others)), x.b, _tensor(x.a, terms), scale
                )
    return None


def _tensor(like: Tensor, element: Expr) -> Tensor:
    return build(like.shape, lambda *_: element)


def _factors(value: Expr, depth: int = MAX_DEPTH) -> Iterator[Expr]:
    x = value.detail
    if value.op == "mul":
        for factor in value.args:
            yield from _factors(factor, depth)
    elif value.op == "read" and depth and (formula.only_moves(x) or _is_product(x)):
        yield from _factors(x.inlined(value.sizes, lambda operand, index: operand.at(*index)), depth - 1)
    else:
        yield value


def _is_product(x: Tensor) -> bool:
    return isinstance(x, Map) and x.order is None and x.body.op == "mul"


def _of_row_total(factor: Expr) -> tuple[Expr, Expr] | None:
    """If it is a function of one sum over a last dimension: the read of that, and the function."""

    def is_per_row(x: Tensor) -> bool:
        return isinstance(x, Map) and x.order is None and x.shape[-1:] in ((), (1,)) and len(x.operands) <= 1

    value = formula.expand(factor, is_per_row)
    parts = [part for part in expr.walk(value) if part.op == "read" or part.sizes]
    if len(parts) != 1 or not isinstance(total := parts[0].detail, Reduce):
        return None
    if total.op != "add" or total.dims != (total.rank - 1,) or total.dtype is not F32:
        return None
    return parts[0], expr.substitute(value, {parts[0]: ROW_TOTAL})
