"""Takes rows from the input of the last layers instead of from their result, where nothing else needs it.

A language model gives logits for every position, of which its caller usually wants the last.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from etwgpu.ir.graph import Graph, Node, Ref
from etwgpu.ir.tensor import Tensor
from etwgpu.ops.registry import flat

_CUTS = {"aten.select_copy.int", "aten.slice_copy.Tensor"}
_PER_ELEMENT = {
    *("_to_copy", "_to_dim_order_copy", "_clone_dim_order", "clone", "alias_copy"),
    *("add", "sub", "mul", "div", "pow", "rsqrt", "tanh", "relu", "gelu", "silu", "sigmoid"),
}
_LINEAR = "aten.linear.default"
# Whether, with these arguments after the first, the op works along the last dimension alone.
_PER_ROW: dict[str, Callable[..., bool]] = {
    _LINEAR: lambda weight, bias=None: weight.rank == 2 and (bias is None or bias.rank <= 1),
    "aten.mean.dim": lambda dims=None, *_: dims == [-1],
    "aten.native_layer_norm.default": lambda shape, *_: len(shape) == 1,
    "aten.rms_norm.default": lambda shape, *_: len(shape) == 1,
}
MAX_NODES = 64


def _reads(*values: Any) -> list[int]:
    return [value.id for value in flat(values) if isinstance(value, Ref)]


def regions(graph: Graph, outputs: Sequence[int] | None) -> dict[int, dict[int, int]]:
    """By the position of a slice or select: the values that lead only to it, with their nodes' positions."""
    wanted = graph.outputs if outputs is None else [graph.outputs[n] for n in outputs]
    readers = Counter(_reads(wanted, [state.update for state in graph.states]))
    for node in reversed(graph.nodes):
        if (
            any(readers[result] for result in node.results if result is not None)
            and "sym_size" not in node.op
        ):
            readers.update(_reads(node.args, list(node.kwargs.values())))
    makers = {node.results[0]: n for n, node in enumerate(graph.nodes) if node.results}

    found = {}
    for position, cut in enumerate(graph.nodes):
        region, inside = dict[int, int](), Counter(_reads(cut.args[:1]) if cut.op in _CUTS else ())
        while (waiting := [value for value in inside if value in makers]) and len(region) < MAX_NODES:
            value = max(waiting, key=makers.__getitem__)
            node = graph.nodes[makers[value]]
            known = node.op in _PER_ROW or _PER_ELEMENT & set(node.op.split("."))
            others = any(readers[result] for result in node.results[1:] if result is not None)
            if inside.pop(value) == readers[value] and known and not others:
                region[value] = makers[value]
                inside.update(_reads(node.args[: 1 if node.op in _PER_ROW else None]))
        if any(graph.nodes[n].op == _LINEAR for n in region.values()):
            found[position] = region
    return found


def pruned(
    graph: Graph,
    cut: Node,
    region: Mapping[int, int],
    resolve: Callable[[Any], Any],
    call: Callable[[Node, Sequence[Any], int | None], list[Any]],
) -> Tensor | None:
    """The result of `cut`, from the same rows of what its region reads, or None if it takes no rows.

    `call` runs a node on other arguments, and credits the work to a position.
    """
    whole, *rest = resolve(cut.args)
    dim = whole.axis(rest[0] if rest else resolve(cut.kwargs.get("dim", 0)))
    if dim >= whole.rank - 1 or whole.shape[dim] == 1:
        return None

    def has_rows(x: Any) -> bool:
        return isinstance(x, Tensor) and x.rank == whole.rank and x.shape[dim] == whole.shape[dim]

    def spans_rows(x: Any) -> bool:
        return isinstance(x, Tensor) and x.rank >= whole.rank - dim and x.shape[dim - whole.rank] != 1

    @cache
    def rows(value: int) -> Tensor:
        if value in region:
            node = graph.nodes[region[value]]
            args = resolve(node.args)
            if node.op in _PER_ROW:
                fits, count = not node.kwargs and has_rows(args[0]) and _PER_ROW[node.op](*args[1:]), 1
            else:
                plain = not _reads(list(node.kwargs.values()))
                fits, count = plain and all(has_rows(x) for x in args if spans_rows(x)), len(args)
            if fits:
                pairs = zip(node.args[:count], args)
                args[:count] = [rows(*_reads(ref)) if has_rows(x) else x for ref, x in pairs]
                made: Tensor = call(node, args, region[value])[0]
                return made
        taken: Tensor = call(cut, [resolve(Ref(value)), *rest], None)[0]
        return taken if taken.rank == whole.rank else taken.unsqueeze(dim)

    result = rows(*_reads(cut.args[0]))
    return result.without(dim) if "select" in cut.op else result
