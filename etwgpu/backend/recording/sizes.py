"""One graph for a range of sizes, from recordings at a few of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from etwgpu.errors import Unsupported
from etwgpu.ir.graph import Graph, Node, Ref
from etwgpu.ir.graph_edits import NodeWriter


def generalized(
    graphs: Sequence[Graph], points: Sequence[Sequence[int]], variables: Sequence[Ref], writer: NodeWriter
) -> Graph:
    """The first of `graphs`, with each integer that varies as a linear function of `variables`.

    `points` has their values in each recording. Point `n + 1` differs from the first in variable `n` and in
    no later one, which gives the slopes, and the further ones check them. They should include the ends of the
    range: a branch on a size, or a minimum, then shows as a difference. `writer` has the nodes of the
    variables.
    """
    first = graphs[0]
    made: dict[tuple[int, ...], Ref] = {}

    def size(values: Sequence[int], node: Node) -> Ref:
        slopes: list[int] = []
        for n in range(len(variables)):
            moves = [there - here for there, here in zip(points[n + 1], points[0])]
            explained = sum(slope * move for slope, move in zip(slopes, moves))
            slopes.append((values[n + 1] - values[0] - explained) // moves[n])
        rests = {value - sum(s * x for s, x in zip(slopes, point)) for value, point in zip(values, points)}
        if len(rests) > 1:
            raise _differs(node)
        key = (rests.pop(), *slopes)
        if key not in made:
            total: Any = key[0]
            for slope, variable in zip(slopes, variables):
                total = writer.add("add", writer.add("mul", variable, slope), total)
            made[key] = total
        return made[key]

    def argument(values: Sequence[Any], node: Node) -> Any:
        # The text tells 1 from 1.0, and has NaN equal to itself.
        if len(set(map(repr, values))) == 1:
            return values[0]
        if all(type(value) is int for value in values):
            return size(values, node)
        if all(isinstance(value, list | tuple) and len(value) == len(values[0]) for value in values):
            return [argument(items, node) for items in zip(*values)]
        raise _differs(node)

    nodes = []
    for node, *others in zip(*(graph.nodes for graph in graphs)):
        if any(
            (o.op, o.results, o.kwargs.keys()) != (node.op, node.results, node.kwargs.keys()) for o in others
        ):
            raise _differs(node)
        args = argument([each.args for each in (node, *others)], node)
        kwargs = {
            name: argument([each.kwargs[name] for each in (node, *others)], node) for name in node.kwargs
        }
        nodes.append(replace(node, args=tuple(args), kwargs=kwargs))
    if any(_frame(graph) != _frame(first) for graph in graphs):
        raise Unsupported("it computes something else at each length or position")
    return replace(first, nodes=writer.nodes + nodes)


def _frame(graph: Graph) -> object:
    return graph.constants, graph.states, graph.outputs, len(graph.nodes)


def _differs(node: Node) -> Unsupported:
    return Unsupported(f"it computes something else at each length or position, at {node.source}")
