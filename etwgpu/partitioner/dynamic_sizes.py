"""Keeps ExecuTorch's passes from fixing dynamic sizes, or says so where they do."""

import itertools
import warnings
from typing import Any

import torch
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import ValueRanges

_aten = torch.ops.aten


def _split_with_sizes(x: torch.Tensor, sizes: list[Any], dim: int = 0) -> list[torch.Tensor]:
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
    family[_aten.split_with_sizes.default] = _split_with_sizes
    program = program.run_decompositions(family)
    return program


def dynamic_inputs(program: ExportedProgram) -> dict[str, torch.SymInt]:
    shapes = {
        node.name: getattr(node.meta.get("val"), "shape", ())
        for node in program.graph.find_nodes(op="placeholder")
    }
    sizes = {
        f"dimension {d} of {name}": size for name, shape in shapes.items() for d, size in enumerate(shape)
    }
    return {
        what: size
        for what, size in sizes.items()
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    }


def warn_of_fixed(sizes: dict[str, torch.SymInt]) -> None:
    for what, size in sizes.items():
        if size.node.expr.is_Integer:
            warnings.warn(
                f"ExecuTorch fixed {what} at {size.node.expr}, though it was exported as dynamic. "
                f"It does so for the length of a map or an LSTM, for example.",
                stacklevel=2,
            )


class UpperBounds(ConstraintBasedSymShapeEvalPass):  # type: ignore[misc]
    """ExecuTorch's memory plan wants a bound for each size that depends on data. We never read that plan."""

    def call(self, graph_module: GraphModule) -> Any:
        graphs = [part.graph for part in graph_module.modules() if isinstance(part, GraphModule)]
        specs = pytree.tree_leaves([node.meta.get("spec") for graph in graphs for node in graph.nodes])
        for size in (size for spec in specs for size in getattr(spec, "shape", ())):
            if isinstance(size, torch.SymInt):
                env: Any = size.node.shape_env
                for symbol in filter(env.is_unbacked_symint, size.node.expr.free_symbols):
                    _bound(env.var_to_range, symbol)
        return super().call(graph_module)


def _bound(ranges: dict[Any, Any], symbol: Any) -> None:
    if ranges[symbol].upper > 2**31:
        least = max(ranges[symbol].lower, 0)
        ranges[symbol] = ValueRanges(least, least + 16)
