"""Ops that look at a tensor's memory. In eager that has any order, but after export all is contiguous."""

import contextlib
import functools
import operator
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from etwgpu.backend.draft import Draft
from etwgpu.backend.nodes import base, calls, graphs, located, op_name
from etwgpu.errors import ExportError
from etwgpu.partitioner.state import TOO_LATE

_aten = torch.ops.aten
_WINDOWS = ("aten.as_strided.default", "aten.as_strided_copy.default")
_STRIDE = "aten.sym_stride.int"
_OFFSET = "aten.sym_storage_offset.default"
_OPERATORS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}
_CONTIGUOUS = "Call .contiguous() on the tensor first, and take the strides from the result"


def _dense_order(tensor: torch.Tensor) -> list[int] | None:
    """The dimensions from the outermost in memory, if the elements fill it from its start."""
    if not guard_or_false(tensor.storage_offset() == 0):
        return None
    order = [d for d in range(tensor.dim()) if guard_or_false(tensor.shape[d] == 1)]
    left = [d for d in reversed(range(tensor.dim())) if d not in order]
    step: Any = 1
    while left:
        inner = next((d for d in left if guard_or_false(tensor.stride(d) == step)), None)
        if inner is None:
            return None
        left.remove(inner)
        order.insert(0, inner)
        step = step * tensor.shape[inner]
    return order


def _is_plain(tensor: torch.Tensor) -> bool:
    order = _dense_order(tensor)
    if order is None:
        return False
    wide = [d for d in order if not guard_or_false(tensor.shape[d] == 1)]
    return wide == sorted(wide)


def _is_affected(node: Node) -> bool:
    name = op_name(node.target)
    if name == _OFFSET:
        # Tracing itself asserts that an offset which depends on data is not negative.
        return not torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(node.meta["val"])
    if name not in (*_WINDOWS, _STRIDE):
        return False
    tensor = node.all_input_nodes[0]
    return not _is_plain(tensor.meta["val"]) or (name != _STRIDE and _base_is_larger(tensor))


def _base(node: Node) -> Node:
    return base(node, _is_view)


def _is_view(node: Node) -> bool:
    """Ops like `contiguous` and `reshape` return a view only of some tensors."""
    op: Any = node.target
    source = node.all_input_nodes[0].meta["val"]
    if not isinstance(node.meta["val"], torch.Tensor) or not op._can_decompose():
        return True
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda argument: argument.meta["val"])
    with source.fake_mode:
        return op(*args, **kwargs).untyped_storage() is source.untyped_storage()


def _base_is_larger(tensor: Node) -> bool:
    return str(_base(tensor).meta["val"].numel()) != str(tensor.meta["val"].numel())


def with_plain_strides(program: ExportedProgram) -> ExportedProgram:
    """Takes each `as_strided` from its base tensor in the order of memory, and strides from sizes."""
    if not any(map(_is_affected, calls(program.graph_module))):
        return program
    draft = Draft(program)
    for node in filter(_is_affected, calls(draft.module)):
        tensor = node.all_input_nodes[0]
        if op_name(node.target) not in _WINDOWS:
            node.replace_all_uses_with(_number(draft, node, node.meta["val"]))
            node.graph.erase_node(node)
            continue
        whole = _base(tensor)
        order = _dense_order(whole.meta["val"])
        if order is None:
            raise ExportError(
                f"{located(node)}as_strided reads memory that lies outside its tensor's elements, which a "
                f"file does not have. {_CONTIGUOUS}."
            )
        _, size, stride, offset = (*node.args, node.kwargs.get("storage_offset"))[:4]
        if offset is None:
            offset = _number(draft, node, tensor.meta["val"].storage_offset())
        if not _is_plain(whole.meta["val"]):
            whole = draft.call(node, _aten.permute.default, whole, order)
        node.args = (whole, size, stride, offset)
        node.kwargs = {}
    return draft.finish()


def _number(draft: Draft, beside: Node, number: int | torch.SymInt) -> Any:
    """Nodes that compute a stride or an offset, which is a polynomial of sizes."""
    if isinstance(number, int):
        return number
    known: dict[Any, Any] = {}
    for node in beside.graph.nodes:
        if node is beside:
            break
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and op_name(node.target) not in (_STRIDE, _OFFSET):
            known.setdefault(value.node.expr, (node, None))
        for dim, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if isinstance(size, torch.SymInt):
                known.setdefault(size.node.expr, (node, dim))

    def compute(expr: Any) -> Any:
        if expr.is_Integer:
            return int(expr)
        if expr in known:
            source, dim = known[expr]
            return source if dim is None else draft.call(beside, _aten.sym_size.int, source, dim)
        if expr.is_Pow and expr.args[1].is_Integer and expr.args[1] > 0:
            op = operator.mul
            parts = [expr.args[0]] * int(expr.args[1])
        elif type(expr).__name__ in _OPERATORS:
            op = _OPERATORS[type(expr).__name__]
            parts = expr.args
        else:
            raise ExportError(f"{located(beside)}This stride does not follow from sizes. {_CONTIGUOUS}.")
        return functools.reduce(lambda a, b: draft.call(beside, op, a, b), map(compute, parts))

    return compute(number.node.expr)


def check_strides(program: ExportedProgram) -> None:
    """Refuses an edge program that looks at the memory of a tensor which was not contiguous."""
    for graph in graphs(program.graph_module):
        lookers = [node for node in graph.nodes if op_name(node.target) in (*_WINDOWS, _STRIDE)]
        values = _eager_layouts(graph, lookers[-1]) if lookers else {}
        for node in lookers:
            tensor = values[node.all_input_nodes[0]]
            if not _is_plain(tensor) and not guard_or_false(tensor.numel() == 0):
                raise ExportError(
                    f"{located(node)}{op_name(node.target)} looks at the memory of a tensor that is not "
                    f"contiguous. {TOO_LATE}. Or: {_CONTIGUOUS}."
                )


def _eager_layouts(graph: Graph, last: Node) -> dict[Node, Any]:
    """The values up to `last`, with the strides that they had before ExecuTorch made copies of views."""
    values = {node: node.meta.get("val") for node in graph.nodes}
    fake_mode = detect_fake_mode(list(values.values()))
    changed: set[Node] = set()
    for node in graph.nodes:
        if node is last or fake_mode is None:
            break
        op = _as_view(node.target)
        if node.op != "call_function" or (op is node.target and changed.isdisjoint(node.all_input_nodes)):
            continue
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        # What cannot run on these strides makes a contiguous tensor, as the edge graph says.
        with fake_mode, contextlib.suppress(RuntimeError, ValueError):
            values[node] = op(*args, **kwargs)
            changed.add(node)
    return values


def _as_view(target: Any) -> Any:
    namespace, _, rest = op_name(target).partition(".")
    name, _, overload = rest.partition(".")
    if namespace != "aten" or not name.endswith("_copy"):
        return target
    view = getattr(getattr(_aten, name.removesuffix("_copy"), None), overload, None)
    return view if view is not None and view.is_view else target
