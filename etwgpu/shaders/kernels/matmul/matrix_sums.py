"""The accumulators whose sums are subgroup matrices."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.sym import Size
from etwgpu.shaders.kernels.matmul.accumulators import Accumulator, add_unrounded
from etwgpu.shaders.kernels.matmul.epilogue import Epilogue
from etwgpu.shaders.kernels.matmul.loaders import Loader
from etwgpu.shaders.kernels.matmul.matrix_stage import HalvedStage, MatrixStage
from etwgpu.shaders.kernels.matmul.matrix_tiles import MatrixTile, stage_vectors
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.matrices import DTYPES, Matrices


class MatrixSums(Accumulator[MatrixTile, MatrixStage]):
    """Subgroup `(y, x)` of each slice holds every `down`-th row and `across`-th column of the matrices.

    The sums leave through workgroup memory, a band of rows at a time. A thread then takes the same four
    columns, from `4 * quad` on, of every few rows.
    """

    # How many rows a thread finishes together, so that their epilogues' loads overlap.
    ROWS_AT_ONCE = 4

    def __init__(self, code: Code, tile: MatrixTile, dtype: DType, a: Loader, b: Loader) -> None:
        super().__init__(code, tile, dtype, a, b)
        shape = tile.shape
        self._rows = range(tile.m // (tile.down * shape.m))
        self._columns = range(tile.n // (tile.across * shape.n))
        self._gap = tile.threads // (tile.n // 4)
        stages = sum(
            stage_vectors(side, terms, loader.per_vector, loader.k_major)
            for side, terms, loader in ((tile.m, tile.terms, a), (tile.n, tile.staged_terms, b))
        )
        self._first_sum, self._band = self._arrange(stages)
        self.matrices = Matrices(code, shape, max(stages, self._first_sum + tile.sums_vectors(self._band)))
        code.line(f"let x = i32(subgroup % {tile.across}u);")
        code.line(f"let y = i32(subgroup / {tile.across}u % {tile.down}u);")
        code.line(f"let slice = i32(subgroup / {tile.across * tile.down}u % {tile.sliced_k}u);")
        for i, j in itertools.product(self._rows, self._columns):
            code.line(f"var sums{i}_{j} = {self.matrices.zero};")

    def stages(self) -> tuple[MatrixStage, MatrixStage]:
        a = MatrixStage(self.matrices, self.loaders[0], self.tile.m, "first_a", 0)
        kind = HalvedStage if self.tile.halved else MatrixStage
        return a, kind(self.matrices, self.loaders[1], self.tile.n, "first_b", a.end)

    def add_product(self, a: MatrixStage, b: MatrixStage) -> None:
        self.add_part(a, b, 0)

    def add_part(self, a: MatrixStage, b: MatrixStage, part: int) -> None:
        """Adds the product of that part of the step, which is all that `b` holds."""
        tile = self.tile
        first = part * tile.staged_terms
        self._multiply(a, b, range(first, first + tile.staged_terms, tile.shape.k * tile.sliced_k))

    def _arrange(self, stages: int) -> tuple[int, int]:
        """The vector at which the sums lie, and the rows of a band, given the vectors of the stages.

        Workgroup memory limits how many workgroups a core runs, so the sums take no more than the stages.
        """
        tile = self.tile
        bands = [rows for rows in range(tile.least_band, tile.m + 1, tile.least_band) if tile.m % rows == 0]
        return 0, max((rows for rows in bands if tile.sums_vectors(rows) <= stages), default=bands[0])

    def _multiply(self, a: MatrixStage, b: MatrixStage, terms: range) -> None:
        """Takes the matrices that start at these terms of the step."""
        tile = self.tile
        shape = tile.shape
        own_a = self.code.let(f"y * {a.offset(shape.m, 0)} + slice * {a.offset(0, shape.k)}")
        own_b = self.code.let(f"x * {b.offset(shape.n, 0)} + slice * {b.offset(0, shape.k)}")
        for k in terms:
            rows = (a.offset(i * tile.down * shape.m, k) for i in self._rows)
            lefts = [a.factor("left", f"{own_a} + {row}") for row in rows]
            columns = (b.offset(j * tile.across * shape.n, k % tile.staged_terms) for j in self._columns)
            rights = [b.factor("right", f"{own_b} + {column}") for column in columns]
            for i, j in itertools.product(self._rows, self._columns):
                self.matrices.multiply_add(f"sums{i}_{j}", lefts[i], rights[j])

    def results(self, epilogue: Epilogue) -> None:
        code = self.code
        at_once = min(self.ROWS_AT_ONCE, -(-self._band // self._gap))
        with self._each_row(at_once):
            lines = ["line", *(code.let(f"line + {n * self._gap}") for n in range(1, at_once))]
            if self._band % (at_once * self._gap) or not sym.divides(self.tile.m, epilogue.rows):
                lines[1:] = [code.let(f"select(line, {other}, {other} < height)") for other in lines[1:]]
            rows = [f"first_a + band + {line}" for line in lines]
            epilogue.deliver_rows(rows, "first_b + quad * 4", [self._total(line) for line in lines])

    def iterations(self, steps: Size) -> Size:
        return steps + 6 * self.tile.m

    @contextmanager
    def _each_row(self, at_once: int) -> Iterator[None]:
        """Loops over the thread's rows `band + line` that lie inside the result, with their sums laid out.

        Loops leave one copy of the epilogue to compile.
        """
        code = self.code
        tile = self.tile
        rows = code.module.size(self.loaders[0].rows)
        code.line(f"let quad = i32(thread_number % {tile.n // 4}u);")
        top = code.let(f"i32(thread_number / {tile.n // 4}u)")
        if tile.threads % (tile.n // 4):
            top = code.let(f"select({tile.m}, {top}, {top} < {self._gap})")
        with code.loop("band", "0", str(tile.m), self._band):
            code.barrier()
            for first in range(0, tile.m, self._band):
                with code.block(f"if (band == {first})"):
                    self._lay_out(first)
            code.barrier()
            code.line(f"let height = min({self._band}, {rows} - first_a - band);")
            with code.loop("line", top, "height", at_once * self._gap):
                yield

    def _lay_out(self, first: int) -> None:
        """Stores the band that starts at this row, slice after slice."""
        tile = self.tile
        shape = tile.shape
        pitch = tile.sums_pitch
        width = shape.n * DTYPES[shape.sums].itemsize // 16
        own = self.code.let(f"(slice * {self._band} + y * {shape.m}) * {pitch} + x * {width}")
        for i, j in itertools.product(self._rows, self._columns):
            line = i * tile.down * shape.m - first
            if 0 <= line < self._band:
                at = f"{own} + {self._first_sum + line * pitch + j * tile.across * width}"
                self.matrices.store_sums(f"sums{i}_{j}", at, pitch)

    def _total(self, line: str) -> str:
        """Names the thread's four sums of a row of the band."""
        parts = (f"bitcast<{self.vector}>({vector})" for vector in self._slices(line, "quad"))
        return self.code.snapshot(" + ".join(parts))

    def _slices(self, line: str, vector: str) -> list[str]:
        pitch = self.tile.sums_pitch
        starts = (self._first_sum + n * self._band * pitch for n in range(self.tile.sliced_k))
        return [self.matrices.read(f"{line} * {pitch} + {vector} + {start}") for start in starts]


class HalfMatrixSums(MatrixSums):
    """For units that only sum in float16. The threads keep float32 totals, and the loaders are k-major."""

    # A float16 sum loses digits as it grows, so it moves to its total after this many terms.
    FLUSH_EVERY = 256
    ROWS_AT_ONCE = 1

    @contextmanager
    def steps(self) -> Iterator[None]:
        code = self.code
        tile = self.tile
        run = max(self.FLUSH_EVERY * tile.sliced_k // tile.terms, 1)
        code.line(f"var totals: array<vec4f, {-(-tile.m // self._gap)}>;")
        with code.loop("first", "start", "stop", run):
            with code.loop("step", "first", f"min(first + {run}, stop)"):
                yield
            with code.block(f"if (first + {run} < stop)"):
                with self._each_row(1):
                    code.line(f"{self._own_total('line')} += {self._widened('line')};")
                code.barrier()
                for i, j in itertools.product(self._rows, self._columns):
                    code.line(f"sums{i}_{j} = {self.matrices.zero};")

    def iterations(self, steps: Size) -> Size:
        each_row = steps * self.tile.k + steps + 12
        return steps + -(-self.tile.m // self._gap) * each_row

    def _own_total(self, line: str) -> str:
        return f"totals[(band + {line}) / {min(self._gap, self._band)}]"

    def _widened(self, line: str) -> str:
        parts = []
        for vector in map(self.code.snapshot, self._slices(line, "quad / 2")):
            words = self.code.let(f"select({vector}.xy, {vector}.zw, quad % 2 == 1)")
            parts.append(f"vec4f(unpack2x16float({words}.x), unpack2x16float({words}.y))")
        return " + ".join(parts)

    def _total(self, line: str) -> str:
        """An overflow stays infinite or NaN through every later addition. Such a sum is taken again."""
        code = self.code
        a, b = self.loaders
        code.line(f"var total = {self._own_total(line)} + {self._widened(line)};")
        with (
            code.loop("n", "0", "4"),
            code.block(f"if (!{code.module.library_function('is_finite')}(total[n]))"),
        ):
            code.line(f"let row = first_a + band + {line};")
            code.line(f"let column = min(first_b + quad * 4 + n, {code.module.size(b.rows - 1)});")
            code.line("var sum = 0.0;")
            add_unrounded(code, a, b, first="0", stride=1)
            code.line("total[n] = sum;")
        return "total"
