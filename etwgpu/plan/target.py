"""What the planner may know about a device."""

from dataclasses import dataclass
from typing import NamedTuple


class MatrixShape(NamedTuple):
    """A product that a subgroup of `lanes` threads takes in one instruction: `m` by `k` times `k` by `n`.

    `terms` and `sums` are WGSL's names of types, such as "f16" and "f32", or "i8" and "i32".
    """

    terms: str
    sums: str
    m: int
    n: int
    k: int
    lanes: int


@dataclass(frozen=True)
class Target:
    """Limits, features and WGSL dialect. The defaults are what every WebGPU device offers."""

    max_binding_bytes: int = 128 << 20
    max_bindings: int = 8
    max_workgroup_bytes: int = 16 << 10
    f16: bool = False
    packed_dot: bool = False
    # The smallest subgroup the device may use, or 0 where it has no subgroup operations.
    subgroup: int = 0
    # Browsers need `enable subgroups;`, which wgpu rejects.
    browser: bool = False
    # A driver that runs on the CPU compiles slowly and gains nothing from large tiles.
    software: bool = False
    # Dawn reads WGSL as browsers do, and checks no shader's bounds.
    dawn: bool = False
    # What its matrix units multiply. `lanes` is the largest subgroup, which a workgroup is a multiple of.
    matrices: tuple[MatrixShape, ...] = ()
    # In a workgroup.
    max_threads: int = 256

    @property
    def swiftshader(self) -> bool:
        """Whether this is a browser's software adapter, which is slow at barriers and branches."""
        return self.software and self.browser

    @property
    def segment_bytes(self) -> int:
        """A larger tensor is spread over several buffers of this size."""
        return self.max_binding_bytes // 256 * 256
