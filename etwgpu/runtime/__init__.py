"""Runs programs on a WebGPU device. `Runtime` stands in for that of `executorch.runtime`."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("Method", "Program", "Runtime", "Verification"):
        raise AttributeError(f"module 'etwgpu.runtime' has no attribute {name!r}")
    return getattr(importlib.import_module("etwgpu.runtime.compat"), name)
