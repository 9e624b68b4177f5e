"""Batch norms that `prepare_pt2e` folds wrongly.

It folds each into the weight of the layer before it, whoever else uses that weight or that layer's result.
"""

import collections
from typing import Any

import torch
from torch.fx import GraphModule, Node

from etwgpu.backend import workarounds
from etwgpu.backend.nodes import op_name, origin
from etwgpu.backend.quantization.packing import layer
from etwgpu.errors import ExportError

_UNSHARED = "etwgpu_unshared"
_NORMS = ("aten.batch_norm.default", "aten._native_batch_norm_legit_no_training.default")


def _takes_a_norm(node: Node) -> bool:
    return op_name(node.target).startswith(("aten.conv", "aten.linear.")) and node.op == "call_function"


def unshare(module: GraphModule) -> None:
    """Gives each layer before a batch norm weights of its own, or keeps the two from being folded."""
    graph = module.graph
    for norm in [node for node in graph.nodes if op_name(node.target) in _NORMS]:
        product = norm.all_input_nodes[0]
        folded = product.all_input_nodes[0] if op_name(product.target) in _NORMS else product
        if not _takes_a_norm(folded):
            continue
        weights = [weight for weight in product.args[1:3] if isinstance(weight, Node)]
        readers = [user for user in product.users if op_name(user.target) != "aten.sym_size.int"]
        if folded is not product or len(readers) > 1 or any(weight.op != "get_attr" for weight in weights):
            with graph.inserting_before(norm):
                copy = graph.call_function(torch.ops.aten.clone.default, (product,))
            copy.meta = dict(product.meta)
            norm.replace_input_with(product, copy)
            continue
        for weight in weights:
            if len(weight.users) > 1:
                product.replace_input_with(weight, _duplicate(module, weight, product))
    module.meta[_UNSHARED] = True
    module.recompile()


def _duplicate(module: GraphModule, weight: Node, user: Node) -> Node:
    name = f"{weight.name}_of_{user.name}"
    tensor = torch.fx.graph_module._get_attr(module, str(weight.target))
    module.register_parameter(name, torch.nn.Parameter(tensor.detach(), requires_grad=False))
    with module.graph.inserting_before(user):
        node = module.graph.get_attr(name)
    node.meta = dict(weight.meta)
    return node


def check_folds(module: GraphModule) -> None:
    """Refuses a module in which `prepare_pt2e` has folded one use's batch norm into a shared weight."""
    if module.meta.get(_UNSHARED):
        return
    norms: dict[Node, str] = {}
    waiting: list[Node] = []
    for node in workarounds.nodes_ever_in(module.graph):
        if _takes_a_norm(node) and not node._erased:
            waiting.append(node)
        elif op_name(node.target) in _NORMS and node._erased:
            # An erased node has lost its arguments, but has the shape of the layer that it followed.
            product = next((p for p in reversed(waiting) if _shape(p) == _shape(node)), None)
            if product is not None:
                waiting.remove(product)
                norms[product] = origin(node)[0] or node.name
    uses: dict[Any, list[Node]] = collections.defaultdict(list)
    for node in filter(_takes_a_norm, module.graph.nodes):
        uses[node.args[1]].append(node)
    for products in uses.values():
        if len({norms.get(product) for product in products}) > 1:
            raise ExportError(
                f"{layer(products[0])}: this layer is used several times, not always with the same batch "
                f"norm, and prepare_pt2e has folded the first into all its uses. Give each use a "
                f"copy.deepcopy of the layer, or use etwgpu.export(..., quantize='int8'), which does that."
            )


def _shape(node: Node) -> str:
    value = node.meta["val"]
    return str((value[0] if isinstance(value, list | tuple) else value).shape)
