"""Tells each attention which keys its mask hides, so that it does not read them."""

import math
import operator
from collections.abc import Callable

from etwgpu.ir import expr, formula, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import DOT, Attention
from etwgpu.ir.promotion import BOOL, F32, I32
from etwgpu.ir.rewrite import rewrite
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, build, variables, where
from etwgpu.ir.tensor_graph import TensorGraph
from etwgpu.ops.blocks.reduce import reduce

MANY_KEYS = 256
# A key with a bias this low gets no weight, unless all are so low.
HIDDEN = -1e30

_ON_NUMBERS: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq")},
    "not": operator.not_,
    "and": operator.and_,
    "or": operator.or_,
    "cast": lambda x: x,
    "select": lambda test, a, b: a if test else b,
}


def skip_hidden_keys(graph: TensorGraph) -> TensorGraph:
    return rewrite(graph, _skip)


def _skip(x: Tensor) -> Tensor | None:
    if not isinstance(x, Attention) or not x.terms or x.key_range is not None:
        return None
    if (unmasked := _without_even_mask(x)) is not None:
        return unmasked
    causal = _as_causal(x)
    return _with_key_range(x) if causal is None else causal


def _scores_shape(x: Attention) -> Index:
    return (*x.shape[:-1], x.k.shape[-2])


def _has_dot(node: Expr) -> bool:
    return DOT in expr.walk(node)


def _keeps_dot_small(node: Expr) -> bool:
    if node.op in ("mul", "quotient"):
        return node.args[1].op == "const"
    if node.op == "select":
        return not _has_dot(node.args[0])
    return node is DOT or node.op in ("add", "sub", "cast", "tanh")


def _bias(score: Expr) -> Expr | None:
    """The score of a zero product, if no ordinary product can lift one that is below `HIDDEN`."""
    if not all(_keeps_dot_small(part) for part in expr.walk(score) if _has_dot(part)):
        return None
    bias = _without_dot(score)
    return expr.const(0, F32) if bias is None else bias


def _without_dot(node: Expr) -> Expr | None:
    """None stands for zero."""
    if not _has_dot(node):
        return node
    args = [_without_dot(arg) for arg in node.args]
    if node is DOT or (node.op in ("mul", "quotient", "cast", "tanh") and args[0] is None):
        return None
    if node.op == "add" and None in args:
        return args[1] if args[0] is None else args[0]
    given = (expr.const(0, old.dtype) if new is None else new for new, old in zip(args, node.args))
    return expr.make(node.op, node.dtype, tuple(given), detail=node.detail)


def _with_key_range(x: Attention) -> Attention | None:
    """Finding the visible keys takes a pass over the mask, which pays if many heads share it."""
    shape = _scores_shape(x)
    *_, queries, keys = shape
    against_cache = keys != queries and sym.low(queries) == 1
    bias = _bias(x.score)
    if bias is None or not (sym.typical(keys) >= MANY_KEYS or against_cache):
        return None
    mask = formula.smallest(expr.applied(bias, [DOT, *map(formula.of, x.terms)]), shape)
    if mask.shape[-1] != keys or mask.numel == sym.product(shape):
        return None

    def distance(*index: Size) -> Expr:
        """How far a visible key is from the front or from the back."""
        *row, end, key = index
        hidden = mask.at(*row, key) < HIDDEN
        return expr.select(hidden, 2**31 - 1, expr.of(sym.where(end, keys - 1 - key, key), I32))

    least = reduce("min", build((*mask.shape[:-1], 2, keys), distance), [-1]).without(-1)
    # A row with no visible key leaves none out.
    key_range = where(least < keys, least, 0).materialized().expand(*shape[:-1], 2)
    return Attention(x.q, x.k, x.v, x.score, x.terms, x.causal, x.empty_row_value, key_range)


def _without_even_mask(x: Attention) -> Attention | None:
    """A mask that is the same number everywhere, as transformers makes for a call that has none."""
    if len(x.terms) != 1 or not formula.is_generated(x.terms[0]):
        return None
    mask = formula.of(x.terms[0], formula.is_generated)
    if (number := _number(mask)) is None:
        return None
    score = x.score_of(DOT, [expr.const(number, mask.dtype)])
    return Attention(x.q, x.k, x.v, score, (), x.causal, x.empty_row_value)


def _as_causal(x: Attention) -> Attention | None:
    """A mask that is made from the indices, and hides just the keys past a diagonal."""
    bias = _bias(x.score)
    if x.causal is not None or len(x.terms) != 1 or bias is None or not formula.is_generated(x.terms[0]):
        return None
    mask = formula.of(x.terms[0], formula.is_generated)
    found = _only_condition(mask)
    if found is None:
        return None
    *_, query, key = variables(_scores_shape(x))
    test, condition = found
    for holds, visible in ((True, condition), (False, formula.negated(condition))):
        atom = sym.as_atom(visible)
        if atom is None or atom.op != "positive" or sym.indices(diagonal := atom.args[0] - 1 - query + key):
            continue
        shown, hidden = (expr.substitute(mask, {test: expr.const(b, BOOL)}) for b in (holds, not holds))
        shown_term = _number(shown)
        shown_bias, hidden_bias = (_number(expr.applied(bias, [DOT, term])) for term in (shown, hidden))
        if shown_term is None or shown_bias != 0 or hidden_bias is None:
            return None
        if hidden_bias == -math.inf or (hidden_bias < HIDDEN and sym.low(diagonal) >= 0):
            score = x.score_of(DOT, [expr.const(shown_term, mask.dtype)])
            return Attention(x.q, x.k, x.v, score, (), diagonal, x.empty_row_value)
    return None


def _only_condition(mask: Expr) -> tuple[Expr, Size] | None:
    """The one test of the indices in a formula."""
    found: dict[Expr, Size] = {}
    stack = [mask]
    while stack:
        node = stack.pop()
        size = formula.as_size(node) if node.dtype is BOOL else None
        if size is None:
            stack += node.args
        elif sym.indices(size):
            found[node] = size
    return next(iter(found.items())) if len(found) == 1 else None


def _number(value: Expr) -> float | None:
    """The value of simple arithmetic on constants."""
    if value.op == "const":
        return float(value.detail) if value.dtype is F32 else value.detail
    if value.dtype is BOOL and isinstance(known := formula.as_size(value), int):
        return known
    args = [_number(arg) for arg in value.args]
    if value.op not in _ON_NUMBERS or None in args or (value.op == "not" and value.dtype is not BOOL):
        return None
    result: float = expr.const(_ON_NUMBERS[value.op](*args), value.dtype).detail
    return result
