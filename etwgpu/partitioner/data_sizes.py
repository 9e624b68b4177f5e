"""Slices whose bounds, or whose tensor's size, depend on data."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from executorch.exir.tracer import _default_decomposition_table
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from etwgpu.backend.draft import Draft
from etwgpu.backend.nodes import base, calls, graphs
from etwgpu.backend.stand_ins import POSITION, STAND_INS, depends_on_data
from etwgpu.partitioner import dynamic_sizes, state

_aten = torch.ops.aten


def with_plain_bounds(program: ExportedProgram) -> ExportedProgram:
    """Gives slices bounds that are known to be in range, if the model writes through one that has not.

    torch makes up a new size each time that it takes such a slice, and mixes them up after a write.
    """
    written = set().union(*map(state.written_bases, graphs(program.graph_module)))
    if not any(base(node) in written for node in filter(_has_open_bounds, calls(program.graph_module))):
        return program
    draft = Draft(program)
    positions: dict[tuple[Node, str], Node] = {}
    for node in filter(_has_open_bounds, calls(draft.module)):
        x, dim = node.args[:2]
        size = node.all_input_nodes[0].meta["val"].shape[dim]
        for place, bound in list(enumerate(node.args))[2:4]:
            if not isinstance(bound, Node):
                continue
            key = (bound, str(size))
            if key not in positions:
                live = size if isinstance(size, int) else draft.call(node, _aten.sym_size.int, x, dim)
                positions[key] = _in_range(draft, node, bound, live)
            node.update_arg(place, positions[key])
        del node.meta["unbacked_bindings"]
    return draft.finish()


def _has_open_bounds(node: Node) -> bool:
    return node.target is _aten.slice.Tensor and bool(node.meta.get("unbacked_bindings"))


def _in_range(draft: Draft, beside: Node, bound: Node, size: Node | int) -> Node:
    """`bound`, counted from the end if it is negative, and then clipped."""
    call = functools.partial(draft.call, beside)
    is_negative = call(torch.sym_min, call(torch.sym_max, call(operator.neg, bound), 0), 1)
    position = call(operator.add, bound, call(operator.mul, is_negative, size))
    return call(POSITION, call(torch.sym_max, position, 0), size)


def with_stand_ins(program: ExportedProgram, whole: Iterable[Any]) -> ExportedProgram:
    """Decomposes the program, but for the ops of `whole`, so that all its slices can be seen and replaced."""
    if not any(map(depends_on_data, calls(program.graph_module))):
        return program
    table = dict(_default_decomposition_table().items())
    for op in whole:
        table.pop(op, None)
    table[_aten.split_with_sizes.default] = dynamic_sizes.split_with_sizes
    # It is no Core ATen op, so ExecuTorch's verifier would refuse it.
    table[_aten.masked_select.default] = _masked_select
    program = program.run_decompositions(table)
    if not any(map(_needs_stand_in, calls(program.graph_module))):
        return program
    draft = Draft(program)
    for node in filter(_needs_stand_in, calls(draft.module)):
        node.target = STAND_INS[node.target]
        # ATen may have made up a size where the stand-in has a formula, and torch 2.11 cannot equate the two.
        node.meta.pop("unbacked_bindings", None)
    return draft.finish()


def _needs_stand_in(node: Node) -> bool:
    return node.target in STAND_INS and any(map(depends_on_data, node.all_input_nodes))


def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    if statically_known_true(x.numel() == 1):
        # torch fails to give the result's size the narrower range that indexing would.
        return NotImplemented
    return x.reshape(-1)[mask.reshape(-1)]
