"""Computes only the rows that are used, such as the last position's logits of a language model.

A slice, select or gather asks its operand for some rows. A tensor that all its readers ask for the same
rows asks its own operands in turn, wherever its formula shows that those rows are enough.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from etwgpu.ir import expr, formula, shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Attention, Matmul, Primitive, Reduce, Scan
from etwgpu.ir.rewrite import rewrite
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Constant, Map, Tensor, bind, build, variables
from etwgpu.ir.tensor_graph import TensorGraph
from etwgpu.planner.dataflow import makes_checks

# Each round follows one dimension.
MAX_ROUNDS = 3


@dataclass(frozen=True)
class _Rows:
    """`count` rows of `total`. Dimension `dim` is `[outer, total, inner]`, flattened."""

    total: Size
    count: Size
    # Which row stands at `self.kept`.
    position: Size
    dim: int
    outer: Size = 1
    inner: Size = 1

    @property
    def kept(self) -> Size:
        return sym.index("kept", self.count)

    @property
    def row(self) -> Size:
        return sym.index("row", self.total)

    def shape(self, whole: Index) -> Index:
        return _put(whole, self.dim, self.outer * self.count * self.inner)

    def probe(self, whole: Index) -> Index:
        """An index of the whole tensor, with a variable for each part of `dim`."""
        parts = (sym.index("outer", self.outer), self.row, sym.index("inner", self.inner))
        return _put(variables(whole), self.dim, shapes.flatten(parts, (self.outer, self.total, self.inner)))

    def build(self, whole: Index, element: Expr) -> Tensor:
        """These rows of a formula over `probe` and `kept`."""
        shape = self.shape(whole)
        outer, kept, inner = shapes.unflatten(
            variables(shape)[self.dim], (self.outer, self.count, self.inner)
        )
        values = {
            sym.index("outer", self.outer): outer,
            self.kept: kept,
            sym.index("inner", self.inner): inner,
        }
        bound = {atom: value for variable, value in values.items() if (atom := sym.as_atom(variable))}
        if row := sym.as_atom(self.row):
            bound[row] = expr.moved_index(self.position, dict(bound))
        return build(shape, lambda *_: expr.moved(element, bound))


def _put(index: Index, dim: int, value: Size) -> Index:
    return (*index[:dim], value, *index[dim + 1 :])


def compute_used_rows(graph: TensorGraph) -> TensorGraph:
    for _ in range(MAX_ROUNDS):
        graph = replace(graph, origins=dict(graph.origins))
        with shapes.requirements():
            replaced = _replacements(graph)
        if not replaced:
            break
        graph = rewrite(graph, replaced=replaced)
    return graph


def _replacements(graph: TensorGraph) -> dict[Tensor, Tensor]:
    """A new tensor for each reader that takes rows of something that can then be smaller.

    The smaller tensors are added to the graph's origins.
    """
    tensors = graph.tensors()
    asked = _asked_rows(tensors, graph.roots)
    smaller: dict[Tensor, Tensor] = {}
    replaced: dict[Tensor, Tensor] = {}
    for x in tensors:
        rows = asked[x]
        reads_smaller = any(operand in smaller for operand in x.operands)
        if rows is not None and isinstance(x, Primitive):
            smaller[x] = _rows_of_primitive(x, rows, smaller)
        elif rows is not None and isinstance(x, Map) and reads_smaller:
            smaller[x] = _rows_of_map(x, rows, smaller)
        elif isinstance(x, Map) and reads_smaller:
            replaced[x] = _reading_rows(x, smaller)
        if x in smaller and x in graph.origins:
            graph.origins.setdefault(smaller[x], graph.origins[x])
    return replaced


def _asked_rows(tensors: list[Tensor], roots: list[Tensor]) -> dict[Tensor, _Rows | None]:
    """The rows of each tensor that are enough for all its readers, or None for the whole."""
    constant: set[Tensor] = set()
    for x in tensors:
        if isinstance(x, Constant) or (x.operands and constant.issuperset(x.operands)):
            constant.add(x)
    asked: dict[Tensor, _Rows | None] = dict.fromkeys([*roots, *constant])
    for x in reversed(tensors):
        rows = asked[x]
        if rows is not None and not _can_take(x, rows, constant):
            rows = asked[x] = None
        for operand, needed in _needs(x, rows):
            asked[operand] = needed if asked.get(operand, needed) == needed else None
    return asked


def _can_take(x: Tensor, rows: _Rows, constant: set[Tensor]) -> bool:
    is_last = rows.dim == x.rank - 1
    if isinstance(x, Map):
        # A bad index in any row is an error.
        return x.order is None and not makes_checks(x)
    if isinstance(x, Matmul):
        return not (is_last and x.b in constant)
    if isinstance(x, Attention) and rows.dim == x.rank - 2 and x.causal is not None:
        return rows.outer == rows.inner == 1 and not sym.indices(rows.position - rows.kept)
    return isinstance(x, Reduce) or (isinstance(x, Attention | Scan) and not is_last)


def _needs(x: Tensor, rows: _Rows | None) -> Iterator[tuple[Tensor, _Rows | None]]:
    """What computing `rows` of `x` asks of each operand."""
    if isinstance(x, Map) and rows is None:
        for read in x.reads:
            cut = _cut(x, read)
            yield read.detail, cut[0] if cut else None
    elif isinstance(x, Map) and rows is not None:
        probed = Map(x.shape, expr.moved(x.body, bind(x.shape, rows.probe(x.shape))))
        yield from ((operand, None) for operand in x.operands if operand not in probed.operands)
        for read in probed.reads:
            found = _locate(read.detail, read.sizes, rows)
            yield read.detail, found[0] if found else None
    else:
        for position, operand in enumerate(x.operands):
            yield operand, rows if rows is not None and _is_followed(x, position, rows.dim) else None


def _is_followed(x: Tensor, position: int, dim: int) -> bool:
    """Whether dimension `dim` of a primitive is also that of its operand at `position`."""
    if isinstance(x, Matmul) and dim >= x.rank - 2:
        return position == dim - (x.rank - 2)
    if isinstance(x, Attention) and dim == x.rank - 2:
        return position not in (1, 2)
    return True


def _cut(reader: Map, read: Expr) -> tuple[_Rows, Size] | None:
    """The few rows that a read takes of its tensor, and which of them it is at."""
    own = variables(reader.shape)
    best: tuple[float, _Rows, Size] | None = None
    for dim, (position, total) in enumerate(zip(read.sizes, read.detail.shape)):
        if total == 1 or len(sym.indices(position)) > 1 or (position in own and total in reader.shape):
            continue
        used = formula.dims_used(position, reader.shape)
        count, variable = (reader.shape[min(used)], own[min(used)]) if used else (1, 0)
        share = min(
            sym.typical(count) / max(sym.typical(total), 1), sym.high(count) / max(sym.high(total), 1)
        )
        if len(used) <= 1 and share <= 0.5 and (best is None or share < best[0]):
            kept = {atom: sym.index("kept", count)} if (atom := sym.as_atom(variable)) else {}
            best = share, _Rows(total, count, expr.moved_index(position, kept), dim), variable
    # Behind a branch, the position may be out of bounds.
    if best is None or any(part.op == "branch" for part in reader.parts):
        return None
    return best[1], best[2]


def _locate(x: Tensor, index: Index, rows: _Rows) -> tuple[_Rows, Index] | None:
    """The rows of `x` that a read at `index` of a probe needs, and the read's index among those."""
    row = sym.as_atom(rows.row)
    for dim, position in enumerate(index):
        inner = sym.by_index(position).get((row,), 0) if row else 0
        rest = position - inner * rows.row
        if inner == 0 or sym.low(inner) < 0 or row in sym.indices(rest):
            continue
        period = rows.total * inner
        outer = x.shape[dim] // period
        at_outer = rest // period
        at_inner = rest - at_outer * period
        within = sym.never_negative(at_inner) and sym.never_negative(inner - 1 - at_inner)
        if outer * period == x.shape[dim] and within:
            at = shapes.flatten((at_outer, rows.kept, at_inner), (outer, rows.count, inner))
            return replace(rows, dim=dim, outer=outer, inner=inner), _put(index, dim, at)
    return None


def _rows_of_map(x: Map, rows: _Rows, smaller: dict[Tensor, Tensor]) -> Tensor:
    def read(operand: Tensor, index: Index) -> Expr:
        found = _locate(operand, index, rows) if operand in smaller else None
        return smaller[operand].at(*found[1]) if found else operand.at(*index)

    return rows.build(x.shape, x.inlined(rows.probe(x.shape), read))


def _rows_of_primitive(x: Primitive, rows: _Rows, smaller: dict[Tensor, Tensor]) -> Tensor:
    def operand(position: int) -> Tensor:
        whole = x.operands[position]
        if not _is_followed(x, position, rows.dim):
            return whole
        if whole in smaller:
            return smaller[whole]
        return rows.build(whole.shape, whole.at(*rows.probe(whole.shape)))

    new = [operand(position) for position in range(len(x.operands))]
    if isinstance(x, Matmul):
        return Matmul(*new)
    if not isinstance(x, Attention):
        return x.with_operands(lambda _: new[0])
    causal = x.causal
    if causal is not None and rows.dim == x.rank - 2:
        causal += rows.position - rows.kept
    terms = tuple(new[3 : 3 + len(x.terms)])
    key_range = None if x.key_range is None else new[-1]
    return Attention(new[0], new[1], new[2], x.score, terms, causal, x.empty_row_value, key_range)


def _reading_rows(x: Map, smaller: dict[Tensor, Tensor]) -> Tensor:
    """A reader that is computed whole, with each cut moved to the smaller operand."""
    moved: dict[Expr, Expr] = {}
    for read in x.reads:
        if read.detail in smaller and (cut := _cut(x, read)):
            moved[read] = smaller[read.detail].at(*_put(read.sizes, cut[0].dim, cut[1]))
    body = expr.substitute(x.body, moved)
    return build(x.shape, lambda *_: body) if x.order is None else Map(x.shape, body, x.order)
