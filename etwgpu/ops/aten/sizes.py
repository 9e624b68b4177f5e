"""Arithmetic on sizes and other plain numbers, and the assertions that export makes about them.

Integers and bools are sizes, which the host works out. A float that varies is a 0-d tensor.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from etwgpu.errors import Unsupported
from etwgpu.ir import shapes, sym
from etwgpu.ir.promotion import BOOL, F32, kind
from etwgpu.ir.sym import Size, Sym
from etwgpu.ir.tensor import Tensor, full
from etwgpu.ops import registry
from etwgpu.ops.blocks.reduce import item
from etwgpu.ops.registry import lowers

# By name: what it does to sizes, and the op that does it to floats.
_OPERATORS: dict[str, tuple[Callable[..., Size] | None, str | None]] = {
    "add": (operator.add, "aten.add.Tensor"),
    "sub": (operator.sub, "aten.sub.Tensor"),
    "mul": (operator.mul, "aten.mul.Tensor"),
    "neg": (operator.neg, "aten.neg.default"),
    "abs": (lambda a: sym.max(a, -a), "aten.abs.default"),
    "pow": (lambda a, b: sym.product([a] * range(65)[b]), "aten.pow.Tensor_Tensor"),
    "sym_max": (sym.max, "aten.maximum.default"),
    "sym_min": (sym.min, "aten.minimum.default"),
    "truediv": (None, "aten.div.Tensor"),
    "sym_float": (None, "aten.clone.default"),
    "_sym_sqrt": (None, "aten.sqrt.default"),
    "floordiv": (sym.floordiv, None),
    "mod": (sym.mod, None),
    "eq": (sym.eq, None),
    "ne": (lambda a, b: 1 - sym.eq(a, b), None),
    **{name: (getattr(operator, name), None) for name in ("lt", "le", "gt", "ge", "and_", "or_")},
    "sym_not": (lambda a: 1 - a, None),
    "sym_ite": (sym.where, None),
    "sym_sum": (lambda *terms: sym.total(terms), None),
    **dict.fromkeys(("sym_int", "trunc", "floor", "ceil", "round"), (lambda a: a, None)),
}


def _operate(name: str, *operands: Any) -> Any:
    on_sizes, on_floats = _OPERATORS[name]
    values = registry.flat(operands)
    if on_sizes and all(isinstance(value, int | Sym) for value in values):
        return on_sizes(*values)
    if on_floats is None:
        raise Unsupported("a size or a condition that follows from floats needs the host's float64")
    floats = [value if isinstance(value, Tensor) else full((), value, F32) for value in values]
    return registry.LOWERINGS[on_floats](*floats)


for _name in _OPERATORS:
    lowers(_name)(partial(_operate, _name))


@lowers("aten.sym_size.int")
def size(x: Tensor, dim: int) -> Size:
    return x.shape[dim]


@lowers("aten.sym_numel.default")
def numel(x: Tensor) -> Size:
    return x.numel


@lowers("aten.sym_stride.int")
def stride(x: Tensor, dim: int) -> Size:
    """Limit: as in ExecuTorch, that of a contiguous tensor."""
    return sym.product(x.shape[x.axis(dim) + 1 :])


@lowers("aten.sym_storage_offset.default")
def storage_offset(x: Tensor) -> Size:
    return 0


@lowers("aten._local_scalar_dense.default")
def scalar(x: Tensor) -> Tensor | Size:
    if kind(x.dtype) > 1:
        return x.reshape().widen()
    return item(x, 0, 1) if x.dtype is BOOL else item(x)


@lowers("aten._assert_scalar.default")
def assert_scalar(condition: Size, message: str) -> tuple[()]:
    shapes.require(condition, message.replace("{", "(").replace("}", ")"))
    return ()


@lowers("aten.sym_constrain_range.default", "aten.sym_constrain_range_for_size.default")
def constrain(value: Size, *, min: int | None = None, max: int | None = None) -> tuple[()]:
    low, high = (-math.inf if min is None else min), (math.inf if max is None else max)
    fits = (min is None or value >= min) * (max is None or value <= max)
    shapes.require(fits, f"a number is {{}}, but must be from {low} to {high}", value)
    return ()


@lowers("aten._assert_tensor_metadata.default")
def assert_metadata(*_: Any, **__: Any) -> tuple[()]:
    return ()
