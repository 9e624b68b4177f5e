"""Keeps the digits of plain numbers, which ExecuTorch rounds to 32 bits and then to the tensor's type."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from executorch.exir.tracer import _default_decomposition_table
from torch.export import ExportedProgram
from torch.fx import Node

from etwgpu.backend import workarounds
from etwgpu.backend.from_fx import HALVES, SCALING_OPS
from etwgpu.backend.nodes import calls, op_name
from etwgpu.ir import expr
from etwgpu.ir.dtype import DType

_aten = torch.ops.aten
_CASTS = ("aten._to_copy.default", "dim_order_ops._to_dim_order_copy.default")
_DOUBLES = (torch.float64, torch.complex128)


def _at_risk(tensor: Any, number: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or type(number) not in (int, float):
        return False
    if tensor.dtype in HALVES:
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


def with_exact_scalars(program: ExportedProgram, whole: Iterable[Any]) -> ExportedProgram:
    """Turns such arithmetic into the ops that take a number. `whole` has the ops not to decompose."""
    values = [(node.meta.get("val"), node.args) for node in program.graph.nodes]
    doubles = any(isinstance(value, torch.Tensor) and value.dtype in _DOUBLES for value, _ in values)
    if not doubles and not any(_at_risk(value, arg) for value, args in values for arg in args):
        return program
    # Decompositions bring in numbers of their own.
    table = dict(_default_decomposition_table().items()) if doubles else {}
    for op in whole:
        table.pop(op, None)
    table |= {op.Tensor: _exact(op.Scalar) for op in (_aten.add, _aten.sub, _aten.mul, _aten.div)}
    table[_aten.div.Tensor_mode] = _exact(_aten.div.Scalar_mode)
    program = program.run_decompositions(table)
    return program


def widen_operands(program: ExportedProgram) -> None:
    """Changes the dtype of the operands without dimensions that ExecuTorch's passes made too narrow.

    They wrap a dynamic number in a tensor of 32 bits, and cast the operands of an op to one dtype.
    An operand without dimensions does not decide the result's dtype, so it may stay wide.
    """
    for node in calls(program.graph_module):
        if len(node.users) != 1 or not _serves(node, user := next(iter(node.users))):
            continue
        value = node.meta["val"]
        result = user.meta.get("val")
        if not isinstance(value, torch.Tensor) or value.dim() or not isinstance(result, torch.Tensor):
            continue
        source = node.all_input_nodes[0].meta["val"] if node.all_input_nodes else None
        name = op_name(node.target)
        if name == "aten.scalar_tensor.default":
            if isinstance(source, torch.SymInt) and value.dtype == torch.int32 != result.dtype:
                _retype(node, torch.int64)
            elif isinstance(source, torch.SymFloat) and result.dtype in _DOUBLES:
                _retype(node, torch.float64)
        is_factor = op_name(user.target) in SCALING_OPS and user.args[1] is node
        if is_factor and name in _CASTS and value.dtype in HALVES and result.dim():
            _retype(node, torch.float32)
            workarounds.stop_verifying(program)


def _serves(node: Node, user: Node) -> bool:
    """Whether a pass made `node` for `user`. It then gave both the same origin."""
    return (
        node.op == "call_function"
        and "from_node" in node.meta
        and node.meta["from_node"] is user.meta.get("from_node")
    )


def _retype(node: Node, dtype: torch.dtype) -> None:
    node.kwargs = {**node.kwargs, "dtype": dtype}
    node.meta["val"] = node.meta["val"].to(dtype)
