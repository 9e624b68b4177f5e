"""The ExecuTorch backend: a partition of the edge graph becomes a blob and named data."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from etwgpu.backend import stand_ins
from etwgpu.backend.buffers import shared_names
from etwgpu.backend.from_fx import GraphBuilder, contents
from etwgpu.backend.signature import PartitionedMethod
from etwgpu.serialization import blob

# ExecuTorch shows a backend only its partitions. So the partitioner leaves a PartitionedMethod in the
# meta of one node of each method, under this key, and the delegate of that node carries the Signature.
METHOD = "etwgpu_method"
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


class WeightWriter:
    """Keeps each tensor under a key made from its contents, so that equal weights are stored once."""

    def __init__(self, store: NamedDataStore, data_file: str) -> None:
        self.store = store
        self.data_file = data_file or None

    def __call__(self, tensor: torch.Tensor) -> str:
        if not tensor.numel():
            return ""
        raw = contents(tensor).numpy()
        key = hashlib.sha256(raw.data).hexdigest()[:32]
        if key not in self.store.key_to_buffer_idx:
            self.store.add_named_data(key, raw.tobytes(), ALIGNMENT, self.data_file)
        return key


class WgpuBackend(BackendDetails):  # type: ignore[misc]
    @classmethod
    def copy_exported_program_for_preprocess(cls, program: ExportedProgram, specs: Any) -> ExportedProgram:
        """Nothing here changes the program's weights or results, so it needs no copy."""
        return program

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        results = WgpuBackend.preprocess_multimethod({"": [edge_program]}, {"": [compile_specs]})
        return results[""][0]

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        carried = {
            name: next(filter(None, map(_method, parts)), None) for name, parts in edge_programs.items()
        }
        shared = shared_names({name: method.buffers() for name, method in carried.items() if method})
        return {
            name: [
                _delegate(part, Settings.of(specs), shared.get(name, {}))
                for part, specs in zip(parts, compile_specs[name], strict=True)
            ]
            for name, parts in edge_programs.items()
        }


def _method(program: ExportedProgram) -> PartitionedMethod | None:
    return next((node.meta[METHOD] for node in program.graph.nodes if METHOD in node.meta), None)


def _delegate(program: ExportedProgram, settings: Settings, shared: Mapping[str, str]) -> PreprocessResult:
    store = NamedDataStore()
    write = WeightWriter(store, settings.data_file)
    builder = GraphBuilder(write, shared, settings.precision, settings.narrow_f64)
    graph = builder.build(program)
    method = _method(program)
    signature = method.signature(shared, write) if method else None
    for node in program.graph.nodes:
        node.meta.pop(METHOD, None)
    stand_ins.bound_results(program)
    return PreprocessResult(
        processed_bytes=blob.write(blob.Blob(graph, signature, builder.buffers)),
        debug_handle_map=builder.debug_handles,
        data_store_output=store.get_named_data_store_output(),
    )
