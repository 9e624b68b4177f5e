"""Saves dispatches around products of few rows, as in decoding, where a dispatch is most of the time."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator

from etwgpu.ir import expr, formula, sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import ROW_TOTAL, Matmul, NormedMatmul, Reduce
from etwgpu.ir.promotion import F32
from etwgpu.ir.rewrite import rewrite
from etwgpu.ir.tensor import Map, Tensor, build, variables
from etwgpu.ir.tensor_graph import TensorGraph

# How many Maps may lie between a product and the factors of its input.
MAX_DEPTH = 10


def _has_one_row(x: Tensor) -> bool:
    return type(x) is Matmul and x.shape[-2] == 1 and x.dtype is F32


def split_halves(graph: TensorGraph) -> TensorGraph:
    """A product whose two halves are used apart, as a gate's are, becomes two with one epilogue."""
    tensors = graph.tensors()
    if not any(map(_has_one_row, tensors)):
        return graph
    roots = set(graph.roots)
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for x in tensors:
        for operand in x.operands:
            readers[operand].append(x)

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
    own = sym.as_atom(variables(view.shape)[last])
    assert own
    columns = product.b.reindex(-1, view.shape[last], lambda n: expr.moved_index(column, {own: n}))
    return Matmul(product.a, columns).view(view.shape, lambda *index: (*rows, index[last]))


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
