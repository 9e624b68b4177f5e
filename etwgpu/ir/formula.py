"""What a tensor computes, as one expression. Rewrites match this, and not the ops that wrote it."""

import operator
from collections.abc import Callable
from functools import cache

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.promotion import BOOL, I32, I64, kind
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Map, Tensor, build, variables

# How many Maps are searched for one whose elements follow from their index alone.
MAX_DEPTH = 16


def only_moves(tensor: Tensor) -> bool:
    """Whether each element is one of another tensor, at an index that does not depend on data."""
    return isinstance(tensor, Map) and tensor.order is None and tensor.parts == tensor.reads == [tensor.body]


def is_generated(tensor: Tensor, depth: int = MAX_DEPTH) -> bool:
    """Whether its elements follow from their index and the sizes alone."""
    if not isinstance(tensor, Map) or depth == 0:
        return False
    return all(is_generated(operand, depth - 1) for operand in tensor.operands)


def expand(value: Expr, through: Callable[[Tensor], bool] = only_moves) -> Expr:
    """`value`, with the Maps that `through` accepts replaced by their own formulas."""

    @cache
    def read(tensor: Tensor, index: Index) -> Expr:
        if isinstance(tensor, Map) and through(tensor):
            return tensor.inlined(index, read)
        return tensor.at(*index)

    return expr.rewrite(value, {}, read)


def of(tensor: Tensor, through: Callable[[Tensor], bool] = only_moves) -> Expr:
    """The element of `tensor` at `variables(tensor.shape)`."""
    return expand(tensor.at(*variables(tensor.shape)), through)


def dims_used(value: Expr | Size, shape: Index) -> set[int]:
    """The dimensions of `shape` on whose variables `value` depends, through gathered indices too."""
    root = value if isinstance(value, Expr) else expr.of(value, I32)
    used = {atom for part in expr.walk(root) for size in part.sizes for atom in sym.indices(size)}
    return {dim for dim, variable in enumerate(variables(shape)) if sym.as_atom(variable) in used}


def smallest(value: Expr, shape: Index) -> Tensor:
    """The smallest tensor that broadcasts to `value` over `shape`."""
    used = dims_used(value, shape)
    return build([size if dim in used else 1 for dim, size in enumerate(shape)], lambda *_: value)


def unrounded(value: Expr) -> Expr:
    """`value` before any conversions from one float type to another."""
    while value.op == "cast" and kind(value.dtype) == kind(value.args[0].dtype) == 2:
        value = value.args[0]
    return value


def keeps_order(read: Expr, shape: Index) -> bool:
    """Whether `read`, over the variables of `shape`, visits every element of its tensor in their order."""
    source: Tensor = read.detail
    if source.numel != sym.product(shape):
        return False
    return shapes.flatten(read.sizes, source.shape) == shapes.flatten(variables(shape), shape)


def negated(condition: Size) -> Size:
    atom = sym.as_atom(condition)
    return atom.args[0] <= 0 if atom and atom.op == "positive" else 1 - condition


_ON_SIZES: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "lt": operator.lt,
    "le": operator.le,
    "eq": sym.eq,
}
_ON_CONDITIONS: dict[str, Callable[..., Size]] = {"and": operator.mul, "or": operator.or_, "not": negated}


def as_size(value: Expr) -> Size | None:
    """An integer or a condition as index arithmetic, if it reads no tensor."""
    if value.dtype not in (BOOL, I32, I64):
        return None
    if value.op == "const":
        return int(value.detail)
    if value.op == "size":
        return value.sizes[0]
    args = [size for size in map(as_size, value.args) if size is not None]
    if not args or len(args) < len(value.args):
        return None
    if value.op in ("select", "branch"):
        return args[0] if value.dtype is BOOL and args[1:] == [1, 0] else sym.where(*args)
    if value.op == "cast":
        return args[0] if value.dtype.itemsize > value.args[0].dtype.itemsize else None
    operations = _ON_CONDITIONS if value.args[0].dtype is BOOL else _ON_SIZES
    return operations[value.op](*args) * 1 if value.op in operations else None
