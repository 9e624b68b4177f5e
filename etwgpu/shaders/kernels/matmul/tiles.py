"""How a matrix product is cut into tiles, and which cut is fastest for a size."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple, Protocol, TypeVar

from etwgpu.plan.target import Target

MAX_THREADS = 256


class Sides(Protocol):
    @property
    def m(self) -> int: ...

    @property
    def n(self) -> int: ...


T = TypeVar("T", bound=Sides)


@dataclass(frozen=True)
class Tile:
    """A workgroup makes `m` by `n` results, `k` words of terms at a step, and a thread `tm` by `tn` of them.

    Where results are too few to fill the GPU, the sum is shared out: among `sliced_k` slices of the
    workgroup, and among `split_k` workgroups, which takes a second dispatch.
    """

    m: int
    n: int
    k: int
    tm: int = 4
    tn: int = 4
    sliced_k: int = 1
    split_k: int = 1
    # Whether a thread transposes what it loads, so that a vector of the stage is one word of four rows.
    # Fewer registers then hold operands.
    transposed_stage: bool = False
    # Without a stage, each thread loads its own operands, in plain 32-bit terms.
    staged: bool = True
    unroll: bool = True

    def __post_init__(self) -> None:
        if mistake := self._mistake():
            raise ValueError(f"the tile {self} {mistake}")

    def _mistake(self) -> str | None:
        if min(self.m, self.n, self.k, self.tm, self.tn, self.sliced_k, self.split_k) < 1:
            return "has a size below 1"
        if self.k % 4 or self.tm % 4 or self.tn % 4:
            return "needs k, tm and tn in fours"
        if self.m % self.tm or self.n % self.tn or self.threads_across % self.lanes:
            return "does not divide among its threads"
        if self.quads % self.sliced_k:
            return f"cannot share {self.quads} quads among {self.sliced_k} slices"
        if self.threads > MAX_THREADS:
            return f"has more than {MAX_THREADS} threads"
        whole_blocks = all(side * self.quads % (4 * self.threads) == 0 for side in (self.m, self.n))
        if self.transposed_stage and (self.threads % self.quads or not whole_blocks):
            return "transposes its stage, so each thread must load whole blocks of four rows"
        if not self.staged and (self.k, self.tm, self.tn, self.sliced_k) != (4, 4, 4, 1):
            return "has no stage, so a thread must take 4 by 4 by 4 at a step"
        return None

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}/{self.tm}x{self.tn}/{self.sliced_k}/{self.split_k}"

    @property
    def quads(self) -> int:
        """A quad is four words along k."""
        return self.k // 4

    @property
    def threads_down(self) -> int:
        return self.m // self.tm

    @property
    def threads_across(self) -> int:
        return self.n // self.tn

    @property
    def threads(self) -> int:
        return self.threads_down * self.threads_across * self.sliced_k

    @property
    def lanes(self) -> int:
        """How many neighbouring threads lie side by side."""
        return min(self.threads_across, 8)

    def pitch(self, side: int) -> int:
        """Vectors of workgroup memory for a quad of `side` rows. Padding keeps stores off one bank."""
        used = 4 * (side // 4 + 1)
        return used + (8 // min(self.quads, 8) - used) % 8

    @property
    def vectors(self) -> int:
        """Of workgroup memory, which holds both operands' stages, and later the totals of the slices."""
        stages = (self.pitch(self.m) + self.pitch(self.n)) * self.quads
        return stages if self.sliced_k == 1 else max(stages, self.m * self.n // 4 * self.sliced_k)


class Costs(NamedTuple):
    """A core's cycles, in each of which it can take 128 multiply-adds. They are fitted to measurements."""

    # The time of the multiply-adds, over that at the GPU's peak.
    slowness: float
    # For each step, however many workgroups a core has.
    wait: float
    # For each result.
    finish: float


_WORDS = {
    Tile(128, 128, 32, 8, 8, transposed_stage=True): Costs(1.28, 850, 0.46),
    Tile(64, 64, 16, 8, 8, transposed_stage=True): Costs(1.37, 950, 0.25),
    Tile(64, 64, 32): Costs(1.8, 480, 0.16),
    Tile(128, 32, 16, 8, 4): Costs(1.87, 500, 0.22),
    Tile(32, 64, 32, sliced_k=2): Costs(2.04, 370, 0.17),
    Tile(32, 32, 64, sliced_k=4): Costs(2.23, 345, 0.56),
    Tile(32, 32, 32, sliced_k=4): Costs(2.34, 310, 0.45),
    Tile(16, 16, 64, sliced_k=8): Costs(3.0, 300, 1.63),
}
# The last is scaled from float32. The wait of 128x32 is raised from its fit, which had few samples.
_HALVES = {
    Tile(128, 128, 32, 8, 8, transposed_stage=True): Costs(1.76, 850, 0.35),
    Tile(64, 64, 32, 8, 4, transposed_stage=True): Costs(1.97, 540, 0.43),
    Tile(64, 64, 32): Costs(2.17, 180, 0.14),
    Tile(128, 32, 16, 8, 4): Costs(2.75, 300, 0.19),
    Tile(32, 64, 32, sliced_k=2): Costs(2.84, 225, 0.15),
    Tile(32, 32, 32, sliced_k=4): Costs(3.36, 280, 0.39),
    Tile(16, 16, 64, sliced_k=8): Costs(4.3, 270, 1.63),
}
# A driver on the CPU spends its time compiling, which a small tile keeps short.
_SOFTWARE = Tile(32, 32, 16, unroll=False)
# SwiftShader takes several times as long over a shader with a barrier.
_SWIFTSHADER = Tile(32, 32, 4, staged=False)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class Product:
    """`batch` products of `m` by `k` and `k` by `n`, with terms of `itemsize` bytes."""

    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    # Whether the second is quantized, and must be unpacked to such terms.
    packed: bool = False

    @property
    def words(self) -> int:
        return -(-self.k * self.itemsize // 4)

    def cycles(self, target: Target, tile: Tile, costs: Costs) -> float:
        """A model of the time."""
        groups = self.batch * -(-self.m // tile.m) * -(-self.n // tile.n) * tile.split_k
        steps = -(-self.words // (tile.k * tile.split_k))
        each = tile.m * tile.n * (steps * tile.k / 128 * costs.slowness + costs.finish)
        waits = (steps + 15) * costs.wait
        return -(-groups // target.cores) * each + waits + self.cycles_to_sum(target, tile.split_k)

    def cycles_to_sum(self, target: Target, split_k: int) -> float:
        """Of the second dispatch. The partial sums come half as fast again as from memory."""
        if split_k == 1:
            return 0
        bytes_a_cycle = 1.5 * 256 * target.cores / target.flops_per_byte
        return 5000 + 4 * self.batch * self.m * self.n * (split_k + 2) / bytes_a_cycle

    def most_splits(self, split_k_bytes: int) -> int:
        result_bytes = max(4 * self.batch * self.m * self.n, 1)
        return max(min(self.words // 64, split_k_bytes // result_bytes), 1)


@cache
def _tiles(target: Target, halves: bool) -> list[tuple[Tile, Costs]]:
    return [
        (replace(tile, split_k=split_k), costs)
        for tile, costs in (_HALVES if halves else _WORDS).items()
        if tile.vectors * 16 <= target.max_workgroup_bytes
        for split_k in SPLITS
    ]


@lru_cache(maxsize=1024)
def candidates(target: Target, split_k_bytes: int, product: Product) -> dict[Tile, float]:
    """The tiles that the device can run, each with its modelled time."""
    if target.software:
        tile = _SWIFTSHADER if target.swiftshader else _SOFTWARE
        # Its loops end early, and a float16 sum that overflows is taken again for each of a thread's results.
        longest = 2**13 if product.itemsize == 2 else 2**17
        return {replace(tile, split_k=-(-product.words // longest) or 1): 1.0}
    most = product.most_splits(split_k_bytes)
    fitting = _tiles(target, product.itemsize == 2)
    cycles = {tile: product.cycles(target, tile, costs) for tile, costs in fitting if tile.split_k <= most}
    return moderate_first(target, cycles)


def moderate_first(target: Target, cycles: Mapping[T, float]) -> dict[T, float]:
    """Gives the tiles that do not suit the device a time at which no route takes them, but tuning may."""
    best = min((time for tile, time in cycles.items() if target.suits(tile.m * tile.n)), default=0)
    return {
        tile: time if target.suits(tile.m * tile.n) else max(time, 1.25 * best)
        for tile, time in cycles.items()
    }
