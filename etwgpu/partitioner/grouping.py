"""Grouping supported nodes into as few delegates as their order allows, in linear time."""

import operator
from collections import defaultdict
from collections.abc import Callable

import torch
from torch.fx import Graph, Node


def delegates(
    graph: Graph, fixed: set[Node], refusal: Callable[[Node], str | None]
) -> tuple[list[list[Node]], dict[Node, str]]:
    """The nodes of each delegate, in running order, and why each other node stays outside."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    reasons = {
        node: reason for node in nodes if node.target is not operator.getitem and (reason := refusal(node))
    }
    while True:
        supported: set[Node] = set()
        for node in nodes:
            if node.args[0] in supported if node.target is operator.getitem else node not in reasons:
                supported.add(node)
        groups = group(graph, supported, fixed)
        found = {node: reason for each in groups for node, reason in obstacles(each).items()}
        if not found:
            return groups, reasons
        for node, reason in found.items():
            reasons[node.all_input_nodes[0] if node.target is operator.getitem else node] = reason


def group(graph: Graph, supported: set[Node], fixed: set[Node]) -> list[list[Node]]:
    """The nodes of each delegate, in running order. `fixed` are the placeholders of weights.

    A node's stage counts how often a path to it leaves the GPU. The CPU nodes of a stage run before
    its GPU nodes, so the GPU nodes of one stage can never depend on each other through the CPU.
    """
    stages: dict[Node, int] = {}
    derived = set(fixed)
    for node in graph.nodes:
        sources = node.all_input_nodes
        stages[node] = max(
            (stages[s] + (s in supported and node not in supported) for s in sources), default=0
        )
        if node in supported and derived.issuperset(sources):
            derived.add(node)

    # What follows from weights alone joins its consumer, which can then fold or fuse it. So does what
    # only prepares a number for it, since a float cannot pass from one delegate to the next.
    def latest(node: Node) -> int:
        if any(user.target is operator.getitem for user in node.users):
            return min(map(latest, node.users))
        return min((stages[user] - (user not in supported) for user in node.users), default=stages[node])

    for node in reversed(graph.nodes):
        follows = node in derived or isinstance(node.meta.get("val"), torch.SymFloat | torch.SymBool)
        if follows and node in supported and node.target is not operator.getitem:
            stages[node] = latest(node)
            stages.update({user: stages[node] for user in node.users if user.target is operator.getitem})

    # A buffer's new value has no consumer to join. Beside its source, one delegate may own the buffer.
    unconsumed = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in derived and unconsumed.issuperset(node.users):
            unconsumed.add(node)
    for node in graph.nodes:
        computed = [stages[source] for source in node.all_input_nodes if source in supported]
        if node in supported and node in unconsumed and computed:
            stages[node] = max(computed)

    groups = defaultdict(list)
    for node in graph.nodes:
        if node in supported:
            groups[stages[node]].append(node)
    return [groups[stage] for stage in sorted(groups)]


def obstacles(nodes: list[Node]) -> dict[Node, str]:
    """The nodes that keep `nodes` from being a delegate, each with the reason."""
    members = set(nodes)
    leaving = [node for node in nodes if not members.issuperset(node.users)]
    if not leaving or not any(isinstance(node.meta.get("val"), torch.Tensor) for node in nodes):
        return dict.fromkeys(nodes, "only sizes are computed or checked here, which needs no GPU")

    if len(leaving) == 1 and isinstance(leaving[0].meta.get("val"), torch.SymInt):
        return {leaving[0]: "ExecuTorch cannot take a number as the only result of a delegate"}

    def crosses(node: Node) -> bool:
        return isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt)

    reason = "ExecuTorch passes only tensors and integers into and out of a delegate"
    entering = [n for n in nodes if any(s not in members and not crosses(s) for s in n.all_input_nodes)]
    return dict.fromkeys(entering + [node for node in leaving if not crosses(node)], reason)
