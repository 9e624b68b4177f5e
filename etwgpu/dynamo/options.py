"""What `torch.compile(options=...)` may say."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from etwgpu.errors import ExportError
from etwgpu.runtime.gpu.device import Device
from etwgpu.serialization import checks

_CHOICES = {
    "precision": checks.PRECISIONS,
    "quantize": (None, "int8-weights", "int4"),
    "group_size": (32, 64, 128, 256),
    "narrow_f64": (False, True),
}


@dataclass(frozen=True)
class Options:
    """As for `etwgpu.export`, and `device` as for `etwgpu.load`."""

    precision: str = "f32"
    quantize: str | None = None
    group_size: int = 32
    narrow_f64: bool = False
    device: Device | int | str | None = None

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        names = [field.name for field in fields(Options)]
        for name, value in given.items():
            if name not in names:
                raise ExportError(f"There is no option {name!r}, only {', '.join(names)}.")
            if name in _CHOICES and value not in _CHOICES[name]:
                choices = ", ".join(map(repr, _CHOICES[name]))
                raise ExportError(f"{name} is {value!r}, but must be one of {choices}.")
        return Options(**given)
