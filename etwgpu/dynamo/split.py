"""Cuts a graph into regions for the GPU, with what must stay in eager between them."""

import collections
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.utils.fuser_utils import fuse_by_partitions
from torch.utils import _pytree as pytree

from etwgpu.backend.nodes import arguments, base, op_name, unwrapped
from etwgpu.dynamo.notices import say_once
from etwgpu.dynamo.options import Options
from etwgpu.dynamo.region import Region
from etwgpu.partitioner import grouping
from etwgpu.partitioner.judge import Judge

_REGION = "region_"
_SEE_MEMORY = ("aten.as_strided", "aten.sym_stride", "aten.sym_storage_offset")


def with_regions(module: GraphModule, lasting: Collection[int], options: Options) -> GraphModule:
    """`lasting` has the positions of the inputs that are the model's own, and that the graph leaves alone."""
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    weights = {placeholders[i] for i in lasting if isinstance(placeholders[i].meta.get("val"), torch.Tensor)}
    weights.update(graph.find_nodes(op="get_attr"))
    judge = Judge(options.narrow_f64, {})
    aliasing = _aliasing(graph)

    def refusal(node: Node) -> str | None:
        if node in aliasing:
            return "it is about memory"
        reason = _torch_only(node) or judge.refusal(node)
        if reason and _computes(node):
            say_once(f"{unwrapped(node)[0]} runs in eager: {reason}.")
        return reason

    groups, _ = grouping.delegates(graph, weights, refusal)
    worthwhile: list[dict[Node, Any]] = [dict.fromkeys(g) for g in groups if any(map(_computes, g))]
    fuse_by_partitions(module, worthwhile, _REGION, always_return_tuple=True)
    names = {node.name for node in weights}
    for node in [node for node in module.graph.nodes if node.op == "call_module"]:
        fixed = [position for position, source in enumerate(node.args) if source.name in names]
        region = Region(getattr(module, node.target), fixed, options)
        # A module's call would take longer.
        with module.graph.inserting_before(node):
            node.replace_all_uses_with(module.graph.call_function(region.as_function(), node.args))
        module.graph.erase_node(node)
    module.recompile()
    return module


def _computes(node: Node) -> bool:
    """Whether it makes a tensor that is no view."""
    made = pytree.tree_leaves(node.meta.get("val"))
    is_part = node.target is operator.getitem
    return not is_part and base(node) is node and any(isinstance(x, torch.Tensor) for x in made)


def _torch_only(node: Node) -> str | None:
    values = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    for value in values:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return f"its tensors are on {value.device}, and only those on the CPU are taken"
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if is_seeded and ("attention" not in op_name(node.target) or arguments(node).get("dropout_p")):
        return "its random numbers must come from torch's generator"
    return None


def _aliasing(graph: Graph) -> set[Node]:
    """The views that must stay views: an op looks at their memory, or the caller may see it shared."""
    found = {node for node in graph.nodes if op_name(node.target).startswith(_SEE_MEMORY)}
    ends = [node.all_input_nodes[0] for node in found]
    results = graph.output_node().all_input_nodes
    sharers = collections.Counter(map(base, results))
    ends += [node for node in results if sharers[base(node)] > 1 or base(node).op != "call_function"]
    for node in ends:
        while base(node) is not node:
            found.add(node)
            node = node.all_input_nodes[0]
    return found
