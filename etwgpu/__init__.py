"""Run ExecuTorch programs on any GPU through WebGPU."""

from typing import TYPE_CHECKING, Any

from etwgpu import errors
from etwgpu.errors import DeviceError, Error, ExportError, FormatError, InputError, Unsupported

if TYPE_CHECKING:
    import etwgpu.custom as custom
    import etwgpu.testing as testing
    from etwgpu.backend.quantization.pt2e import WgpuQuantizer
    from etwgpu.exporter import export
    from etwgpu.llm.text import LanguageModel
    from etwgpu.partitioner.partitioner import WgpuPartitioner
    from etwgpu.runtime.program import Program, load
    from etwgpu.runtime.tensor import DeviceTensor

__all__ = [
    "DeviceError",
    "DeviceTensor",
    "Error",
    "ExportError",
    "FormatError",
    "InputError",
    "LanguageModel",
    "Program",
    "Unsupported",
    "WgpuPartitioner",
    "WgpuQuantizer",
    "custom",
    "export",
    "load",
    "testing",
]

# Imported on first use, so that running a model never imports torch, nor exporting one wgpu.
_HOMES = {
    "DeviceTensor": "runtime.tensor",
    "LanguageModel": "llm.text",
    "Program": "runtime.program",
    "WgpuPartitioner": "partitioner.partitioner",
    "WgpuQuantizer": "backend.quantization.pt2e",
    "custom": "custom",
    "export": "exporter",
    "load": "runtime.program",
    "runtime": "runtime",
    "testing": "testing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'etwgpu' has no attribute {name!r}")
    module = errors.needing_torch(f"etwgpu.{_HOMES[name]}", f"etwgpu.{name}")
    globals()[name] = module if name == _HOMES[name] else getattr(module, name)
    return globals()[name]
