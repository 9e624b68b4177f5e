"""How a product on the matrix units is cut into tiles, and which cut is fastest for a size."""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

from etwgpu.ir.dtype import DType
from etwgpu.plan.target import MatrixShape, Target
from etwgpu.shaders.kernels.matmul.tiles import SPLITS, Product, moderate_first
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
    # If the sums must take the weights' scales as they go: how many terms share one.
    group: int = 0
    # Whether the second operand's stage holds half a step at a time. That leaves room for a longer step.
    halved: bool = False

    def __str__(self) -> str:
        subgroups = f"{self.down}x{self.across}"
        scaled = f" in groups of {self.group}" if self.group else ""
        step = f"{self.k} in halves" if self.halved else self.k
        return f"matrices {self.m}x{self.n}x{step}/{subgroups}/{self.sliced_k}/{self.split_k}{scaled}"

    @property
    def term_type(self) -> DType:
        return DTYPES[self.shape.terms]

    @property
    def terms(self) -> int:
        """Of a step."""
        return self.k * 4 // self.term_type.itemsize

    @property
    def staged_terms(self) -> int:
        """Of the second operand."""
        return self.terms // 2 if self.halved else self.terms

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
        per_vector = 16 // self.term_type.itemsize
        layouts = (True, False) if shape.sums == "f32" else (True,)
        stages = sum(
            max(stage_vectors(side, terms, per_vector, k_major) for k_major in layouts)
            for side, terms in ((self.m, self.terms), (self.n, self.staged_terms))
        )
        if self.group:
            vectors = stages + self.sums_vectors(self.m)
        else:
            vectors = max(stages, self.sums_vectors(self.least_band))
        return (
            self.m % self.least_band == 0
            and self.n % (self.across * shape.n) == 0
            and self.staged_terms % (self.sliced_k * shape.k) == 0
            and max(self.m // 8, self.n // 4, self.k // 4) <= self.threads <= target.max_threads
            # The rows of a sweep trade places in eights.
            and (not self.halved or self.threads % self.k == 0)
            and 16 * vectors <= target.max_workgroup_bytes
        )


def stage_vectors(side: int, terms: int, per_vector: int, k_major: bool) -> int:
    """The workgroup memory of a `MatrixStage`."""
    lines, length = (side, terms) if k_major else (terms, side)
    return lines * (length // per_vector | 1)


def cycles_of_all(target: Target, groups: int, resident: int, alone: float, share: float) -> float:
    """The time of workgroups, each of which takes `alone` cycles by itself, and fills a core for `share`."""
    per_core = -(-groups // target.cores)
    return math.hypot(-(-per_core // resident) * alone, per_core * share)


class Costs(NamedTuple):
    """A core's cycles, in float16 and int8 alike."""

    # How many workgroups a core runs at once, with 48 KiB between them.
    resident: int
    # See `cycles_of_all`.
    step_alone: float
    step_share: float
    finish_alone: float
    finish_share: float


# By m, n, k, down, across and sliced_k. A workgroup that has a core to itself needs about 16 subgroups
# to hide its waits for memory, in the epilogue most of all. Its twin with 8 fits a browser's 256 threads.
_TILES = {
    (256, 64, 32, 8, 2, 1): Costs(1, 1180, 1540, 4500, 6400),
    (192, 128, 32, 4, 2, 1): Costs(1, 1440, 1810, 7400, 11500),
    (192, 128, 32, 4, 4, 1): Costs(1, 2050, 1290, 6800, 9500),
    (160, 128, 32, 5, 4, 1): Costs(1, 1880, 1120, 5800, 7000),
    (128, 128, 16, 2, 2, 1): Costs(2, 1360, 410, 6900, 8200),
    (128, 128, 32, 2, 4, 1): Costs(1, 790, 1470, 4000, 8000),
    (128, 96, 32, 4, 3, 1): Costs(1, 1310, 650, 3900, 5500),
    (128, 64, 16, 2, 2, 1): Costs(3, 1080, 380, 4200, 3700),
    (128, 64, 32, 4, 2, 2): Costs(1, 960, 660, 2700, 4700),
    (96, 128, 32, 2, 4, 1): Costs(1, 1110, 970, 3800, 6100),
    (96, 128, 32, 2, 4, 2): Costs(1, 1300, 560, 4700, 6100),
    (64, 96, 64, 2, 2, 2): Costs(1, 1170, 1270, 4300, 3200),
    (64, 96, 64, 2, 3, 2): Costs(1, 1490, 640, 4000, 3200),
    (64, 64, 64, 2, 2, 4): Costs(1, 1160, 480, 3200, 2600),
    (64, 64, 32, 2, 2, 1): Costs(2, 1080, 320, 2600, 1900),
    (64, 64, 16, 2, 2, 1): Costs(4, 1030, 230, 2800, 1500),
    (32, 32, 16, 2, 2, 1): Costs(9, 710, 90, 1300, 300),
    (32, 32, 64, 2, 2, 2): Costs(2, 990, 490, 1800, 400),
    (16, 32, 64, 1, 2, 4): Costs(3, 890, 290, 1700, 200),
    (16, 16, 128, 1, 1, 8): Costs(2, 950, 360, 1700, 100),
}
# These gain on long sums, and most where the weights are unpacked.
_HALVED = {
    (256, 128, 32, 4, 2, 1): Costs(1, 2430, 1570, 11900, 14600),
    (256, 128, 32, 4, 4, 1): Costs(1, 2680, 1400, 10100, 11400),
    (256, 96, 32, 4, 2, 1): Costs(1, 2560, 1360, 10100, 12800),
}
# The threads of these keep a total for each result, so the tiles are small.
_SCALED = {(64, 32, 16, 2, 2, 1): Costs(2, 1400, 530, 2000, 800)}
_MOST_HALF_SUMS = 64 * 64
# For each word of weights that a step unpacks.
_UNPACK = 0.19


def _cycles(target: Target, product: Product, tile: MatrixTile, costs: Costs) -> float:
    groups = product.batch * -(-product.m // tile.m) * -(-product.n // tile.n) * tile.split_k
    steps = -(-product.words // (tile.k * tile.split_k))
    unpack = _UNPACK * tile.n * tile.k if product.packed else 0
    alone = steps * costs.step_alone + costs.finish_alone
    share = steps * (costs.step_share + unpack) + costs.finish_share
    second = product.cycles_to_sum(target, tile.split_k)
    return cycles_of_all(target, groups, costs.resident, alone, share) + 4000 + second


@cache
def fitting(target: Target, shape: MatrixShape, group: int) -> dict[MatrixTile, Costs]:
    """The tiles that the device can run. There may be none."""
    if target.software:
        # A driver on the CPU spends its time compiling, which a small tile keeps short.
        small = MatrixTile(shape, 2 * shape.m, 2 * shape.n, max(group, 16, 2 * shape.k) // 4, group=group)
        tiles = {small: Costs(1, 1, 1, 1, 1)}
    elif group:
        tiles = {MatrixTile(shape, *sizes, group=group): costs for sizes, costs in _SCALED.items()}
    else:
        tiles = {MatrixTile(shape, *sizes): costs for sizes, costs in _TILES.items()}
        tiles |= {MatrixTile(shape, *sizes, halved=True): costs for sizes, costs in _HALVED.items()}
    most = _MOST_HALF_SUMS if shape.sums == "f16" else math.inf
    return {tile: costs for tile, costs in tiles.items() if tile.fits(target) and tile.m * tile.n <= most}


@lru_cache(maxsize=1024)
def candidates(
    target: Target, shape: MatrixShape, group: int, split_k_bytes: int, product: Product
) -> dict[MatrixTile, float]:
    """The tiles that the device can run, each with its modelled time."""
    tiles = fitting(target, shape, group)
    if target.software:
        # Its loops end early.
        return {replace(tile, split_k=-(-product.words // 2**15) or 1): 1.0 for tile in tiles}
    splits = [split_k for split_k in SPLITS if split_k <= product.most_splits(split_k_bytes)]
    split = {replace(tile, split_k=split_k): costs for tile, costs in tiles.items() for split_k in splits}
    cycles = {tile: _cycles(target, product, tile, costs) for tile, costs in split.items()}
    return moderate_first(target, cycles)
