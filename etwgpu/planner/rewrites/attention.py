"""Finds `softmax(f(q @ k.T)) @ v` in a product's formula, and makes it one `Attention`.

That is what export decomposes attention into, and what models write by hand. `f` may be any formula of
one score at a time: a scale, masks, a position bias, a soft cap.
"""

import math
from collections.abc import Iterator
from functools import cache

from etwgpu.ir import expr, formula, shapes
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.formula import unrounded
from etwgpu.ir.primitives import DOT, Attention, Matmul, Reduce
from etwgpu.ir.promotion import F32
from etwgpu.ir.rewrite import rewrite
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Map, Tensor, bind, build, variables
from etwgpu.ir.tensor_graph import TensorGraph
from etwgpu.ops.blocks.attend import heads_fit

# How many tensors may lie between the two products.
MAX_STEPS = 48


class _Mismatch(Exception):
    """The formula is not that of attention."""


def recover_attention(graph: TensorGraph) -> TensorGraph:
    return rewrite(graph, _recover)


def _recover(product: Tensor) -> Tensor | None:
    if not isinstance(product, Matmul) or product.dtype is not F32 or not heads_fit(product.shape[-1]):
        return None
    behind = list(_behind(product.a))
    row_sums = [x for x in behind if _sums_exponentials(x) and x.operands[0].numel == product.a.numel]
    dots = [x for x in behind if isinstance(x, Matmul) and x.dtype is F32 and heads_fit(x.a.shape[-1])]
    for row_sum in row_sums:
        for dot in dots:
            try:
                return _Match(product, row_sum, dot, behind).attention().reshape(*product.shape)
            except _Mismatch:
                continue
    return None


def _behind(weights: Tensor) -> Iterator[Tensor]:
    """What `weights` is made of, nearest first, as far as it has an element for each score or row."""
    counts = (weights.numel, weights.numel // weights.shape[-1])
    found = [weights]
    for tensor in found:
        yield tensor
        if isinstance(tensor, Map | Reduce) and len(found) < MAX_STEPS:
            found += [x for x in tensor.operands if x not in found and x.numel in counts]


def _reduces_rows(tensor: Tensor, op: str) -> bool:
    return isinstance(tensor, Reduce) and tensor.op == op and tensor.dims == (tensor.rank - 1,)


def _sums_exponentials(tensor: Tensor) -> bool:
    """A quick test, which spares most products a look at their formula."""
    if not _reduces_rows(tensor, "add"):
        return False
    (source,) = tensor.operands
    while isinstance(source, Map) and unrounded(source.body).op == "read":
        source = unrounded(source.body).detail
    return isinstance(source, Map) and unrounded(source.body).op == "exp"


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


class _Match:
    """Reads `product` as attention. All formulas are over the softmax's `[*batch, query, key]`."""

    def __init__(self, product: Matmul, row_sum: Tensor, dot: Matmul, behind: list[Tensor]) -> None:
        self.product = product
        self.row_sum = row_sum
        self.dot = dot
        self.shape = row_sum.operands[0].shape
        self.terms: dict[Tensor, Expr] = {}
        self.dot_index: Index | None = None

        @cache
        def follows_dot(tensor: Tensor) -> bool:
            return tensor is dot or (tensor in behind and any(map(follows_dot, tensor.operands)))

        self.follows_dot = follows_dot

    def attention(self) -> Attention:
        product = self.product
        shape = self.shape
        _require(len(shape) >= 2 and shape[-1] == product.a.shape[-1])
        at = shapes.reindex(variables(shape), shape, product.a.shape)
        scores, empty_row_value = self._softmax(self._expanded(product.a.at(*at)))
        score = self._score(scores)
        _require(self.dot_index)
        *dot_batch, row, column = self.dot_index or ()

        q, q_scale = _unscaled(self._operand(self.dot.a, (*dot_batch, row, None), per_key=False))
        k, k_scale = _unscaled(self._operand(self.dot.b, (*dot_batch, None, column), per_key=True))
        v = self._operand(product.b, (*at[:-2], at[-1], None), per_key=True)
        score = expr.substitute(score, {DOT: DOT * (q_scale * k_scale)})
        return Attention(q.widen(), k.widen(), v.widen(), score, tuple(self.terms), None, empty_row_value)

    def _expanded(self, value: Expr) -> Expr:
        return formula.expand(value, lambda x: formula.only_moves(x) or self.follows_dot(x))

    def _row_formula(self, value: Expr, op: str) -> Expr:
        """The formula of which `value` is the `op` along the keys."""
        value = unrounded(value)
        _require(value.op == "read" and _reduces_rows(value.detail, op))
        source = value.detail.source
        _require(source.shape == self.shape and value.sizes == variables(value.detail.shape))
        return self._expanded(source.at(*variables(self.shape)))

    def _softmax(self, weights: Expr) -> tuple[Expr, float]:
        """The scores of which `weights` is the softmax, and its value where they are all -inf."""
        weights = unrounded(weights)
        is_empty = None
        if weights.op == "select" and weights.args[1].op == "const" and weights.args[1].detail == 0:
            is_empty = weights.args[0]
            weights = unrounded(weights.args[2])
        _require(weights.op in ("div", "quotient"))
        exponential, row_sum = map(unrounded, weights.args)
        _require(exponential.op == "exp" and row_sum.detail is self.row_sum)
        _require(unrounded(self._row_formula(row_sum, "add")) is exponential)
        shifted = unrounded(exponential.args[0])
        _require(shifted.op == "sub")
        scores, row_max = shifted.args
        _require(self._row_formula(row_max, "max") is scores)
        if is_empty is None:
            return scores, math.nan
        hidden = scores.eq(-math.inf)
        if is_empty.op == "not":
            _require(self._row_formula(is_empty.args[0], "max") is ~hidden)
        elif is_empty is not row_max.eq(-math.inf):
            _require(self._row_formula(is_empty, "min") is hidden)
        return scores, 0.0

    def _score(self, scores: Expr) -> Expr:
        """`scores` as a formula of `DOT`. Each largest part that does not follow from it becomes a term."""

        @cache
        def visit(node: Expr) -> Expr:
            if node.op == "const":
                return node
            if not any(part.op == "read" and self.follows_dot(part.detail) for part in expr.walk(node)):
                term = formula.smallest(node, self.shape).expand(*self.shape)
                return self.terms.setdefault(term, expr.parameter(len(self.terms) + 1, node.dtype))
            if node.op == "read":
                _require(node.detail is self.dot and self.dot_index in (None, node.sizes))
                self.dot_index = node.sizes
                return DOT
            # Behind a branch, the read of the product may be out of bounds.
            _require(node.op != "branch" and not node.sizes)
            return expr.make(node.op, node.dtype, tuple(map(visit, node.args)), detail=node.detail)

        return visit(scores)

    def _operand(self, x: Tensor, index: tuple[Size | None, ...], per_key: bool) -> Tensor:
        """`x[index]` as `[*batch, query or key, head]`, where None in `index` stands for the head."""
        *batch, queries, keys = self.shape
        other = len(batch) if per_key else len(batch) + 1
        _require(all(other not in formula.dims_used(i, self.shape) for i in index if i is not None))

        def element(*at: Size) -> Expr:
            *outer, position, head = at
            moved = bind(self.shape, (*outer, 0, position) if per_key else (*outer, position, 0))
            return x.at(*(head if i is None else expr.moved_index(i, moved) for i in index))

        return build((*batch, keys if per_key else queries, x.shape[index.index(None)]), element)


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """`x` without a constant factor, and that factor. Scaling the scores spares a copy of all the keys."""

    def scales(value: Expr) -> bool:
        is_product = value.op in ("mul", "quotient") and value.dtype is F32 and value.args[1].op == "const"
        return is_product and 1e-6 < abs(value.args[1].detail) < 1e6

    def through(tensor: Tensor) -> bool:
        is_scaling = isinstance(tensor, Map) and scales(tensor.body) and tensor.body.args[0].op == "read"
        return is_scaling or formula.only_moves(tensor)

    value = formula.of(x, through)
    factor = 1.0
    while scales(value):
        factor *= value.args[1].detail if value.op == "mul" else 1 / value.args[1].detail
        value = value.args[0]
    return build(x.shape, lambda *_: value), factor
