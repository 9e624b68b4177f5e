"""Ops that carry sizes which depend on data through ExecuTorch's passes.

Those passes run the graph on fake tensors, again and again. ATen's own `slice_copy` then asks whether a
bound is negative, which nobody can tell. A stand-in means the same as its ATen op, but does not ask.
"""

import itertools
import sys
from typing import Any

import torch
from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false, statically_known_true

from etwgpu.backend.workarounds import ASSUMED_BOUND

_aten = torch.ops.aten
_library = torch.library.Library("etwgpu", "FRAGMENT")
_BOUNDS = "int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1"


def _define(name: str, parameters: str, meaning: Any, fake: Any) -> Any:
    _library.define(f"{name}({parameters}) -> Tensor")
    # ExecuTorch wants an out variant of each op that stays outside a delegate.
    _library.define(f"{name}.out({parameters}, *, Tensor(a!) out) -> Tensor(a!)")
    _library.impl(name, meaning, "CompositeExplicitAutograd")
    torch.library.register_fake(f"etwgpu::{name}", fake, lib=_library)
    return getattr(torch.ops.etwgpu, name).default


def _landing(bound: Any, size: Any) -> Any:
    """Where a slice bound lands, or None if its sign is unknown."""
    if guard_or_false(bound >= 0):
        return bound if guard_or_false(bound <= size) else torch.sym_min(bound, size)
    if guard_or_false(bound < 0):
        return bound + size if guard_or_false(bound >= -size) else torch.sym_max(bound + size, 0)
    return None


def _sliced(x: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> torch.Tensor:
    shape: list[Any] = list(x.shape)
    size = shape[dim]
    first = 0 if start is None else _landing(start, size)
    stop = size if end is None or statically_known_true(end == sys.maxsize) else _landing(end, size)
    if first is None or stop is None:
        shape[dim] = torch.library.get_ctx().new_dynamic_size()
        torch._check(shape[dim] <= size)
    else:
        length = stop - first if guard_or_false(stop >= first) else torch.sym_max(stop - first, 0)
        shape[dim] = (length + step - 1) // step
    return x.new_empty(shape)


def _new_position(bound: Any, size: Any) -> Any:
    position = torch.library.get_ctx().new_dynamic_size()
    torch._check(position <= size)
    return position


def _selected(x: torch.Tensor, dim: int, index: Any) -> torch.Tensor:
    return x.new_empty([size for d, size in enumerate(x.shape) if d != dim % x.dim()])


def _same_shape(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


def _bounded(x: torch.Tensor) -> torch.Tensor:
    """`x` with sizes that each have an upper bound, and with strides that ExecuTorch can sort."""
    shape: list[Any] = list(x.shape)
    for dim, size in enumerate(shape):
        if not free_unbacked_symbols(size):
            continue
        upper = size.node.shape_env.bound_sympy(size.node.expr).upper
        if dim > 0 or upper > 2**31:
            most = ASSUMED_BOUND if upper > 2**31 else max(int(upper), 3)
            shape[dim] = torch.library.get_ctx().new_dynamic_size(min=2, max=most)
    result = x.new_empty(shape)
    for outer, inner in itertools.combinations(result.stride(), 2):
        if free_unbacked_symbols(outer):
            torch._check(outer >= inner)
    return result


# By the op that each stands in for.
STAND_INS: dict[Any, Any] = {
    _aten.slice.Tensor: _define("slice_copy", f"Tensor x, {_BOUNDS}", _aten.slice_copy.Tensor, _sliced),
    _aten.slice_scatter.default: _define(
        "slice_scatter", f"Tensor x, Tensor src, {_BOUNDS}", _aten.slice_scatter.default, _same_shape
    ),
    _aten.select.int: _define(
        "select_copy", "Tensor x, int dim, SymInt index", _aten.select_copy.int, _selected
    ),
    _aten.select_scatter.default: _define(
        "select_scatter",
        "Tensor x, Tensor src, int dim, SymInt index",
        _aten.select_scatter.default,
        _same_shape,
    ),
}
STAND_INS[_aten.slice_copy.Tensor] = STAND_INS[_aten.slice.Tensor]
STAND_INS[_aten.select_copy.int] = STAND_INS[_aten.select.int]
_BOUNDED = aten_to_edge(_define("bounded", "Tensor x", torch.clone, _bounded))

# The smaller of two sizes, as a symbol of its own. sympy takes minutes over nested minima and maxima.
_library.define("position(SymInt bound, SymInt size) -> SymInt")
_library.impl("position", min, "CompositeExplicitAutograd")
torch.library.register_fake("etwgpu::position", _new_position, lib=_library)
POSITION = torch.ops.etwgpu.position.default


def bound_results(delegate: ExportedProgram) -> None:
    """Lets ExecuTorch plan memory for a delegate's results whose sizes depend on data.

    It learns those sizes by running `delegate` on fake tensors, even in a pipeline that is not ours.
    Call this once the delegate's blob is made, which must not see the bounds.
    """
    graph = delegate.graph
    if not any(map(depends_on_data, graph.nodes)):
        return
    output = graph.output_node()
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node, spec in zip(graph.find_nodes(op="placeholder"), delegate.graph_signature.input_specs):
        # That run has the real buffers, and would take what follows from a single number for fixed.
        if spec.kind != InputKind.USER_INPUT and node.meta["val"].numel() == 1:
            users = list(node.users)
            hidden = _pass_through(node, first)
            for user in users:
                user.replace_input_with(node, hidden)
    results = list(output.args[0])
    for position, (result, output_spec) in enumerate(zip(results, delegate.graph_signature.output_specs)):
        if isinstance(result.meta["val"], torch.Tensor) and depends_on_data(result):
            results[position] = _pass_through(result, output)
        output_spec.arg.name = results[position].name
    output.args = (tuple(results),)
    delegate.graph_module.recompile()


def _pass_through(source: Node, before: Node) -> Node:
    with source.graph.inserting_before(before):
        node = source.graph.call_function(_BOUNDED, (source,))
    node.meta["val"] = source.meta["val"]
    return node


def depends_on_data(node: Node) -> bool:
    """Whether the node's size, or its value if it is an integer, is known only from the data of a call."""
    value = node.meta.get("val")
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return any(isinstance(size, torch.SymInt) and free_unbacked_symbols(size) for size in sizes)
