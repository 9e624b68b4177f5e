"""Linear algebra that raises for a singular matrix. It runs on the CPU.

These ops stay whole. Decomposed, each has a check with a side effect, which ExecuTorch cannot emit.
"""

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from etwgpu.backend.draft import Draft
from etwgpu.backend.nodes import calls, located, op_name
from etwgpu.errors import ExportError
from etwgpu.partitioner.state import TOO_LATE

_aten = torch.ops.aten
CHECKED = (
    _aten.inverse.default,
    _aten.linalg_cholesky.default,
    _aten.linalg_inv.default,
    _aten.linalg_ldl_factor.default,
    _aten.linalg_lu_factor.default,
    _aten.linalg_solve.default,
    _aten.linalg_tensorinv.default,
    _aten.linalg_tensorsolve.default,
)
_POWERS = (_aten.matrix_power.default, _aten.linalg_matrix_power.default)


def _inverts(node: Node) -> bool:
    return node.target in _POWERS and isinstance(node.args[1], int) and node.args[1] < 0


def with_plain_inverses(program: ExportedProgram) -> ExportedProgram:
    """A negative power of a matrix becomes a positive one, for the GPU, of its inverse."""
    if not any(map(_inverts, calls(program.graph_module))):
        return program
    draft = Draft(program)
    for node in filter(_inverts, calls(draft.module)):
        matrix, power = node.args
        node.args = (draft.call(node, _aten.linalg_inv.default, matrix), -power)  # type: ignore[operator]
    return draft.finish()


def check_effects(program: ExportedProgram) -> None:
    for node in calls(program.graph_module):
        if op_name(node.target) != "with_effects":
            continue
        name = op_name(node.args[1])
        remedy = "Leave it out of the model."
        if name == "aten._linalg_check_errors.default":
            remedy = f"{TOO_LATE} on a program that is not decomposed, or call its form that ends in _ex."
        raise ExportError(f"{located(node)}{name} has a side effect, which ExecuTorch cannot emit. {remedy}")
