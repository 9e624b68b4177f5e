"""How a matrix product is cut into tiles, and which cut is fastest for a size."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

from etwgpu.plan.target import Target


@dataclass(frozen=True)
class Tile:
    """A workgroup makes `m` by `n` results, `k` terms at a step, and a thread `tm` by `tn` of them.

    Where results are too few to fill the GPU, the sum is shared out: among `slices` of the
    workgroup, and among `parts` workgroups, which takes a second dispatch.
    """

    m: int
    n: int
    k: int
    tm: int = 4
    tn: int = 4
    slices: int = 1
    parts: int = 1
    # Whether a thread transposes what it loads, so that a vector of the stage is one term of four rows.
    # Fewer registers then hold operands. Each thread must load whole blocks of four rows.
    turns: bool = False
    # Without a stage, each thread loads its own operands, in plain 32-bit terms.
    staged: bool = True
    unroll: bool = True
    lanes: int = 8
    # How many terms a float16 sum takes before it moves to float32.
    terms: int = 256

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}/{self.tm}x{self.tn}/{self.slices}/{self.parts}"

    @property
    def threads(self) -> int:
        return self.m // self.tm * (self.n // self.tn) * self.slices

    def pitch(self, side: int) -> int:
        """Vectors of workgroup memory for four terms of `side` rows. Padding keeps stores off one bank."""
        used = 4 * (side // 4 + 1)
        return used + (8 // min(self.k // 4, 8) - used) % 8

    @property
    def stage(self) -> int:
        """Vectors of workgroup memory for one step."""
        return (self.pitch(self.m) + self.pitch(self.n)) * self.k // 4

    @property
    def vectors(self) -> int:
        return max(self.stage, self.m * self.n // 4 * self.slices * (self.slices > 1))


class Costs(NamedTuple):
    """Cycles, fitted to the products of seven networks on an H200."""

    # The time of the multiply-adds, over that at the GPU's peak.
    slowness: float
    # For each step, however many workgroups a core has.
    wait: float
    # For each result.
    finish: float


_WORDS = {
    Tile(128, 128, 32, 8, 8, turns=True): Costs(1.28, 850, 0.46),
    Tile(64, 64, 16, 8, 8, turns=True): Costs(1.37, 950, 0.25),
    Tile(64, 64, 32): Costs(1.8, 480, 0.16),
    Tile(128, 32, 16, 8, 4): Costs(1.87, 500, 0.22),
    Tile(32, 64, 32, slices=2): Costs(2.04, 370, 0.17),
    Tile(32, 32, 64, slices=4): Costs(2.23, 345, 0.56),
    Tile(32, 32, 32, slices=4): Costs(2.34, 310, 0.45),
    Tile(16, 16, 64, slices=8): Costs(3.0, 300, 1.63),
}
# The last is scaled from float32. The wait of 128x32 is raised from its fit, which had few samples.
_HALVES = {
    Tile(128, 128, 32, 8, 8, turns=True): Costs(1.76, 850, 0.35),
    Tile(64, 64, 32, 8, 4, turns=True): Costs(1.97, 540, 0.43),
    Tile(64, 64, 32): Costs(2.17, 180, 0.14),
    Tile(128, 32, 16, 8, 4): Costs(2.75, 300, 0.19),
    Tile(32, 64, 32, slices=2): Costs(2.84, 225, 0.15),
    Tile(32, 32, 32, slices=4): Costs(3.36, 280, 0.39),
    Tile(16, 16, 64, slices=8): Costs(4.3, 270, 1.63),
}
# A driver on the CPU spends its time compiling, which a small tile keeps short.
_SOFTWARE = Tile(32, 32, 16, unroll=False)
# SwiftShader takes several times as long over a shader with a barrier.
_SWIFTSHADER = Tile(32, 32, 4, staged=False)
CORES = 132


@dataclass(frozen=True)
class Product:
    """`batch` products of `m` by `k` and `k` by `n`, with terms of `itemsize` bytes."""

    batch: int
    m: int
    n: int
    k: int
    itemsize: int

    @property
    def words(self) -> int:
        return -(-self.k * self.itemsize // 4)

    def cycles(self, tile: Tile, costs: Costs) -> float:
        """A model of the time on a large GPU."""
        groups = self.batch * -(-self.m // tile.m) * -(-self.n // tile.n) * tile.parts
        steps = -(-self.words // (tile.k * tile.parts))
        each = tile.m * tile.n * (steps * tile.k / 128 * costs.slowness + costs.finish)
        second = 5000 + self.batch * self.m * self.n * (tile.parts + 2) / 800 if tile.parts > 1 else 0
        return -(-groups // CORES) * each + (steps + 15) * costs.wait + second


@cache
def _tiles(target: Target, halves: bool) -> list[tuple[Tile, Costs]]:
    return [
        (replace(tile, parts=parts), costs)
        for tile, costs in (_HALVES if halves else _WORDS).items()
        if tile.vectors * 16 <= target.max_workgroup_bytes
        for parts in (1, 2, 3, 4, 6, 8, 12, 16)
    ]


@lru_cache(maxsize=1024)
def candidates(target: Target, spare: int, product: Product) -> dict[Tile, float]:
    """The tiles that the device can run, each with its modelled time. Partial sums may take `spare` bytes."""
    if target.software:
        tile = _SWIFTSHADER if target.swiftshader else _SOFTWARE
        return {replace(tile, parts=-(-product.words // 2**17) or 1): 1.0}
    most = max(min(product.words // 64, spare // max(4 * product.batch * product.m * product.n, 1)), 1)
    fitting = _tiles(target, product.itemsize == 2)
    return {tile: product.cycles(tile, costs) for tile, costs in fitting if tile.parts <= most}
