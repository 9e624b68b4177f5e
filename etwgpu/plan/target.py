"""What the planner may know about a device."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

# The most results that a workgroup makes, unless the device `has_large_cores`.
MODERATE_TILE = 64 * 64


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


def best_shape(shapes: Iterable[MatrixShape], terms: str) -> MatrixShape | None:
    """Of the products of such terms, the one with the widest sums, and then the largest."""
    usable = [
        shape
        for shape in shapes
        if shape.terms == terms and shape.sums in (("i32",) if terms == "i8" else ("f32", "f16"))
        if shape.m % 8 == shape.n % 8 == shape.k % 8 == 0
    ]
    return max(usable, key=lambda s: (s.sums != "f16", s.m * s.n * s.k), default=None)


@dataclass(frozen=True)
class Target:
    """Limits, features, WGSL dialect and speed. The defaults are what every WebGPU device offers."""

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
    # How many workgroups it runs side by side, and how much arithmetic it does in the time of a byte's
    # transfer. These defaults are those of a GPU of middling size.
    cores: int = 32
    flops_per_byte: int = 32
    # Whether a core has the room for tiles above `MODERATE_TILE`. Others take those only by tuning.
    has_large_cores: bool = False

    def measured(self, cores: int, flops_per_byte: float) -> Self:
        """The ratio is rounded to a power of two, so that noise does not change a plan."""
        return replace(
            self,
            cores=cores,
            flops_per_byte=_power_of_two_up_to(min(max(flops_per_byte, 16), 128)),
            has_large_cores=self.subgroup == 32 and self.max_workgroup_bytes >= 48 << 10,
        )

    def suits(self, results: int) -> bool:
        """Whether a tile of this many results may be taken untimed."""
        return self.has_large_cores or results <= MODERATE_TILE

    @property
    def busy_threads(self) -> int:
        """About as many as keep it busy."""
        return _power_of_two_up_to(1024 * self.cores)

    @property
    def swiftshader(self) -> bool:
        """Whether this is a browser's software adapter, which is slow at barriers and branches."""
        return self.software and self.browser

    @property
    def segment_bytes(self) -> int:
        """A larger tensor is spread over several buffers of this size."""
        return self.max_binding_bytes // 256 * 256


def _power_of_two_up_to(most: float) -> int:
    return 1 << int(most).bit_length() - 1
