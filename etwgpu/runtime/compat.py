"""The API of `executorch.runtime`, so that a script moves over by changing an import."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from etwgpu import ops
from etwgpu.errors import InputError
from etwgpu.runtime import program
from etwgpu.runtime.methods import method
from etwgpu.serialization import blob, checks, pte, vulkan


class Verification(enum.Enum):
    Minimal = 0
    InternalConsistency = 1


@dataclass(frozen=True)
class TensorInfo:
    _tensor: pte.TensorSlot

    def sizes(self) -> tuple[Any, ...]:
        return self._tensor.type.shape

    def dtype(self) -> int:
        return self._tensor.type.dtype.value

    def nbytes(self) -> int:
        return checks.nbytes(self._tensor.type)

    def is_memory_planned(self) -> bool:
        return self._tensor.place is not None


@dataclass(frozen=True)
class MethodMeta:
    _code: pte.MethodCode

    def name(self) -> str:
        return self._code.name

    def num_inputs(self) -> int:
        return len(self._code.inputs)

    def num_outputs(self) -> int:
        return len(self._code.outputs)

    def input_tensor_meta(self, index: int) -> TensorInfo:
        return self._info(self._code.inputs, index)

    def output_tensor_meta(self, index: int) -> TensorInfo:
        return self._info(self._code.outputs, index)

    def _info(self, slots: list[int], index: int) -> TensorInfo:
        if not 0 <= index < len(slots) or not isinstance(self._code.slots[slots[index]], pte.TensorSlot):
            raise InputError(f"Method {self.name()!r} has no tensor at position {index}.")
        return TensorInfo(self._code.slots[slots[index]])


class Method:
    def __init__(self, loaded: method.Method) -> None:
        self._method = loaded
        self.metadata = MethodMeta(loaded.code)

    def execute(self, inputs: Sequence[Any]) -> list[Any]:
        """The flattened results, for the flattened arguments."""
        return self._method.run_flat(inputs if isinstance(inputs, list | tuple) else [inputs])


class Program:
    def __init__(self, loaded: program.Program) -> None:
        self._program = loaded
        self.method_names = set(loaded.method_names)

    def load_method(self, name: str) -> Method:
        self._program.method(name).prepare()
        return Method(self._program.method(name))

    def metadata(self, method_name: str) -> MethodMeta:
        return MethodMeta(self._program.method(method_name).code)


class Runtime:
    def __init__(self) -> None:
        backends = [blob.BACKEND_ID, vulkan.BACKEND_ID]
        self.backend_registry = SimpleNamespace(
            registered_backend_names=backends, is_available=lambda backend_name: backend_name in backends
        )
        self.operator_registry = SimpleNamespace(operator_names=set(ops.names()))

    @staticmethod
    def get() -> "Runtime":
        return Runtime()

    def load_program(self, data: Any, *, verification: Any = None, data_path: Any = None) -> Program:
        """`data` is a path, bytes or an open file. Every file is checked, whatever `verification` says."""
        return Program(
            program.load(data.read() if hasattr(data, "read") else data, data=data_path, lazy=True)
        )
