"""Static int8 quantization through PT2E."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree
from torchao.quantization.pt2e import HistogramObserver, PerChannelMinMaxObserver, quantize_pt2e
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)

from etwgpu.backend.aliases import with_own_buffers
from etwgpu.backend.nodes import op_name
from etwgpu.backend.quantization import batch_norms
from etwgpu.backend.quantization.packing import layer
from etwgpu.errors import ExportError

# The dimension of the weight that has a scale for each of its entries.
_PRODUCTS = dict.fromkeys(["linear", "conv1d", "conv2d", "conv3d"], 0)
_PRODUCTS |= dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], 1)
# These fuse into the op before them, so there is nothing to round in between.
_ACTIVATIONS = {
    "relu",
    "relu6",
    "hardtanh",
    "hardswish",
    "hardsigmoid",
    "sigmoid",
    "silu",
    "gelu",
    "leaky_relu",
}
# These only pick or move values, so their result keeps the scale of their input.
_MOVES = {
    "max_pool1d",
    "max_pool2d",
    "pixel_shuffle",
    "pixel_unshuffle",
    "flatten",
    "view",
    "reshape",
    "dropout",
}
_MIXES = {
    "add",
    "mul",
    "cat",
    "mean",
    "avg_pool1d",
    "avg_pool2d",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
}

_SMALLEST_SCALE = 2.0**-24
_ACTIVATION = QuantizationSpec(
    torch.int8, HistogramObserver.with_args(eps=_SMALLEST_SCALE), -128, 127, torch.per_tensor_affine
)


class WgpuQuantizer(Quantizer):  # type: ignore[misc]
    """For torchao's `prepare_pt2e`: int8 activations, and int8 weights with a scale for each channel.

    Convolutions and linear layers multiply in int8. What lies between two of them stays int8 as well.
    All else stays float, such as a transformer's residual stream and the model's results.
    """

    def annotate(self, model: GraphModule) -> GraphModule:
        products = {node for node in model.graph.nodes if _is_product(node)}
        after = set(products)
        for node in model.graph.nodes:
            sources = _tensors(node)
            if _kind(node) in _ACTIVATIONS | _MOVES | _MIXES and sources and after.issuperset(sources):
                after.add(node)
        before = set(products)
        for node in reversed(model.graph.nodes):
            users = [user for user in node.users if _kind(user) != "sym_size"]
            if node in after and users and before.issuperset(users):
                before.add(node)
        for node in before:
            if node in products:
                x, weight = node.all_input_nodes[:2]
                observer = PerChannelMinMaxObserver.with_args(eps=_SMALLEST_SCALE)
                codes = QuantizationSpec(
                    torch.int8, observer, -127, 127, torch.per_channel_symmetric, _PRODUCTS[_kind(node)]
                )
                inputs = {x: _ACTIVATION, weight: codes}
                result = None
            elif _kind(node) in _ACTIVATIONS:
                continue
            else:
                inputs = dict.fromkeys(_tensors(node), _ACTIVATION)
                result = SharedQuantizationSpec((node.args[0], node)) if _kind(node) in _MOVES else None
            node.meta["quantization_annotation"] = QuantizationAnnotation(inputs, result, _annotated=True)
        return model

    def validate(self, model: GraphModule) -> None:
        batch_norms.check_folds(model)
        for node in filter(_is_product, model.graph.nodes):
            path = str(node.all_input_nodes[1].target)
            if not torch.fx.graph_module._get_attr(model, path).isfinite().all():
                raise ExportError(
                    f"{layer(node)}: the weight has NaN or infinity, so its scale is not finite."
                )


def _kind(node: Node) -> str:
    name = op_name(node.target) if node.op == "call_function" else ""
    return name.split(".")[1].removesuffix("_") if name.startswith("aten.") else ""


def _tensors(node: Node) -> list[Any]:
    return [source for source in node.all_input_nodes if isinstance(source.meta.get("val"), torch.Tensor)]


def _is_product(node: Node) -> bool:
    if _kind(node) not in _PRODUCTS:
        return False
    weight = node.args[1]
    return isinstance(weight, Node) and weight.op == "get_attr" and node.meta["val"].dtype == torch.float32


def calibrated(
    program: ExportedProgram, calibration: Sequence[Any] | None, dynamic_shapes: Any
) -> ExportedProgram:
    """`program` in int8, with the activation ranges that it has for the calls in `calibration`."""
    if not calibration:
        raise ExportError(
            "quantize='int8' learns the range of each activation from data. Pass calibration=[...] with some "
            "typical inputs, each like the example, or use quantize='int8-weights', which needs none."
        )
    args, kwargs = program.example_inputs
    module = with_own_buffers(program)
    batch_norms.unshare(module)
    first = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        observed = quantize_pt2e.prepare_pt2e(module, WgpuQuantizer())
        for number, sample in enumerate(calibration):
            _observe(observed, number, sample, kwargs)
        for name, buffer in observed.named_buffers():
            buffer.copy_(first.get(name, buffer))
        converted = quantize_pt2e.convert_pt2e(observed)
        return torch.export.export(converted, args, kwargs, dynamic_shapes=dynamic_shapes or _shapes(program))


def _observe(module: GraphModule, number: int, sample: Any, kwargs: dict[str, Any]) -> None:
    if isinstance(sample, dict):
        call: tuple[tuple[Any, ...], dict[str, Any]] = ((), sample)
    else:
        call = (tuple(sample) if isinstance(sample, list | tuple) else (sample,), kwargs)
    if not all(x.isfinite().all() for x in pytree.tree_leaves(call) if isinstance(x, torch.Tensor)):
        raise ExportError(f"calibration[{number}] has NaN or infinity, so no scale would be finite.")
    try:
        module(*pytree.tree_map_only(torch.Tensor, torch.clone, call[0]), **call[1])
    except Exception as error:
        raise ExportError(f"calibration[{number}] does not fit the model: {error}") from error


def _shapes(program: ExportedProgram) -> ShapesCollection:
    """The dynamic sizes of a program that came without its `dynamic_shapes`."""
    shapes = ShapesCollection()
    names = set(program.graph_signature.user_inputs)
    values = [
        node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in names
    ]
    given = [x for x in pytree.tree_leaves(program.example_inputs) if isinstance(x, torch.Tensor)]
    for tensor, value in zip(given, (value for value in values if isinstance(value, torch.Tensor))):
        dims: dict[int, Any] = {}
        for dim, size in enumerate(value.shape):
            if isinstance(size, torch.SymInt) and (bounds := program.range_constraints.get(size.node.expr)):
                most = int(bounds.upper) if bounds.upper.is_Integer else None
                dims[dim] = Dim.DYNAMIC(min=int(bounds.lower), max=most)
        shapes[tensor] = dims
    return shapes
