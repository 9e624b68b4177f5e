"""An exported program as a Graph."""

import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.export.graph_signature import InputSpec as TorchInputSpec

from etwgpu.backend import guards
from etwgpu.backend.buffers import buffer_name, stored_tensor
from etwgpu.backend.from_sympy import Translator, dimensions, plain_symbols
from etwgpu.backend.nodes import origin, unwrapped
from etwgpu.backend.quantization import packing
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, StateSpec, TensorType, WeightSpec
from etwgpu.serialization import checks

# Eager takes a second operand of these that has no dimensions at its own precision.
SCALING_OPS = ("aten.mul.Tensor", "aten.div.Tensor", "aten.div.Tensor_mode")
HALVES = (torch.float16, torch.bfloat16)


class GraphBuilder:
    """Builds one Graph.

    Args:
        store: Keeps a weight's contents, and gives their key.
        shared: The name in the file of each buffer that some method writes to.

    Attributes:
        buffers: The name of each constant that is a buffer, by id. Another method may write to it.
        debug_handles: ExecuTorch's handle for each node, by position.
    """

    def __init__(
        self,
        store: Callable[[torch.Tensor], str],
        shared: Mapping[str, str],
        precision: str = "f32",
        narrow_f64: bool = False,
    ) -> None:
        self.graph = Graph(precision=precision)
        self.buffers: dict[int, str] = {}
        self.debug_handles: dict[int, tuple[int]] = {}
        self._store = store
        self._shared = shared
        self._translator = Translator(narrow_f64)
        self._values: dict[fx.Node, Any] = {}
        self._ids = itertools.count()

    def build(self, program: ExportedProgram) -> Graph:
        signature = program.graph_signature
        specs = dict(zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
        given = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        stored = {node: stored_tensor(program, spec) for node, spec in specs.items() if node not in given}
        packing.check_scales(program.graph, stored)
        written = {spec.target for spec in signature.output_specs if spec.kind == OutputKind.BUFFER_MUTATION}
        self._translator.roots = plain_symbols(node.meta["val"] for node in given)

        for node, spec in specs.items():
            if node in stored:
                self._values[node] = self._stored(node, spec, stored[node], spec.target in written)
            else:
                self._values[node] = self._input(node)
        self._check_guards(program, [node.meta["val"] for node in given])
        for node in program.graph.nodes:
            if node.target is operator.getitem:
                self._values[node] = self._values[node.args[0]][node.args[1]]
            elif node.op == "call_function":
                self._values[node] = self._call(node)

        updates = {}
        results = self._argument(program.graph.output_node().args[0])
        for value, output in zip(results, signature.output_specs, strict=True):
            if output.kind == OutputKind.BUFFER_MUTATION:
                updates[output.target] = value
            else:
                self.graph.outputs.append(value)
        self.graph.states = [
            replace(state, name=self._shared.get(state.name, state.name), update=updates[state.name])
            for state in self.graph.states
        ]
        return self.graph

    def _argument(self, value: Any) -> Any:
        return self._translator.argument(value, self._values.__getitem__)

    def _add(self, op: str, *args: Any, **kwargs: Any) -> Ref:
        id = next(self._ids)
        self.graph.nodes.append(Node(op, args, kwargs, (id,)))
        return Ref(id)

    def _check_guards(self, program: ExportedProgram, inputs: list[Any]) -> None:
        """Makes a call fail at sizes for which the model's code would have gone another way."""
        sizes = {size.node.expr: size for size in dimensions(inputs) if size.node.expr.is_Symbol}
        for condition, line in guards.guards(program):
            if guards.is_computable(condition, sizes):
                holds = guards.compute(condition, lambda symbol: self._argument(sizes[symbol]), self._add)
                message = f"this file holds the model only for sizes that go the example's way at {line}"
                self.graph.nodes.append(Node("aten._assert_scalar.default", (holds, message), {}, ()))

    def _input(self, node: fx.Node) -> Ref:
        given = self._argument(node.meta["val"])
        if isinstance(given, TensorType) and given.dtype is DType.float64:
            # A scale that another delegate chose.
            given = replace(given, dtype=DType.float32)
        id = next(self._ids)
        self.graph.inputs.append(InputSpec(id, node.name, given))
        return Ref(id)

    def _stored(self, node: fx.Node, spec: TorchInputSpec, tensor: torch.Tensor, written: bool) -> Ref:
        kind = self._translator.tensor(tensor)
        tensor = tensor.detach().to("cpu", getattr(torch, kind.dtype.name))
        name = buffer_name(spec)
        if written:
            id = next(self._ids)
            key = "" if is_zeros(tensor) else self._store(tensor)
            self.graph.states.append(StateSpec(id, name, key, kind))
            return Ref(id)
        if tensor.dim() == 0 and not name and not tensor.is_complex():
            # As a literal it folds into its consumer's shader, and takes up no binding.
            return self._add("aten.scalar_tensor.default", tensor.item(), dtype=kind.dtype)
        if name in self._shared:
            weight = self._weight(tensor)
            self.buffers[weight.id] = self._shared[name]
            return weight
        compact = packing.compact(node, tensor)
        if compact is None and self.graph.precision == "f16":
            compact = packing.halved(node, tensor)
        if compact is not None:
            data, op, args, kwargs = compact
            return self._add(op, self._weight(data), *args, **kwargs)
        weight = self._weight(tensor)
        self.buffers[weight.id] = name
        return weight

    def _weight(self, tensor: torch.Tensor) -> Ref:
        id = next(self._ids)
        self.graph.constants.append(WeightSpec(id, self._store(tensor), self._translator.tensor(tensor)))
        return Ref(id)

    def _call(self, node: fx.Node) -> Any:
        op, positional, named = unwrapped(node)
        args = tuple(self._argument(positional))
        kwargs = {name: self._argument(arg) for name, arg in named.items()}
        if op == "aten.arange.start_step":
            args = _counted(args, node.meta["val"].shape[0])
        widened = op in SCALING_OPS and _scales_a_half(node)
        if widened:
            args = (self._add("aten._to_copy.default", args[0], dtype=DType.float32), *args[1:])

        result = self._result(node)
        ids = tuple(ref and ref.id for ref in checks.flat([result]))
        if "debug_handle" in node.meta:
            self.debug_handles[len(self.graph.nodes)] = (node.meta["debug_handle"],)
        self.graph.nodes.append(Node(op, args, kwargs, ids, *origin(node)))
        if widened:
            return self._add("aten._to_copy.default", result, dtype=self._argument(node.meta["val"].dtype))
        return result

    def _result(self, node: fx.Node) -> Ref | list[Ref | None]:
        value = node.meta.get("val")
        if not isinstance(value, list | tuple):
            return Ref(next(self._ids)) if value is not None or node.users else []
        picks = {user.args[1] for user in node.users if user.target is operator.getitem}
        whole = any(user.target is not operator.getitem for user in node.users)
        used = [whole or i in picks or i - len(value) in picks for i in range(len(value))]
        return [Ref(next(self._ids)) if wanted else None for wanted in used]


def contents(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of the tensor's elements, in plain order."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([tensor.numel()], [1]).view(torch.uint8)


def is_zeros(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or not contents(tensor).numpy().any()


def _counted(args: tuple[Any, ...], length: int | torch.SymInt) -> tuple[Any, ...]:
    """Releases of torch count a range of integers differently if its bounds have fractions."""
    start, end, step = (*args, 1)[:3]
    numbers = all(isinstance(bound, int | float) for bound in (start, end, step))
    if numbers and isinstance(length, int) and isinstance(start + end + step, float):
        return start, start + max(length - 0.5, 0) * step, step
    return args


def _scales_a_half(node: fx.Node) -> bool:
    factor = node.args[1].meta["val"] if isinstance(node.args[1], fx.Node) else None
    is_wider = isinstance(factor, torch.Tensor) and factor.dim() == 0 and factor.dtype not in HALVES
    return is_wider and node.meta["val"].dtype in HALVES
