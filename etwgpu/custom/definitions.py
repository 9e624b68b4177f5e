"""Turns a user's definition into a lowering."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from etwgpu import ops
from etwgpu.errors import Error, ExportError, Unsupported
from etwgpu.ir import shapes
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import UserCode, UserKernel
from etwgpu.ir.promotion import kind, widened
from etwgpu.ir.sym import Size, Sym
from etwgpu.ir.tensor import Tensor, pointwise, promoted
from etwgpu.ops import registry

F = TypeVar("F", bound=Callable[..., Any])

MAX_THREADS = 256


class Result(NamedTuple):
    """What a kernel makes. Its body runs at each point of `grid`, by default for each element.

    `dtype` is that of an argument, or one of torch's, or a name such as "float32".
    """

    shape: Sequence[Size]
    dtype: Any
    grid: Sequence[Size] | None = None


def formula(op: str) -> Callable[[F], F]:
    """Defines the op `library::name` by a function of one element of each tensor. It fuses like any other.

    The function takes the op's arguments. Tensors are broadcast and promoted as for torch's arithmetic.
    """
    name = _name_in_files(op)

    def define(function: F) -> F:
        def lowering(*args: Any, **kwargs: Any) -> Tensor:
            call = _bound(name, function, args, kwargs)
            tensors = {key: value for key, value in call.arguments.items() if isinstance(value, Tensor)}
            if not tensors:
                raise Unsupported("a formula needs a tensor among its arguments")
            dtype = promoted(*tensors.values())

            def element(*values: Expr) -> Expr:
                call.arguments.update(zip(tensors, (x.to(dtype).to(widened(dtype)) for x in values)))
                value = _called(name, function, call)
                if not isinstance(value, Expr):
                    raise ExportError(f"The formula of {name} gave {value!r}, which is no element.")
                return value.to(dtype) if kind(value.dtype) == kind(dtype) else value

            return pointwise(element, *tensors.values())

        _register(name, lowering)
        return function

    return define


def kernel(op: str, body: str, *, header: str = "", threads: int = 1) -> Callable[[F], F]:
    """Defines the op `library::name` by WGSL. The function takes the op's arguments, and gives a `Result`.

    Args:
        body: Statements. They see `index`, their point of the grid, and each number by its name. A tensor
            `x` is read by `x_at(i, j)`, and has `x_shape`. `store(i, j, value)` writes the result, which
            starts as zeros.
        header: Functions, constants and workgroup variables for the body.
        threads: Above 1, each point has a workgroup of so many threads, which `thread` tells apart.
    """
    name = _name_in_files(op)
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise ExportError(f"threads is {threads!r}, but must be from 1 to {MAX_THREADS}.")
    code = UserCode(name, body, header, threads)

    def define(function: F) -> F:
        def lowering(*args: Any, **kwargs: Any) -> Tensor:
            call = _bound(name, function, args, kwargs)
            result = _called(name, function, call)
            if not isinstance(result, Result):
                raise ExportError(f"The function of {name} gave {result!r}, but must give a Result.")
            dtype = str(result.dtype).removeprefix("torch.")
            if dtype not in DType.__members__:
                raise ExportError(f"The function of {name} gave the unknown dtype {result.dtype!r}.")
            shape = tuple(result.shape)
            grid = shape if result.grid is None else tuple(result.grid)
            for size in (*shape, *grid):
                shapes.require(size >= 0, "a size is {}, which is negative", size)
            given = (
                pair for pair in call.arguments.items() if isinstance(pair[1], Tensor | int | float | Sym)
            )
            return UserKernel(code, shape, DType[dtype], grid, tuple(given))

        _register(name, lowering)
        return function

    return define


def _name_in_files(op: str) -> str:
    found = re.fullmatch(r"(\w+)::(\w+)(?:\.(\w+))?", op, re.ASCII) if isinstance(op, str) else None
    if not found:
        raise ExportError(f"{op!r} is no name of an op. Write it as torch does, like 'mylib::softcap'.")
    name = ".".join(found.groups("default"))
    if name in ops.names() - ops.CUSTOM:
        raise ExportError(f"{op} is one of etwgpu's own ops. Give yours another name.")
    return name


def _register(name: str, lowering: Callable[..., Tensor]) -> None:
    """A later definition replaces an earlier one, for the programs that are loaded from then on."""
    ops.CUSTOM.add(name)
    registry.LOWERINGS[name] = lowering


def _bound(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> inspect.BoundArguments:
    try:
        call = inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise ExportError(
            f"The definition of {name} must take the op's arguments and defaults: {error}."
        ) from None
    call.apply_defaults()
    return call


def _called(name: str, function: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    try:
        return function(*call.args, **call.kwargs)
    except Error:
        raise
    except Exception as error:
        raise ExportError(f"The definition of {name} failed: {error!r}") from error
