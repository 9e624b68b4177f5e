"""Keeps the digits of Python floats, which ExecuTorch rounds to float32 and then to the tensor's type."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from executorch.exir.tracer import _default_decomposition_table
from torch.export import ExportedProgram

from etwgpu.ir import expr
from etwgpu.ir.dtype import DType

_aten = torch.ops.aten
_DOUBLES = (torch.float64, torch.complex128)


def _at_risk(tensor: Any, number: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or type(number) not in (int, float):
        return False
    if tensor.dtype in (torch.float16, torch.bfloat16):
        return bool(expr.const(number, DType[str(tensor.dtype).removeprefix("torch.")]).detail != number)
    return tensor.dtype in _DOUBLES and isinstance(number, float)


def _exact(with_scalar: Callable[..., Any]) -> Callable[..., Any]:
    def decomposition(a: Any, b: Any, **kwargs: Any) -> Any:
        if _at_risk(a, b):
            return with_scalar(a, b, **kwargs)
        if _at_risk(b, a) and b.dtype in _DOUBLES:
            number = _aten.scalar_tensor.default(a, dtype=b.dtype)
            return with_scalar.overloadpacket(number, b, **kwargs)  # type: ignore[attr-defined]
        return NotImplemented

    return decomposition


def with_exact_scalars(program: ExportedProgram, whole: Callable[[], Iterable[Any]]) -> ExportedProgram:
    """Turns such arithmetic into the ops that take a number. `whole` gives the ops not to decompose."""
    values = [(node.meta.get("val"), node.args) for node in program.graph.nodes]
    doubles = any(isinstance(value, torch.Tensor) and value.dtype in _DOUBLES for value, _ in values)
    if not doubles and not any(_at_risk(value, arg) for value, args in values for arg in args):
        return program
    # Decompositions bring in numbers of their own.
    table = dict(_default_decomposition_table().items()) if doubles else {}
    for op in whole():
        table.pop(op, None)
    table |= {op.Tensor: _exact(op.Scalar) for op in (_aten.add, _aten.sub, _aten.mul, _aten.div)}
    table[_aten.div.Tensor_mode] = _exact(_aten.div.Scalar_mode)
    program = program.run_decompositions(table)
    return program
