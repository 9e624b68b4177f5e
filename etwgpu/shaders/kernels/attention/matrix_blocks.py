"""How attention on the matrix units is cut into blocks, and which cut is fastest for a size."""

from dataclasses import dataclass

from etwgpu.plan.target import MatrixShape, Target
from etwgpu.shaders.kernels.matmul.tiles import MAX_THREADS


@dataclass(frozen=True)
class MatrixBlock:
    """A workgroup takes `queries` through `keys` at a step. Its subgroups lie `down` by `across` over the
    scores, and over the result."""

    shape: MatrixShape
    queries: int
    keys: int
    down: int
    across: int = 1

    def __str__(self) -> str:
        return f"matrices {self.queries}x{self.keys}/{self.down}x{self.across}"

    @property
    def threads(self) -> int:
        return self.down * self.across * self.shape.lanes

    @property
    def team(self) -> int:
        """How many threads share the softmax of a query."""
        return self.threads // self.queries

    @property
    def pitch(self) -> int:
        """The vectors of a query's scores, and one for a number that belongs to the whole row."""
        return self.keys // 4 + 1

    def padded(self, depth: int, width: int) -> tuple[int, int]:
        """The sizes of a key and of a value, in whole matrices."""
        return depth + -depth % self.shape.k, width + -width % (self.across * self.shape.n)

    def fits(self, target: Target, depth: int, width: int) -> bool:
        """Whether it divides into the device's matrices, and the device has room for it."""
        shape = self.shape
        depth, width = self.padded(depth, width)

        def stage(count: int, length: int) -> int:
            return max(count * (length // 8 + 1), length * (count // 8 + 1))

        steps = stage(self.keys, depth) + stage(self.keys, width) + self.queries * self.pitch
        # The teams may exchange a number for each thread, and one word says when to rescale.
        nbytes = 16 * max(steps, stage(self.queries, depth)) + 4 * self.threads + 16
        return (
            max(self.queries, depth // 8, width // 8) <= self.threads <= MAX_THREADS
            and self.queries % (self.down * shape.m) == 0
            and self.keys % (self.across * shape.n) == 0
            and self.keys % (self.team * shape.k) == 0
            and nbytes <= target.max_workgroup_bytes
        )


def candidates(
    target: Target, shape: MatrixShape, batches: int, queries: int, depth: int, width: int
) -> list[MatrixBlock]:
    """The blocks that the device can run, the most promising first."""
    blocks = [MatrixBlock(shape, 4 * shape.m, keys, 4) for keys in (64, 32, 16)]
    if target.software:
        blocks.insert(0, MatrixBlock(shape, 2 * shape.m, shape.k, 2))
    return [block for block in blocks if block.fits(target, depth, width)]
