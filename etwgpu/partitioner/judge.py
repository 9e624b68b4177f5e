"""Asks the op registry whether the GPU can run an fx node."""

import operator
from typing import Any

import torch
from torch.fx import Node

from etwgpu import ops
from etwgpu.backend.from_sympy import Translator
from etwgpu.backend.nodes import op_name, unwrapped
from etwgpu.errors import Unsupported
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import TensorType
from etwgpu.serialization import checks


class Judge:
    """For the nodes of one trace. Layers repeat, so it keeps its `verdicts`, which traces may share."""

    def __init__(self, narrow_f64: bool, verdicts: dict[Any, str | None]) -> None:
        self._translator = Translator(narrow_f64)
        self._verdicts = verdicts

    def refusal(self, node: Node) -> str | None:
        name, positional, named = unwrapped(node)
        try:
            self._argument(node.meta.get("val"))
            args = self._argument(positional)
            kwargs = {key: self._argument(arg) for key, arg in named.items()}
        except Unsupported as error:
            return str(error)
        # The text tells 1 from 1.0, and the types tell symbols of equal name apart.
        key = (name, repr((args, kwargs)), *checks.flat([args, *kwargs.values()]))
        if key not in self._verdicts:
            self._verdicts[key] = ops.refusal(name, tuple(args), kwargs)
        return self._verdicts[key]

    def _argument(self, value: Any) -> Any:
        return self._translator.argument(value, self._described)

    def _described(self, source: Node) -> Any:
        if isinstance(value := source.meta.get("val"), torch.SymFloat):
            # The host works out a float that follows from sizes, just as it does a fixed one.
            of_sizes = all(symbol.is_integer for symbol in value.node.expr.free_symbols)
            return 1.5 if of_sizes else TensorType(DType.float32, ())
        found = self._argument(value)
        widened = _chooses_scales(source) and found.dtype is DType.float64
        return TensorType(DType.float32, found.shape) if widened else found


def _chooses_scales(node: Node) -> bool:
    """Such a scale is computed in float32 and only then widened, so the GPU loses nothing of it."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else None
    return source is not None and op_name(source.target).startswith("quantized_decomposed.choose_qparams")
