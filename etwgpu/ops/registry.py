"""The one table of ops: a name maps to the function that says what the op means."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from etwgpu.errors import FormatError, Unsupported
from etwgpu.ir import expr
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Number
from etwgpu.ir.promotion import floating, widened
from etwgpu.ir.tensor import Scalar, Tensor, pointwise, promoted
from etwgpu.ops.annotations import mismatch

F = TypeVar("F", bound=Callable[..., Any])

LOWERINGS: dict[str, Callable[..., Any]] = {}
# Ops that export should not decompose, because their lowering is faster or more exact.
KEEP_WHOLE: set[str] = set()
# The ops that users have defined.
CUSTOM: set[str] = set()

_PLACEMENT = ("layout", "device", "pin_memory", "memory_format", "non_blocking", "dim_order")
_REFUSED = {DType.float64: "WebGPU has no float64", DType.complex128: "WebGPU has no float64"}


def lowers(*names: str, whole: bool = False) -> Callable[[F], F]:
    """Registers a lowering, which takes ATen's arguments and returns tensors or sizes.

    The first line of its docstring, if it starts with "Limit:", appears in the op table.
    """

    def register(lowering: F) -> F:
        for name in names:
            if name in LOWERINGS:
                raise ValueError(f"{name} has two lowerings")
            LOWERINGS[name] = lowering
        KEEP_WHOLE.update(names if whole else ())
        return lowering

    return register


class LoweringFailed(FormatError):
    """A lowering raised something other than a refusal, on arguments of the types that it takes."""


class Formula:
    """A function of one element of each operand. Calling it applies it to expressions.

    The parameters annotated as `Expr` are the operands. In `lowering` they arrive broadcast, promoted
    as in eager (integers to float32 if `floats`), and widened; the formula's value is rounded back
    once, or converted to `result`.
    """

    def __init__(self, function: Callable[..., Expr], floats: bool, result: DType | None) -> None:
        self.function = function
        self.floats = floats
        self.result = result
        self.signature = inspect.signature(function)
        self.operands = [name for name, p in self.signature.parameters.items() if "Expr" in str(p.annotation)]

    def __call__(self, *args: Any, **kwargs: Any) -> Expr:
        return self.function(*args, **kwargs)

    def lowering(self, *args: Any, **kwargs: Any) -> Tensor:
        given = self.signature.bind(*args, **kwargs).arguments
        present = {name: given[name] for name in self.operands if given.get(name) is not None}
        dtype = promoted(*present.values())
        dtype = floating(dtype) if self.floats else dtype

        def element(*values: Expr | Number) -> Expr:
            # Like eager, a half-precision op keeps a plain number at full precision.
            typed = (
                x.to(dtype) if isinstance(x, Expr) and not isinstance(operand, Scalar) else x
                for x, operand in zip(values, present.values(), strict=True)
            )
            wide = (expr.of(x, widened(dtype)) for x in typed)
            return expr.of(self(**{**given, **dict(zip(present, wide, strict=True))}), self.result or dtype)

        return pointwise(element, *present.values())


def elementwise(
    *names: str, floats: bool = False, result: DType | None = None, whole: bool = False
) -> Callable[[Callable[..., Expr]], Formula]:
    """Registers a `Formula`."""

    def register(function: Callable[..., Expr]) -> Formula:
        formula = Formula(function, floats, result)
        lowers(*names, whole=whole)(formula.lowering)
        return formula

    return register


def flat(values: Any) -> list[Any]:
    """The leaves of nested lists and tuples."""
    return (
        [leaf for value in values for leaf in flat(value)] if isinstance(values, list | tuple) else [values]
    )


def call(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The results of `op`, lists flattened. Raises `Unsupported` if its lowering does not take them."""
    if op not in LOWERINGS:
        raise Unsupported("there is no GPU lowering of this op")
    kwargs = {name: value for name, value in kwargs.items() if name not in _PLACEMENT}
    _refuse_types([args, list(kwargs.values())])
    try:
        results = flat(LOWERINGS[op](*args, **kwargs))
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        formula = getattr(LOWERINGS[op], "__self__", None)
        if reason := mismatch(formula.function if formula else LOWERINGS[op], args, kwargs):
            raise Unsupported(reason) from error
        raise LoweringFailed(
            f"the lowering of {op} failed ({type(error).__name__}: {error}). "
            "Either the graph is damaged, or this is a bug in etwgpu"
        ) from error
    _refuse_types(results)
    return results


def _refuse_types(values: Any) -> None:
    for value in flat(values):
        dtype = value.dtype if isinstance(value, Tensor) else value
        if isinstance(dtype, DType) and dtype in _REFUSED:
            raise Unsupported(_REFUSED[dtype])
