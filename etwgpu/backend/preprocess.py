"""The ExecuTorch backend: a partition of the edge graph becomes a blob and named data."""

import hashlib
import itertools
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from etwgpu.backend.quantization import packing
from etwgpu.backend.signature import buffer_name
from etwgpu.backend.values import Translator, origin, plain_symbols, unwrapped
from etwgpu.ir.dtype import DType
from etwgpu.ir.graph import Graph, InputSpec, Node, Ref, StateSpec, WeightSpec
from etwgpu.serialization import blob, checks

# The partitioner leaves the method's Signature in the meta of one node, under this key.
SIGNATURE = "etwgpu_signature"
ALIGNMENT = 64


@dataclass(frozen=True)
class Settings:
    """What the partitioner tells the backend. `data_file` names a .ptd for the weights."""

    precision: str = "f32"
    narrow_f64: bool = False
    data_file: str = ""

    def compile_specs(self) -> list[CompileSpec]:
        return [CompileSpec(key, str(value).encode()) for key, value in vars(self).items() if value]

    @staticmethod
    def of(specs: list[CompileSpec]) -> "Settings":
        given = {spec.key: bytes(spec.value).decode() for spec in specs}
        return Settings(given.get("precision", "f32"), "narrow_f64" in given, given.get("data_file", ""))


class WgpuBackend(BackendDetails):  # type: ignore[misc]
    @classmethod
    def copy_exported_program_for_preprocess(cls, program: ExportedProgram, specs: Any) -> ExportedProgram:
        """Nothing here changes the program, so its weights need no copy."""
        return program

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        builder = _Builder(edge_program, Settings.of(compile_specs))
        return PreprocessResult(
            processed_bytes=blob.write(builder.blob),
            debug_handle_map=builder.debug_handles,
            data_store_output=builder.store.get_named_data_store_output(),
        )


class _Builder:
    def __init__(self, program: ExportedProgram, settings: Settings) -> None:
        self.program, self.settings = program, settings
        self.graph = Graph(precision=settings.precision)
        self.blob = blob.Blob(self.graph)
        self.store = NamedDataStore()
        self.debug_handles: dict[int, tuple[int]] = {}
        self.values: dict[fx.Node, Any] = {}
        self.ids = itertools.count()

        placeholders = program.graph.find_nodes(op="placeholder")
        specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        weights = {**program.constants, **program.state_dict}
        packing.check_scales(program.graph, {node: weights.get(s.target) for node, s in specs.items()})
        given = [node.meta["val"] for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
        self.translator = Translator(settings.narrow_f64, plain_symbols(given))
        for node, spec in specs.items():
            self.values[node] = self.placeholder(node, spec)
        for node in program.graph.nodes:
            self.blob.signature = node.meta.get(SIGNATURE, self.blob.signature)
            if node.target is operator.getitem:
                self.values[node] = self.values[node.args[0]][node.args[1]]
            elif node.op == "call_function":
                self.values[node] = self.call(node)
        self.outputs(self.argument(program.graph.output_node().args[0]))

    def argument(self, value: Any) -> Any:
        return self.translator.argument(value, self.values.__getitem__)

    def placeholder(self, node: fx.Node, spec: Any) -> Ref:
        id, program, half = next(self.ids), self.program, self.settings.precision == "f16"
        if spec.kind == InputKind.USER_INPUT:
            given = self.argument(node.meta["val"])
            if getattr(given, "dtype", None) is DType.float64:  # A scale that another delegate chose.
                given = replace(given, dtype=DType.float32)
            self.graph.inputs.append(InputSpec(id, node.name, given))
            return Ref(id)
        tensor = (program.state_dict if spec.target in program.state_dict else program.constants)[spec.target]
        kind, name = self.translator.tensor(tensor), buffer_name(spec)
        tensor = tensor.detach().to("cpu", getattr(torch, kind.dtype.name))
        if spec.target in program.graph_signature.buffers_to_mutate.values():
            self.graph.states.append(StateSpec(id, spec.target, self.data(tensor, skip_zeros=True), kind))
        elif tensor.dim() == 0 and not name and not tensor.is_complex():
            # As a literal it folds into its consumer's shader, and takes up no binding.
            literal = Node("aten.scalar_tensor.default", (tensor.item(),), {"dtype": kind.dtype}, (id,))
            self.graph.nodes.append(literal)
        elif compact := packing.compact(node, tensor) or (half and packing.halved(node, tensor)):
            data, op, args, kwargs = compact
            self.graph.constants.append(WeightSpec(id, self.data(data), self.translator.tensor(data)))
            self.graph.nodes.append(Node(op, (Ref(id), *args), kwargs, (id := next(self.ids),)))
        else:
            self.graph.constants.append(WeightSpec(id, self.data(tensor), kind))
            self.blob.buffers[id] = name
        return Ref(id)

    def data(self, tensor: torch.Tensor, skip_zeros: bool = False) -> str:
        """Store the tensor under a key made from its contents, so that equal weights are kept once."""
        if not tensor.numel():
            return ""
        raw = tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
        contents = raw.view(torch.uint8).numpy()
        if skip_zeros and not contents.any():
            return ""
        key = hashlib.sha256(contents.data).hexdigest()[:32]
        if key not in self.store.key_to_buffer_idx:
            self.store.add_named_data(key, contents.tobytes(), ALIGNMENT, self.settings.data_file or None)
        return key

    def call(self, node: fx.Node) -> Any:
        value = node.meta.get("val")
        if isinstance(value, list | tuple):
            picks = {user.args[1] for user in node.users if user.target is operator.getitem}
            whole = any(user.target is not operator.getitem for user in node.users)
            used = [whole or i in picks or i - len(value) in picks for i in range(len(value))]
            result: Any = [Ref(next(self.ids)) if wanted else None for wanted in used]
        else:
            result = Ref(next(self.ids)) if value is not None or node.users else []
        results = tuple(ref and ref.id for ref in checks.flat([result]))
        op, positional, named = unwrapped(node)
        args, kwargs = (
            tuple(self.argument(positional)),
            {name: self.argument(arg) for name, arg in named.items()},
        )
        if op == "aten.arange.start_step" and isinstance(length := node.meta["val"].shape[0], int):
            # Releases of torch count a range of integers differently if its bounds have fractions.
            start, end, step = (*args, 1)[:3]
            args = (
                (start, start + max(length - 0.5, 0) * step, step)
                if isinstance(start + end + step, float)
                else args
            )
        if "debug_handle" in node.meta:
            self.debug_handles[len(self.graph.nodes)] = (node.meta["debug_handle"],)
        self.graph.nodes.append(Node(op, args, kwargs, results, *origin(node)))
        return result

    def outputs(self, values: list[Any]) -> None:
        updates = {}
        for value, spec in zip(values, self.program.graph_signature.output_specs, strict=True):
            if spec.kind == OutputKind.BUFFER_MUTATION:
                updates[spec.target] = value
            else:
                self.graph.outputs.append(value)
        self.graph.states = [replace(state, update=updates[state.name]) for state in self.graph.states]
