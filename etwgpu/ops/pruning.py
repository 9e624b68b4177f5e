"""Takes rows from a linear layer's input instead of from its result, where nothing else needs that result.

A language model gives logits for every position, of which its caller usually wants the last.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from etwgpu.ops.registry import flat
from etwgpu.serialization.graph import Graph, Node, Ref

_CUTS = {"aten.select_copy.int", "aten.slice_copy.Tensor"}
_PER_ELEMENT = {
    "_to_copy",
    "_to_dim_order_copy",
    "_clone_dim_order",
    "clone",
    "alias_copy",
    "mul",
    "div",
    "tanh",
}


def _reads(*values: Any) -> list[int]:
    return [value.id for value in flat(values) if isinstance(value, Ref)]


def chains(graph: Graph, outputs: Sequence[int] | None) -> dict[int, list[Node]]:
    """By the position of a slice or select: the nodes from a linear layer up to it, if only it reads them."""
    wanted = graph.outputs if outputs is None else [graph.outputs[n] for n in outputs]
    readers = Counter(_reads(wanted, [state.update for state in graph.states]))
    for node in reversed(graph.nodes):
        if (
            any(readers[result] for result in node.results if result is not None)
            and "sym_size" not in node.op
        ):
            readers.update(_reads(node.args, list(node.kwargs.values())))
    makers = {result: node for node in graph.nodes for result in node.results}

    def source(node: Node) -> Node | None:
        read = _reads(node.args[:1])
        return makers.get(read[0]) if read and readers[read[0]] == 1 else None

    found = {}
    for position, node in enumerate(graph.nodes):
        chain, before = list[Node](), source(node) if node.op in _CUTS else None
        while before and len(chain) < 8:
            chain.insert(0, before)
            if before.op == "aten.linear.default":
                found[position] = chain
            if not _PER_ELEMENT & set(before.op.split(".")):
                break
            before = source(before)
    return found
