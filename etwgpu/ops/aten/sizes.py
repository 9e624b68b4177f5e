"""Arithmetic on sizes and other plain numbers, and the assertions that export makes about them.

Integers and bools are sizes, which the host works out. A float that varies is a 0-d tensor, and if it
follows from sizes alone, the host works it out too.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from etwgpu.errors import Unsupported
from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import BOOL, F32, I32, kind
from etwgpu.ir.sym import Size, Sym
from etwgpu.ir.tensor import Scalar, Tensor, full
from etwgpu.ops import registry
from etwgpu.ops.blocks.reduce import item
from etwgpu.ops.registry import lowers

MAX_EXPONENT = 64
MAX_WORDS = 1024


class Real(Scalar):
    """A float that a formula of `real` makes of some sizes."""

    def __init__(self, formula: str, args: tuple[Size, ...], value: Expr) -> None:
        super().__init__(value)
        self.formula = formula
        self.args = args


class _Operator(NamedTuple):
    on_sizes: Callable[..., Size] | None
    # Its words in a formula of `real`.
    on_host: str | None = None
    # The op that does it to floats from tensor data. Without one, its result is no float.
    on_gpu: str | None = None


def _power(base: Size, exponent: Size) -> Size:
    if not isinstance(exponent, int) or not 0 <= exponent <= MAX_EXPONENT:
        raise Unsupported(f"the exponent of a size must be a fixed number from 0 to {MAX_EXPONENT}")
    return sym.product([base] * exponent)


def _unchanged(size: Size) -> Size:
    return size


_OPERATORS = {
    "add": _Operator(operator.add, "add", "aten.add.Tensor"),
    "sub": _Operator(operator.sub, "sub", "aten.sub.Tensor"),
    "mul": _Operator(operator.mul, "mul", "aten.mul.Tensor"),
    "neg": _Operator(operator.neg, "neg", "aten.neg.default"),
    "abs": _Operator(lambda a: sym.max(a, -a), "abs", "aten.abs.default"),
    "pow": _Operator(_power, "pow", "aten.pow.Tensor_Tensor"),
    "sym_max": _Operator(sym.max, "max", "aten.maximum.default"),
    "sym_min": _Operator(sym.min, "min", "aten.minimum.default"),
    "truediv": _Operator(None, "div", "aten.div.Tensor"),
    "sym_float": _Operator(None, "", "aten.clone.default"),
    "_sym_sqrt": _Operator(None, "sqrt", "aten.sqrt.default"),
    "floordiv": _Operator(sym.floordiv),
    "mod": _Operator(sym.mod),
    "eq": _Operator(sym.eq, "eq"),
    "ne": _Operator(lambda a, b: 1 - sym.eq(a, b), "eq 0 eq"),
    "lt": _Operator(operator.lt, "lt"),
    "le": _Operator(operator.le, "le"),
    "gt": _Operator(operator.gt, "le 0 eq"),
    "ge": _Operator(operator.ge, "lt 0 eq"),
    "and_": _Operator(operator.and_),
    "or_": _Operator(operator.or_),
    "sym_not": _Operator(lambda a: 1 - a),
    "sym_ite": _Operator(sym.where),
    "sym_sum": _Operator(lambda *terms: sym.total(terms)),
    "sym_int": _Operator(_unchanged, "trunc"),
    "trunc": _Operator(_unchanged, "trunc"),
    "floor": _Operator(_unchanged, "floor"),
    "ceil": _Operator(_unchanged, "ceil"),
    "round": _Operator(_unchanged, "round"),
}


def _operate(name: str, *operands: Any) -> Tensor | Size:
    on_sizes, on_host, on_gpu = _OPERATORS[name]
    values = registry.flat(operands)
    if name == "round" and len(values) > 1:
        raise Unsupported("a number cannot be rounded to digits")
    if name in ("floordiv", "mod", "truediv") and isinstance(values[-1], int | Sym):
        shapes.require(1 - sym.eq(values[-1], 0), "a number is divided by zero")
    negative_power = name == "pow" and isinstance(values[-1], int) and values[-1] < 0
    if on_sizes and all(isinstance(value, int | Sym) for value in values) and not negative_power:
        return on_sizes(*values)
    if on_host is None or not all(isinstance(value, int | float | Sym | Real) for value in values):
        return Scalar(_on_gpu(on_gpu, values).at())
    formula, args = _formula(values, on_host)
    if on_gpu is None:
        return sym.through_floats(formula, *args)
    if any(atom.source is not None for arg in args for atom in sym.symbols(arg)):
        # The sizes are still on the GPU, so using them there saves the read-back.
        return Real(formula, args, _on_gpu(on_gpu, values).at())
    bits = sym.through_floats(f"{formula} bits", *args)
    return Real(formula, args, expr.of(bits, I32).bitcast(F32))


def _formula(values: list[Any], operation: str) -> tuple[str, tuple[Size, ...]]:
    args: dict[Size, int] = {}

    def argument(size: Size) -> str:
        return f"${args.setdefault(size, len(args))}"

    words: list[str] = []
    for value in values:
        if isinstance(value, Real):
            own = value.formula.split()
            words += [argument(value.args[int(word[1:])]) if word[0] == "$" else word for word in own]
        elif isinstance(value, Sym):
            words.append(argument(value))
        elif math.isfinite(value):
            words.append(repr(float(value)))
        else:
            raise Unsupported(f"a size cannot follow from {value}")
    if len(words) > MAX_WORDS:
        raise Unsupported("a size expression is too large")
    return " ".join([*words, *operation.split()]), tuple(args)


def _on_gpu(op: str | None, values: list[Any]) -> Tensor:
    if op is None:
        raise Unsupported("a size or a condition that follows from float data needs the host's float64")
    floats = [value if isinstance(value, Tensor) else full((), value, F32) for value in values]
    result: Tensor = registry.LOWERINGS[op](*floats)
    return result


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
        return Scalar(x.reshape().widen().at())
    return item(x, 0, 1) if x.dtype is BOOL else item(x)


@lowers("aten._assert_scalar.default")
def assert_scalar(condition: Size, message: str) -> tuple[()]:
    shapes.require(condition, message.replace("{", "(").replace("}", ")"))
    return ()


@lowers("aten.sym_constrain_range.default", "aten.sym_constrain_range_for_size.default")
def constrain(value: Size, *, min: int | None = None, max: int | None = None) -> tuple[()]:
    low = -math.inf if min is None else min
    high = math.inf if max is None else max
    fits = (min is None or value >= min) * (max is None or value <= max)
    shapes.require(fits, f"a number is {{}}, but must be from {low} to {high}", value)
    return ()


@lowers("aten._assert_tensor_metadata.default")
def assert_metadata(*_: Any, **__: Any) -> tuple[()]:
    return ()
