"""Whether arguments have the types that a lowering declares. This tells a refusal from a bug."""

import collections.abc
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etwgpu.ir.expr import Expr, Number
from etwgpu.ir.tensor import Tensor


def mismatch(lowering: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """What is wrong with the arguments, if anything."""
    signature = inspect.signature(lowering, eval_str=True)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        return f"these arguments do not fit the op ({error})"
    for name, value in given.items():
        parameter = signature.parameters[name]
        values = value if parameter.kind is parameter.VAR_POSITIONAL else [value]
        if parameter.kind is not parameter.VAR_KEYWORD and not all(
            _fits(v, parameter.annotation) for v in values
        ):
            return f"the op does not take {value!r} as its argument {name}"
    return None


def _fits(value: Any, annotation: Any) -> bool:
    origin = typing.get_origin(annotation)
    parts = typing.get_args(annotation)
    if annotation in (Any, inspect.Parameter.empty):
        return True
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, part) for part in parts)
    if origin in (list, collections.abc.Sequence):
        return isinstance(value, list | tuple) and all(_fits(item, parts[0]) for item in value)
    if annotation is Expr:
        # The operand of a formula.
        return isinstance(value, Tensor) or _fits(value, Number)
    if annotation is float:
        return isinstance(value, int | float)
    return value is None if annotation is None else isinstance(value, origin or annotation)
