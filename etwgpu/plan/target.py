"""What the planner may know about a device."""

from dataclasses import dataclass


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

    @property
    def swiftshader(self) -> bool:
        """Whether this is a browser's software adapter, which is slow at barriers and branches."""
        return self.software and self.browser

    @property
    def segment_bytes(self) -> int:
        """A larger tensor is spread over several buffers of this size."""
        return self.max_binding_bytes // 256 * 256
