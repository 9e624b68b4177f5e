"""Lifts the constants that a branch or a loop's body makes, which torch cannot decompose where they are."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from etwgpu.backend.draft import Draft
from etwgpu.backend.nodes import graphs, op_name

# The position of the operands that every run of a body gets unchanged, as its last arguments.
_OPERANDS = {"cond": 3, "map_impl": 2, "scan": 3, "while_loop": 3}


def with_lifted_constants(program: ExportedProgram) -> ExportedProgram:
    if not any(_constants(graph) for graph in list(graphs(program.graph_module))[1:]):
        return program
    draft = Draft(program)
    _lift(draft, draft.graph)
    return draft.finish()


def _attribute(node: Node) -> Any:
    return getattr(node.graph.owning_module, str(node.target))


def _constants(graph: Graph) -> list[Node]:
    return [node for node in graph.find_nodes(op="get_attr") if isinstance(_attribute(node), torch.Tensor)]


def _lift(draft: Draft, graph: Graph) -> None:
    """Moves the constants of all bodies in `graph` into `graph`, the innermost first."""
    for node in list(graph.nodes):
        position = _OPERANDS.get(op_name(node.target)) if node.op == "call_function" else None
        if position is None:
            continue
        attributes = [_attribute(source) for source in node.all_input_nodes if source.op == "get_attr"]
        bodies = [module.graph for module in attributes if isinstance(module, GraphModule)]
        for body in bodies:
            _lift(draft, body)
        for constant in [constant for body in bodies for constant in _constants(body)]:
            operand = _hold(draft, node, _attribute(constant))
            operands: Any = node.args[position]
            node.update_arg(position, type(operands)([*operands, operand]))
            # Both branches of a cond take the same operands.
            for body in bodies:
                with body.inserting_before(next(n for n in body.nodes if n.op != "placeholder")):
                    argument = body.placeholder("lifted")
                argument.target = argument.name
                argument.meta["val"] = operand.meta["val"]
                if body is constant.graph:
                    constant.replace_all_uses_with(argument)
            delattr(constant.graph.owning_module, str(constant.target))
            constant.graph.erase_node(constant)
        for body in bodies:
            for fresh in body.find_nodes(op="call_function", target=torch.ops.aten.lift_fresh_copy.default):
                fresh.target = torch.ops.aten.clone.default


def _hold(draft: Draft, user: Node, tensor: torch.Tensor) -> Node:
    graph = user.graph
    if graph is draft.graph:
        return draft.constant(tensor)
    name = f"lifted_constant_{len(graph.nodes)}"
    module: Any = graph.owning_module
    module.register_buffer(name, tensor)
    with graph.inserting_before(user):
        node = graph.get_attr(name)
    node.meta["val"] = draft.fake_mode.from_tensor(tensor, static_shapes=True)
    return node
