"""Ops that the GPU cannot run, through torch on the CPU. torch is imported only when one turns up."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from etwgpu.errors import InputError
from etwgpu.ir.dtype import DType
from etwgpu.runtime.methods.arguments import from_torch, to_torch
from etwgpu.serialization import checks
from etwgpu.serialization.kernels import OutVariant

# All our tensors are contiguous, so ATen's ops can stand in and spare the import of executorch.
_STAND_INS = {
    "dim_order_ops._clone_dim_order.default": "aten.clone.default",
    "dim_order_ops._empty_dim_order.default": "aten.zeros.default",
    "dim_order_ops._to_dim_order_copy.default": "aten._to_copy.default",
}
_PLACEMENT = ("layout", "device", "pin_memory", "memory_format", "non_blocking", "dim_order")
# A file must not reach the disk or the network through torch's own ops.
_BARRED = ("aten.from_file.", "aten.save.", "aten._print.", "prim.", "c10d", "_c10d", "debugprims.")


def has_torch() -> bool:
    try:
        import torch  # noqa: F401
    except ImportError:
        return False
    return True


def find(name: str) -> Any:
    """The torch op of that name, or None."""
    if not has_torch() or name.count(".") != 2 or name.startswith(_BARRED):
        return None
    op = _lookup(_STAND_INS.get(name, name))
    return op if hasattr(op, "_overloadname") else None


def _lookup(name: str) -> Any:
    import torch

    try:
        return functools.reduce(getattr, name.split("."), torch.ops)
    except (AttributeError, RuntimeError, ValueError, TypeError):
        return None


def describe(name: str) -> OutVariant | None:
    """The kernel of that name, from torch's schemas."""
    if find(name) is None:
        return None
    arguments = _lookup(name)._schema.arguments

    def essence(schema: Any, ignored: tuple[str, ...]) -> list[str]:
        return [str(a.type) for a in schema if not a.is_out and a.name not in ignored]

    def role(argument: Any) -> str:
        if argument.is_out or (argument.name in _PLACEMENT and argument.kwarg_only):
            return "_"
        kind = "t" if "ScalarType" in str(argument.real_type) else "!" if argument.is_write else "."
        return f"{argument.name}={kind}" if argument.kwarg_only else kind

    family = name.rpartition(".")[0]
    in_place = family.startswith("aten.") and family.endswith("_") and not family.endswith("__")
    if not in_place and not any(argument.is_out for argument in arguments):
        return OutVariant(name, tuple(map(role, arguments)))
    family = family.removesuffix("_") if in_place else family
    packet = _lookup(family)
    for typed, overload in itertools.product((False, True), packet.overloads() if packet else ()):
        other = getattr(packet, overload)._schema.arguments
        ignored = (*_PLACEMENT, "dtype") if typed else _PLACEMENT
        if not any(a.is_out for a in other) and essence(other, ignored) == essence(arguments, _PLACEMENT):
            return OutVariant(f"{family}.{overload}", tuple(map(role, arguments)), typed)
    return None


def run(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The op's results, lists flattened, and then the tensors that it changed.

    A tensor comes as a pair of an array and its DType, and is returned as an array.
    """
    import torch

    def convert(value: Any, private: bool) -> Any:
        if isinstance(value, list):
            return [convert(item, private) for item in value]
        if isinstance(value, tuple):
            array, dtype = value
            return to_torch(
                np.array(array, order="C", copy=private or not array.flags.writeable or None), dtype
            )
        return getattr(torch, value.name) if isinstance(value, DType) else value

    op = find(name)
    written = {a.name for a in op._schema.arguments if a.is_write}
    names = [a.name for a in op._schema.arguments]
    given = {key: convert(value, key in written) for key, value in [*zip(names, args), *kwargs.items()]}
    try:
        with torch.no_grad():
            result = op(*[given[key] for key in names[: len(args)]], **{key: given[key] for key in kwargs})
    except Exception as error:
        raise InputError(f"{name} failed on the CPU: {error}") from error
    results = checks.flat([[] if result is None else result, [given[key] for key in names if key in written]])
    return [from_torch(value) if isinstance(value, torch.Tensor) else value for value in results]
