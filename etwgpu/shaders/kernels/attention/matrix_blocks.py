"""How attention on the matrix units is cut into blocks, and which cut is fastest for a size."""

from dataclasses import dataclass

from etwgpu.plan.target import MatrixShape, Target
from etwgpu.shaders.kernels.matmul.matrix_tiles import cycles_of_all, stage_vectors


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

    def nbytes(self, depth: int, width: int) -> int:
        """Of workgroup memory, however the operands lie."""
        depth, width = self.padded(depth, width)

        def stage(count: int, length: int) -> int:
            return max(stage_vectors(count, length, 8, k_major) for k_major in (True, False))

        steps = stage(self.keys, depth) + stage(self.keys, width) + self.queries * self.pitch
        # The teams may exchange a number for each thread, and one word says when to rescale.
        return 16 * max(steps, stage(self.queries, depth)) + 4 * self.threads + 16

    def fits(self, target: Target, depth: int, width: int) -> bool:
        """Whether it divides into the device's matrices, and the device has room for it."""
        shape = self.shape
        vectors = max(self.padded(depth, width)) // 8
        return (
            max(self.queries, vectors) <= self.threads <= target.max_threads
            and self.queries % (self.down * shape.m) == 0
            and self.keys % (self.across * shape.n) == 0
            and self.keys % shape.k == 0
            and self.keys % (8 * self.team) == 0
            and self.nbytes(depth, width) <= target.max_workgroup_bytes
        )


# By queries, keys, down and across: the cycles of a step, as `cycles_of_all` takes them.
_BLOCKS = {
    (128, 32, 8, 1): (1700, 1900),
    (80, 64, 5, 4): (2190, 2190),
    (64, 32, 2, 2): (1400, 820),
    (32, 32, 2, 2): (1150, 480),
    (32, 64, 2, 4): (1450, 1000),
}


def candidates(
    target: Target, shape: MatrixShape, batches: int, queries: int, keys: int, depth: int, width: int
) -> list[MatrixBlock]:
    """The blocks that the device can run, the most promising first."""
    blocks = {MatrixBlock(shape, *sizes): costs for sizes, costs in _BLOCKS.items()}
    if target.software:
        # A driver on the CPU spends its time compiling, which a small block keeps short.
        blocks = {MatrixBlock(shape, 2 * shape.m, shape.k, 2): (1, 1)}

    def cycles(block: MatrixBlock) -> float:
        resident = target.max_workgroup_bytes // block.nbytes(depth, width)
        # The queries and the results take about a step.
        steps = -(-keys // block.keys) + 1
        alone, share = blocks[block]
        groups = batches * -(-queries // block.queries)
        return cycles_of_all(target, groups, resident, steps * alone, steps * share)

    fitting = (block for block in blocks if block.fits(target, depth, width))
    return sorted(fitting, key=lambda block: (not target.suits(block.queries * width), cycles(block)))
