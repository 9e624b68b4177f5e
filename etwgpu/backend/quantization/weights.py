"""What `export(quantize=...)` does to a program. The result runs in eager too, as its own reference."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torchao.quantization.quant_primitives  # noqa: F401 (defines torch.ops.torchao)
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node

from etwgpu.backend.draft import Draft
from etwgpu.backend.nodes import op_name
from etwgpu.backend.quantization.packing import fits_half, layer
from etwgpu.errors import ExportError

MODES = ("int8", "int8-weights", "int4", "8da4w")
GROUP_SIZES = (32, 64, 128, 256)
# Which argument of an op is its weight, and whether that has a column for each output.
_WEIGHTS = {
    "aten.linear.default": (1, False),
    "aten.embedding.default": (0, False),
    "aten.addmm.default": (2, True),
    "aten.mm.default": (1, True),
    "aten.matmul.default": (1, True),
}
_CONVOLUTIONS = {f"aten.conv{n}d.{form}": (1, False) for n in "123" for form in ("default", "padding")}
_ao = torch.ops.torchao


def quantized(
    program: ExportedProgram,
    mode: str,
    calibration: Sequence[Any] | None = None,
    group_size: int = 32,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """A quantized copy of `program`. The arguments are those of `etwgpu.export`."""
    if mode not in MODES:
        raise ExportError(f"quantize is {mode!r}, but must be None or one of {', '.join(map(repr, MODES))}.")
    if group_size not in GROUP_SIZES:
        raise ExportError(f"group_size is {group_size!r}, but must be one of {GROUP_SIZES}.")
    if mode == "int8":
        from etwgpu.backend.quantization.pt2e import calibrated

        return calibrated(program, calibration, dynamic_shapes)
    with torch.no_grad():
        return _Rewrite(program, mode, group_size).result()


class _Rewrite(Draft):
    def __init__(self, program: ExportedProgram, mode: str, group_size: int) -> None:
        super().__init__(program)
        self.mode = mode
        self.group_size = group_size

    def result(self) -> ExportedProgram:
        table = _WEIGHTS | (_CONVOLUTIONS if self.mode == "int8-weights" else {})
        uses = defaultdict(list)
        for node in self.graph.nodes:
            position, transposed = table.get(op_name(node.target), (None, False))
            if position is None or not (spec := self.specs.get(node.args[position])):
                continue
            weight = self.state_dict[spec.target] if spec.kind == InputKind.PARAMETER else None
            if type(weight) is not torch.nn.Parameter or not weight.is_floating_point():
                continue
            if weight.numel() and (weight.dim() == 2 or "conv" in node.name):
                # Tied weights are one tensor under several names.
                uses[weight.data_ptr(), weight.shape, weight.stride(), transposed].append((node, position))
        for (*_, transposed), users in uses.items():
            self.replace(users, transposed)
        for node, spec in list(self.specs.items()):
            if spec.kind == InputKind.PARAMETER and not node.users:
                self.remove(node)
        return self.finish()

    def replace(self, users: list[tuple[Node, int]], transposed: bool) -> None:
        source: Any = users[0][0].args[users[0][1]]
        weight = self.state_dict[str(self.specs[source].target)]
        weight = weight.T if transposed else weight
        high = 127 if self.mode == "int8-weights" else 7
        block = [1, *weight.shape[1:]] if high == 127 else [1, self.group_size]
        if weight.shape[1] % block[1]:
            raise ExportError(
                f"{layer(users[0][0])}: the weight has {weight.shape[1]} inputs, which do not divide "
                f"into groups of {self.group_size}. Pass a group_size that fits, or quantize='int8-weights'."
            )
        codes, scales = (self.parameter(source, *part) for part in _rounded(weight, block, high).items())
        for node, position in users:
            with self.graph.inserting_before(node):
                arguments = (codes, block, scales, None, torch.int8, -high - 1, high, weight.dtype)
                value = self.call(node, _ao.dequantize_affine.default, *arguments)
                node.update_arg(
                    position, self.call(node, torch.ops.aten.t.default, value) if transposed else value
                )
                if self.mode == "8da4w" and position:
                    node.update_arg(position - 1, self.per_token(node, node.args[position - 1]))

    def parameter(self, beside: Node, suffix: str, tensor: torch.Tensor) -> Node:
        with self.graph.inserting_after(beside):
            node: Node = self.graph.placeholder(f"{beside.name}_{suffix}")
        node.target = node.name
        name = f"{self.specs[beside].target}_{node.name.removeprefix(beside.name + '_')}"
        self.state_dict[name] = torch.nn.Parameter(tensor, requires_grad=False)
        node.meta["val"] = beside.meta["val"].fake_mode.from_tensor(self.state_dict[name], static_shapes=True)
        self.specs[node] = InputSpec(InputKind.PARAMETER, TensorArgument(node.name), name)
        return node

    def per_token(self, user: Node, x: Any) -> Node:
        """`x` rounded to 8 bits, with a scale and a zero point for each row."""
        value = x.meta["val"]
        block = [1] * (value.dim() - 1) + [int(value.shape[-1])]
        span = (torch.int8, -128, 127)
        both = self.call(
            user, _ao.choose_qparams_affine.default, x, "ASYMMETRIC", block, *span, None, None, torch.int8
        )
        found = [self.call(user, operator.getitem, both, n) for n in range(2)]
        codes = self.call(user, _ao.quantize_affine.default, x, block, *found, *span)
        return self.call(user, _ao.dequantize_affine.default, codes, block, *found, *span, value.dtype)


def _rounded(weight: torch.Tensor, block: list[int], high: int) -> dict[str, torch.Tensor]:
    """The codes and scales of torchao's symmetric scheme. Int4's many scales keep float16's digits only."""
    groups = weight.reshape(-1, torch.Size(block).numel())
    codes, scales = torch.empty(groups.shape, dtype=torch.int8), torch.empty(len(groups), 1)
    # A piece at a time stays in the cache.
    piece = max((1 << 22) // groups.shape[1], 1)
    for values, code, scale in zip(groups.split(piece), codes.split(piece), scales.split(piece)):
        largest = values.abs().amax(1, keepdim=True).float()
        scale.copy_(torch.where(largest == 0, 1, (largest / (high + 0.5)).clamp(min=2.0**-126)))
        code.copy_((values * (1 / scale)).round_().clamp_(-high - 1, high))
    if high == 7 and fits_half(scales):
        scales = scales.half().float()
    return {
        "codes": codes.view(weight.shape),
        "scales": scales.view([n // b for n, b in zip(weight.shape, block)]),
    }
