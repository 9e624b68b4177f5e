"""Keeps ExecuTorch's passes from fixing dynamic sizes, or says so where they do."""

import itertools
import warnings
from typing import Any

import torch
from torch.export import ExportedProgram

from etwgpu.backend import workarounds
from etwgpu.backend.guards import guards
from etwgpu.backend.nodes import op_name

_aten = torch.ops.aten


def split_with_sizes(x: torch.Tensor, sizes: list[Any], dim: int = 0) -> list[torch.Tensor]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_aten.slice.Tensor(x, dim, start, end) for start, end in ends]


def without_splits(program: ExportedProgram) -> ExportedProgram:
    """The edge verifier takes the `len` of a split's first piece, which fixes a dynamic dimension 0."""
    pieces = (
        node.meta.get("val") for node in program.graph.nodes if "split" in node.name or "chunk" in node.name
    )
    firsts = [value[0] for value in pieces if isinstance(value, list | tuple) and value]
    if not any(
        isinstance(size, torch.SymInt) for first in firsts for size in getattr(first, "shape", ())[:1]
    ):
        return program
    family = {
        op: how
        for op, how in torch.export.default_decompositions().items()
        if "split" in str(op) or "chunk" in str(op)
    }
    family[_aten.split.Tensor] = torch._decomp.decomposition_table[_aten.split.Tensor]
    family[_aten.split_with_sizes.default] = split_with_sizes
    program = program.run_decompositions(family)
    return program


def free_split_sizes(program: ExportedProgram) -> None:
    """Under `to_edge` the verifier has already fixed them. A later pass leaves only plain numbers."""
    for node in program.graph.nodes:
        pieces = node.meta.get("val")
        if "split" in op_name(node.target) and isinstance(pieces, list | tuple) and pieces:
            size = pieces[0].shape[0]
            if isinstance(size, torch.SymInt):
                workarounds.free_size(program, size)


def warn_of_fixed(program: ExportedProgram) -> None:
    for line in dict.fromkeys(guard.line for guard in guards(program)):
        warnings.warn(
            f"{line}\nThis line makes a Python value of a dynamic size, so the file is only for sizes that "
            f"give the same one as the example. Use torch.sym_int for int, and torch.cond for a branch.",
            stacklevel=2,
        )
    for node in program.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        for dim, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            # A size keeps its symbol in `_expr` after a guard has fixed that.
            if isinstance(size, torch.SymInt) and size.node._expr.free_symbols and size.node.expr.is_Integer:
                warnings.warn(
                    f"Export fixed dimension {dim} of {node.name} at {size.node.expr}, though it was "
                    f"declared dynamic. If the model's code takes other sizes, ExecuTorch did that: for the "
                    f"length of a map or an LSTM, or under to_edge at a split or chunk, which etwgpu.export "
                    f"and to_edge_transform_and_lower keep dynamic.",
                    stacklevel=2,
                )
