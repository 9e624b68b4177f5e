"""What an fx node calls, and where it came from."""

import operator
import re
from collections.abc import Callable, Iterator
from pathlib import PureWindowsPath
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

# The ops of stand_ins.py and whole_ops.py, by the ATen ops that they mean.
_MEANINGS = {
    "etwgpu.slice_copy.default": "aten.slice_copy.Tensor",
    "etwgpu.slice_scatter.default": "aten.slice_scatter.default",
    "etwgpu.select_copy.default": "aten.select_copy.int",
    "etwgpu.select_scatter.default": "aten.select_scatter.default",
    "etwgpu.position.default": "sym_min",
    "etwgpu.lstm.default": "aten.lstm.input",
    "etwgpu.gru.default": "aten.gru.input",
    "etwgpu.rnn_tanh.default": "aten.rnn_tanh.input",
    "etwgpu.rnn_relu.default": "aten.rnn_relu.input",
}
_ALIASES = ("aten.alias.default", "aten.detach.default", "aten.lift_fresh.default")


def op_name(target: Any) -> str:
    """`aten.add.Tensor` for an ATen or edge op, and a bare name like `floordiv` for the rest."""
    schema = getattr(target, "_schema", None)
    if schema is None:
        return str(getattr(target, "__name__", target))
    name = f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"
    return _MEANINGS.get(name, name)


def copying_name(target: Any) -> str:
    """Like `op_name`, but a view is called like the op that copies it."""
    name = op_name(target)
    if name in _ALIASES:
        return "aten.alias_copy.default"
    if not name.startswith("aten.") or not getattr(target, "is_view", False):
        return name
    packet, _, overload = name.rpartition(".")
    return f"{packet}_copy.{overload}"


def resolved(name: str) -> Any:
    """The op of that name, unless the library that defines it is not loaded."""
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def unwrapped(node: Node) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """The op of `node` and its arguments. Tracing wraps a custom op that changes an argument.

    The wrapper's results are the op's own, and then the changed tensors. A lowering gives the same.
    """
    name = copying_name(node.target)
    given = dict(node.kwargs)
    if not name.startswith("auto_functionalized"):
        return name, node.args, given
    op: Any = node.args[0]
    bases: Any = given.pop("_all_bases", ())
    for number, argument in enumerate(a for a in op._schema.arguments if bases and a.is_write):
        if given.pop(f"_{argument.name}_base_index", None) != number:
            return name, node.args, dict(node.kwargs)
        given.pop(f"_{argument.name}_alias", None)
        given[argument.name] = bases[number]
    if any(key.startswith("_") for key in given):  # It changes only a view of a tensor.
        return name, node.args, dict(node.kwargs)
    return (
        op_name(op),
        tuple(given.pop(a.name, a.default_value) for a in op._schema.arguments if not a.kwarg_only),
        given,
    )


def arguments(node: Node) -> dict[str, Any]:
    """The arguments that `node` gives an ATen op, by name."""
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    return {**dict(zip(names, node.args)), **node.kwargs}


def base(node: Node, is_view: Callable[[Node], bool] = lambda node: True) -> Node:
    """The tensor whose memory `node` may share, through views and ops that work in place.

    `is_view` is asked about each op whose schema allows that.
    """
    while node.op == "call_function" and node.args and isinstance(source := node.args[0], Node):
        viewer = source if node.target is operator.getitem else node
        schema = getattr(viewer.target, "_schema", None)
        if not schema or not schema.returns or schema.returns[0].alias_info is None or not is_view(viewer):
            break
        node = source
    return node


def origin(node: Node) -> tuple[str, str]:
    """The path of the module that made `node`, and the innermost line that is not torch's own."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    frames = re.findall(
        r'File "([^"]*)", line (\d+).*(?:\n +(?!File )(.*))?', node.meta.get("stack_trace") or ""
    )
    own = [frame for frame in frames if not re.search(r"[/\\](torch[/\\]|exporter.py)", frame[0])]
    # The directory is dropped because it would tell whoever gets the file about the exporter's machine.
    lines = [f"{PureWindowsPath(path).name}:{line}: {code.strip()}" for path, line, code in own]
    return str(stack[-1][0]) if stack else "", lines[-1] if lines else ""


def located(node: Node) -> str:
    """The start of a message about `node`: the model's own line, where it is known."""
    line = origin(node)[1]
    return f"{line}\n" if line else ""


def graphs(module: GraphModule) -> Iterator[Graph]:
    """The module's graph, and those of its branches and loop bodies."""
    yield module.graph
    for child in module.children():
        if isinstance(child, GraphModule):
            yield from graphs(child)


def calls(module: GraphModule) -> list[Node]:
    return [node for graph in graphs(module) for node in graph.nodes if node.op == "call_function"]
