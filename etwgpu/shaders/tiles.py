"""How a matrix product is cut into tiles, and which cut is fastest for a size."""

import itertools
from dataclasses import dataclass, replace
from functools import lru_cache

from etwgpu.shaders.target import Target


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
    # With two buffers a step needs one barrier instead of two.
    buffers: int = 1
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
        return max(self.stage * self.buffers, self.m * self.n // 4 * self.slices * (self.slices > 1))


# Each with its measured time on an H200, over that of its multiply-adds alone: in float32, and in float16.
_SHAPES = {
    Tile(128, 128, 32, 8, 8): (1.3, 2.15),
    Tile(128, 128, 16, 8, 8, buffers=2): (1.32, 2.8),
    Tile(128, 128, 8, 8, 8): (1.55, 2.4),
    Tile(128, 64, 16, 8, 4, buffers=2): (1.54, 2.1),
    Tile(64, 64, 16, 8, 4): (1.72, 2.2),
    Tile(64, 64, 32): (1.75, 2.04),
    Tile(128, 32, 16, 8, 4): (1.75, 2.15),
    Tile(32, 64, 32, slices=2): (2.05, 2.7),
    Tile(32, 32, 32, slices=4): (2.3, 2.8),
    Tile(16, 32, 64, slices=8): (2.7, 3.5),
    Tile(16, 16, 64, slices=8): (3.3, 3.9),
}
# A driver on the CPU spends its time compiling, which a small tile keeps short.
_SOFTWARE = Tile(32, 32, 16, unroll=False)
CORES = 132


def _cycles(tile: Tile, slowness: float, batch: int, m: int, n: int, k: int) -> float:
    """A model of the time on a large GPU."""
    groups = batch * -(-m // tile.m) * -(-n // tile.n) * tile.parts
    steps = -(-k // (tile.k * tile.parts))
    work = tile.m * tile.n * tile.k / 128 * slowness
    second = 5000 + batch * m * n * tile.parts / 200 if tile.parts > 1 else 0
    return (steps + 16 / tile.k) * (-(-groups // CORES) * work + 400) + second


@lru_cache(maxsize=1024)
def candidates(target: Target, split: bool, batch: int, m: int, n: int, k: int, itemsize: int) -> list[Tile]:
    """The tiles that the device can run, the most promising first."""
    k = -(-k * itemsize // 4)
    if target.software:
        return [replace(_SOFTWARE, parts=-(-k // 2**17) or 1)]
    fitting = [tile for tile in _SHAPES if tile.vectors * 16 <= target.max_workgroup_bytes]
    counts = [parts for parts in (1, 2, 3, 4, 6, 8, 12, 16) if parts == 1 or (split and k >= 64 * parts)]
    tiles = {
        replace(t, parts=parts): _SHAPES[t][itemsize == 2] for t, parts in itertools.product(fitting, counts)
    }
    return sorted(tiles, key=lambda tile: _cycles(tile, tiles[tile], batch, m, n, k))[:8]
