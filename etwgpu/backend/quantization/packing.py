"""The constants of a quantized graph: whether they make sense, and their smallest form in a file."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from etwgpu.backend.nodes import arguments, op_name, origin
from etwgpu.errors import ExportError
from etwgpu.ir.dtype import DType

_DEQUANTIZE = ("torchao.dequantize_affine.", "quantized_decomposed.dequantize_")
_PRODUCTS = {"addmm", "bmm", "convolution", "embedding", "linear", "mm"}
_SCALED = ("torchao.", "quantized_decomposed.", "et_vk.q8ta_", "et_vk.linear_", "et_vk.embedding_")


def compact(node: Node, tensor: torch.Tensor) -> tuple[torch.Tensor, str, list[Any], dict[str, Any]] | None:
    """A smaller tensor to store for the placeholder `node`, and the op and arguments that restore it."""
    if (
        not tensor.numel()
        or not node.users
        or not all(op_name(u.target).startswith(_DEQUANTIZE) for u in node.users)
    ):
        return None
    roles = {name for user in node.users for name, value in arguments(user).items() if value is node}
    if roles <= {"zero_point", "zero_points"} and not tensor.any():
        return tensor.new_zeros([1] * tensor.dim()), "aten.expand_copy.default", [list(tensor.shape)], {}
    is_scale = roles <= {"scale", "scales"} and tensor.dtype == torch.float32
    if is_scale and fits_half(tensor) and tensor.half().float().equal(tensor):
        return tensor.half(), "aten._to_copy.default", [], {"dtype": DType.float32}
    if roles <= {"input", "w_int8"} and tensor.dtype == torch.int8 and tensor.dim() > 1:
        declared = all((arguments(user).get("quant_max") or 127) < 8 for user in node.users)
        if declared and tensor[0].numel() % 2 == 0 and tensor.min() >= -8 and tensor.max() < 8:
            pairs = (tensor.flatten(1) + 8).view(torch.uint8)
            return pairs[:, ::2] | pairs[:, 1::2] << 4, "etwgpu.unpack_int4.default", [list(tensor.shape)], {}
    return None


def halved(node: Node, tensor: torch.Tensor) -> tuple[torch.Tensor, str, list[Any], dict[str, Any]] | None:
    """Like `compact`, for `precision="f16"`: the matrices and filters that only get multiplied."""

    def multiplies(user: Node) -> bool:
        name = op_name(user.target).removeprefix("aten.").partition(".")[0]
        return all(map(multiplies, user.users)) if name == "permute_copy" else name in _PRODUCTS

    if tensor.dtype != torch.float32 or tensor.dim() < 2 or not all(map(multiplies, node.users)):
        return None
    half = tensor.half()
    return (half, "aten._to_copy.default", [], {"dtype": DType.float32}) if half.isfinite().all() else None


def fits_half(scales: torch.Tensor) -> bool:
    """Whether all are normal float16 numbers. A GPU may take smaller ones for zero."""
    half = torch.finfo(torch.float16)
    return bool(scales.min() >= half.smallest_normal and scales.max() <= half.max)


def check_scales(graph: Graph, weights: Mapping[Node, Any]) -> None:
    for node in graph.nodes:
        if node.op != "call_function" or not op_name(node.target).startswith(_SCALED):
            continue
        for name, value in arguments(node).items():
            value = weights.get(value) if isinstance(value, Node) else value
            if name.endswith(("scale", "scales")) and value is not None:
                scales = torch.as_tensor(value).flatten()
                # The Vulkan exporter pads a row of scales with up to three zeros.
                padding = 3 if name == "weight_scales" else 0
                good = (scales > 0) & scales.isfinite()
                good[max(len(scales) - padding, 1) :] |= scales[max(len(scales) - padding, 1) :] == 0
                if not good.all():
                    raise ExportError(
                        f"{layer(node)}: a {name} of {op_name(node.target)} is {scales[~good][0].item():g}, "
                        "but must be positive and finite. Look for NaN or infinity in the weights and "
                        "the calibration data."
                    )


def layer(node: Node) -> str:
    """The module that `node` belongs to. PT2E's own nodes belong to none, so a neighbour's stands in."""
    nearby = (origin(n)[0] for n in (node, *node.users, *node.all_input_nodes))
    return next(filter(None, nearby), node.name)
