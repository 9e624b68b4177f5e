"""How a graph uses its weights."""

from collections import defaultdict

from etwgpu.ir import graph_edits
from etwgpu.ir.graph import Graph, Node, Ref

# By product: for each operand's position, the dimension that it sums over. An embedding reads whole rows.
_PRODUCTS = {
    "aten.linear.default": {1: -1},
    "aten.embedding.default": {0: -1},
    "aten.mm.default": {0: -1, 1: -2},
    "aten.bmm.default": {0: -1, 1: -2},
    "aten.addmm.default": {1: -1, 2: -2},
}
_CHOICES = (
    "aten.topk.default",
    "aten.sort.default",
    "aten.sort.stable",
    "aten.argmax.default",
    "aten.max.dim",
)


class Uses:
    def __init__(self, graph: Graph) -> None:
        self._readers: dict[int | None, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for ref in graph_edits.reads(node):
                self._readers[ref.id].append(node)
        # The values from which a choice follows with no product in between.
        self._deciding: set[int | None] = set()
        for node in reversed(graph.nodes):
            if node.op in _CHOICES or (node.op not in _PRODUCTS and self._decides(node)):
                self._deciding.update(ref.id for ref in graph_edits.reads(node))

    def summed_dim(self, id: int | None) -> int | None:
        """If the weight only enters products, and always along the same dimension: -1 or -2."""
        dims = {self._dim_in(node, id) for node in self._readers[id]}
        return dims.pop() if len(dims) == 1 else None

    def routes(self, id: int) -> bool:
        """Whether it chooses experts, where a small error changes the result by much."""
        return any(
            self.routes(node.results[0] or 0) if node.op == "aten.t_copy.default" else self._decides(node)
            for node in self._readers[id]
        )

    def _decides(self, node: Node) -> bool:
        return not self._deciding.isdisjoint(node.results)

    def _dim_in(self, node: Node, id: int | None) -> int | None:
        position = next((n for n, arg in enumerate(node.args) if isinstance(arg, Ref) and arg.id == id), -1)
        if node.op in _PRODUCTS:
            return _PRODUCTS[node.op].get(position)
        if node.op == "aten.t_copy.default":
            dim = self.summed_dim(node.results[0])
            return dim and -3 - dim
        # The chosen experts.
        is_gather = node.op == "aten.index.Tensor" and position == 0
        return self.summed_dim(node.results[0]) if is_gather else None
