"""The instructions of a .pte that only handle numbers or pass tensors on, done in Python."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from etwgpu.runtime.methods.arguments import to_host

MOVE = "move"
ITEM = "aten._local_scalar_dense.default"
APPEND = "et_copy_index"


def _append(stack: Any, row: Any, index: int) -> Any:
    """`stack[:index]` and then `row`, with room to grow behind them."""
    row = to_host(row)
    room = None if index == 0 else stack.base
    if room is None or len(room) <= index:
        room = np.empty((2 * min(index, len(stack) if index else 0) + 1, *row.shape), row.dtype)
        room[:index] = stack if index else 0
    room[index] = row
    return room[: index + 1]


def _power(base: float, exponent: float) -> float:
    """In floats first, which raise where Python's own would take for ever or give a complex number."""
    rounded = math.pow(base, exponent)
    return base**exponent if isinstance(base, int) and isinstance(exponent, int) else rounded


_ARITHMETIC = ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "abs")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _ARITHMETIC + _COMPARISONS},
    "ceil": math.ceil,
    "floor": math.floor,
    "pow": _power,
    "_sym_sqrt": math.sqrt,
    "round": round,
    "trunc": math.trunc,
    "sym_float": float,
    "sym_int": int,
    "sym_max": max,
    "sym_min": min,
    "sym_not": operator.not_,
    "sym_ite": lambda condition, a, b: a if condition else b,
    "aten.sym_size.int": lambda x, dim: x.shape[dim],
    "aten.sym_numel.default": lambda x: math.prod(x.shape),
    ITEM: lambda x: to_host(x).item(),
    MOVE: lambda value: value,
    APPEND: _append,
}
