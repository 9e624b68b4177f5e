"""How a product on the matrix units is cut into tiles, and which cut is fastest for a size."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache

from etwgpu.ir.dtype import DType
from etwgpu.plan.target import MatrixShape, Target
from etwgpu.shaders.kernels.matmul.tiles import MAX_THREADS, Costs, Product
from etwgpu.shaders.wgsl.matrices import DTYPES


@dataclass(frozen=True)
class MatrixTile:
    """A workgroup makes `m` by `n` results, `k` words of terms at a step, in products of `shape`.

    Its subgroups lie `down` by `across` over the results. `sliced_k` and `split_k` are as in `Tile`.
    """

    shape: MatrixShape
    m: int
    n: int
    k: int
    down: int = 2
    across: int = 2
    sliced_k: int = 1
    split_k: int = 1
    ahead: int = 1
    # How many terms share a scale that the sums must take, or 0.
    group: int = 0

    def __str__(self) -> str:
        subgroups = f"{self.down}x{self.across}"
        return f"matrices {self.m}x{self.n}x{self.k}/{subgroups}/{self.sliced_k}/{self.split_k}/{self.ahead}"

    @property
    def term_type(self) -> DType:
        return DTYPES[self.shape.terms]

    @property
    def terms(self) -> int:
        """Of a step."""
        return self.k * 4 // self.term_type.itemsize

    @property
    def quads(self) -> int:
        return self.k // 4

    @property
    def threads(self) -> int:
        return self.down * self.across * self.sliced_k * self.shape.lanes

    @property
    def least_band(self) -> int:
        """The rows in which each subgroup has one row of matrices."""
        return self.down * self.shape.m

    @property
    def sums_pitch(self) -> int:
        """The vectors from one row of sums to the next. Padding keeps a matrix's rows off one bank."""
        return self.n * DTYPES[self.shape.sums].itemsize // 16 + 2

    def sums_vectors(self, rows: int) -> int:
        return rows * self.sums_pitch * self.sliced_k

    def fits(self, target: Target) -> bool:
        """Whether it divides into the device's matrices, and the device has room for it."""
        shape = self.shape
        per_vector = self.terms // self.quads
        stages = sum(
            max(side * (self.quads | 1), self.terms * (side // per_vector | 1) * (per_vector == 8))
            for side in (self.m, self.n)
        )
        vectors = stages + self.sums_vectors(self.m) if self.group else max(stages, self.sums_vectors(self.least_band))
        return (
            self.m % self.least_band == 0
            and self.n % (self.across * shape.n) == 0
            and self.terms % (self.sliced_k * shape.k) == 0
            and max(self.n // 4, self.quads) <= self.threads <= MAX_THREADS
            and 16 * vectors <= target.max_workgroup_bytes
        )


@lru_cache(maxsize=1024)
def candidates(target: Target, shape: MatrixShape, group: int, split_k_bytes: int, product: Product) -> dict[MatrixTile, float]:
    """The tiles that the device can run, each with its modelled time."""
    if target.software:
        tile = MatrixTile(shape, 2 * shape.m, 2 * shape.n, max(group // 4, 4), group=group)
        return {replace(tile, split_k=-(-product.words // 2**15) or 1): 1.0}
    return {MatrixTile(shape, 64, 64, 16, group=group): 1.0}
