"""Walking and editing a Graph."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from etwgpu.ir.graph import Argument, Graph, Node, Ref, WeightSpec


def refs(value: Any) -> Iterator[Ref]:
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from refs(item)


def reads(node: Node) -> Iterator[Ref]:
    return refs([node.args, list(node.kwargs.values())])


def live_ids(graph: Graph) -> set[int]:
    """The values that the outputs and the states need."""
    live = {ref.id for ref in refs([graph.outputs, [state.update for state in graph.states]])}
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.results):
            live.update(ref.id for ref in reads(node))
    return live


def compacted(graph: Graph) -> Graph:
    """Without what nothing needs, checks too, and with its values numbered in their order."""
    live = live_ids(graph)
    constants = [constant for constant in graph.constants if constant.id in live]
    nodes = [node for node in graph.nodes if not live.isdisjoint(node.results)]
    ids = [part.id for parts in (graph.inputs, graph.states, constants) for part in parts]
    ids += [id for node in nodes for id in node.results if id in live]
    number: Mapping[int | None, int] = dict(zip(ids, itertools.count()))

    def renumbered(value: Any) -> Any:
        if isinstance(value, list):
            return [renumbered(item) for item in value]
        return Ref(number[value.id]) if isinstance(value, Ref) else value

    return Graph(
        [replace(spec, id=number[spec.id]) for spec in graph.inputs],
        [replace(spec, id=number[spec.id]) for spec in constants],
        [replace(spec, id=number[spec.id], update=renumbered(spec.update)) for spec in graph.states],
        [replace(_mapped(node, renumbered), results=tuple(map(number.get, node.results))) for node in nodes],
        renumbered(graph.outputs),
        graph.precision,
    )


def with_keys(graph: Graph, keys: Mapping[str, str]) -> Graph:
    """Gives constants other keys. Those that then have the same become one."""
    kept: dict[str, WeightSpec] = {}
    moved = {}
    for spec in graph.constants:
        key = keys.get(spec.key, spec.key)
        first = kept.setdefault(f"{key} {spec.type}", replace(spec, key=key))
        moved[spec.id] = Ref(first.id)

    def merged(value: Any) -> Any:
        if isinstance(value, list):
            return [merged(item) for item in value]
        return moved.get(value.id, value) if isinstance(value, Ref) else value

    return replace(
        graph, constants=list(kept.values()), nodes=[_mapped(node, merged) for node in graph.nodes]
    )


def _mapped(node: Node, new: Callable[[Argument], Argument]) -> Node:
    kwargs = {name: new(value) for name, value in node.kwargs.items()}
    return replace(node, args=tuple(map(new, node.args)), kwargs=kwargs)


class NodeWriter:
    """Collects `nodes`, whose results are numbered after all the values of `graph`."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        ids = [part.id for parts in (graph.inputs, graph.constants, graph.states) for part in parts]
        ids += [id for node in graph.nodes for id in node.results if id is not None]
        self.ids = itertools.count(max(ids, default=0) + 1)

    def add(self, op: str, *args: Argument, **kwargs: Argument) -> Ref:
        id = next(self.ids)
        self.nodes.append(Node(op, args, kwargs, (id,)))
        return Ref(id)
