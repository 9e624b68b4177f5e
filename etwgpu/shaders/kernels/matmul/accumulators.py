"""The sums of one tile: who holds them, in which type, and which instructions add to them."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from etwgpu.ir.dtype import DType
from etwgpu.ir.promotion import F32
from etwgpu.ir.sym import Size
from etwgpu.shaders.kernels.matmul.epilogue import Epilogue
from etwgpu.shaders.kernels.matmul.loaders import Loader
from etwgpu.shaders.kernels.matmul.stage import BlockStage, Fragment, Stage
from etwgpu.shaders.kernels.matmul.tiles import Tile
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.routine import PACKED_DOT, SHADER_F16
from etwgpu.shaders.wgsl.scalars import register

TileT = TypeVar("TileT")
StageT = TypeVar("StageT", bound=Stage)


class Accumulator(ABC, Generic[TileT, StageT]):
    """What the tiled loop asks of a way to multiply. Making one declares its sums, at zero.

    Its statements see `batch`, the tile's first row `first_a` and first column `first_b`, and the range
    of its steps, `start` to `stop`.
    """

    # Whether to load the last step twice, rather than branch around the prefetch after it.
    always_prefetches = False

    def __init__(self, code: Code, tile: TileT, dtype: DType, a: Loader, b: Loader) -> None:
        self.code = code
        self.tile = tile
        self.vector = f"vec4<{register(dtype)}>"
        self.loaders = (a, b)

    @abstractmethod
    def stages(self) -> tuple[StageT, StageT]:
        """Declares the operands' stages, in the layout that `add_product` reads."""

    @contextmanager
    def steps(self) -> Iterator[None]:
        """The loop of `step`."""
        with self.code.loop("step", "start", "stop"):
            yield

    @abstractmethod
    def add_product(self, a: StageT, b: StageT) -> None:
        """Adds the product of what the stages hold."""

    @abstractmethod
    def results(self, epilogue: Epilogue) -> None:
        """Delivers each sum of the tile, in some thread."""

    @abstractmethod
    def iterations(self, steps: Size) -> Size:
        """How often a thread's loops go round at most, in that many steps."""


class ThreadSums(Accumulator[Tile, BlockStage]):
    """Thread `(y, x)` of each slice holds `tm` by `tn` sums, in blocks of four by four across the tile."""

    def __init__(self, code: Code, tile: Tile, dtype: DType, a: Loader, b: Loader) -> None:
        super().__init__(code, tile, dtype, a, b)
        self.array = code.module.workgroup_array("stage", "vec4u", 16, tile.vectors)
        # Each total is four neighbouring sums of a row.
        self.places = list(itertools.product(range(tile.tm), range(tile.tn // 4)))
        lanes = tile.lanes
        down = tile.threads_down
        across = tile.threads_across
        # Neighbouring threads form a compact block of results, so that they share their operands.
        strip = f"thread_number / {lanes * down}u % {across // lanes}u"
        code.line(f"let x = i32(thread_number % {lanes}u + {strip} * {lanes}u);")
        code.line(f"let y = i32(thread_number / {lanes}u % {down}u);")
        code.line(f"let slice = i32(thread_number / {across * down}u);")
        for i, j in self.places:
            self._declare(i, j)

    @property
    def staged_type(self) -> str:
        return self.vector

    @abstractmethod
    def _multiply(self, a: Fragment, b: Fragment) -> None:
        """Adds the product of a quad of the thread's rows and of its columns."""

    def _declare(self, i: int, j: int) -> None:
        self.code.line(f"var total{i}_{j}: {self.vector};")

    def stages(self) -> tuple[BlockStage, BlockStage]:
        a = BlockStage(self.code, self.tile, self.loaders[0], self.tile.m, self.array, 0)
        b = BlockStage(self.code, self.tile, self.loaders[1], self.tile.n, self.array, a.end)
        return a, b

    def add_product(self, a: BlockStage, b: BlockStage) -> None:
        for _ in self._each_quad():
            rows = a.read("quad + slice", "y", self.tile.tm // 4, self.staged_type)
            columns = b.read("quad + slice", "x", self.tile.tn // 4, self.staged_type)
            self._multiply(rows, columns)

    def _each_quad(self) -> Iterator[None]:
        """Opens a block for each copy of the loop's body."""
        if not self.tile.unroll:
            with self.code.loop("quad", "0", str(self.tile.quads), self.tile.sliced_k):
                yield
            return
        for quad in range(0, self.tile.quads, self.tile.sliced_k):
            with self.code.block():
                self.code.line(f"let quad = {quad};")
                yield

    def _each_row(self, a: Fragment, term: str = "{}") -> Iterator[tuple[int, int, str]]:
        """Names each word just before its use. Gives its row, its place in the quad, and the name."""
        for k, i in itertools.product(range(4), range(self.tile.tm)):
            self.code.line(f"let row{i}_{k} = {term.format(a.word(i, k))};")
            yield i, k, f"row{i}_{k}"

    def _name_columns(self, b: Fragment, term: str = "{}") -> None:
        for k, j in itertools.product(range(4), range(self.tile.tn)):
            self.code.line(f"let column{j}_{k} = {term.format(b.word(j, k))};")

    def _row_offset(self, i: int) -> int:
        return i // 4 * 4 * self.tile.threads_down + i % 4

    def results(self, epilogue: Epilogue) -> None:
        if self.tile.sliced_k > 1:
            self._add_slices(epilogue)
            return
        for i, j in self.places:
            row = f"first_a + y * 4 + {self._row_offset(i)}"
            column = f"first_b + x * 4 + {j * 4 * self.tile.threads_across}"
            epilogue.deliver(row, column, f"total{i}_{j}")

    def iterations(self, steps: Size) -> Size:
        return steps * (self.tile.quads + 2)

    def _add_slices(self, epilogue: Epilogue) -> None:
        """Each slice lays its totals out in workgroup memory, row by row, and all threads add them up."""
        code = self.code
        tile = self.tile
        per_row = tile.n // 4
        area = tile.m * per_row
        code.barrier()
        for i, j in self.places:
            offset = self._row_offset(i) * per_row + j * tile.threads_across
            at = f"slice * {area} + y * {tile.n} + x + {offset}"
            code.line(f"{self.array}[{at}] = bitcast<vec4u>(total{i}_{j});")
        code.barrier()
        with code.loop("at", "thread", str(area), tile.threads):
            parts = (f"bitcast<{self.vector}>({self.array}[at + {n * area}])" for n in range(tile.sliced_k))
            code.line(f"let total = {' + '.join(parts)};")
            epilogue.deliver(f"first_a + at / {per_row}", f"first_b + at % {per_row} * 4", "total")


class Words(ThreadSums):
    """A term is a float32 or an int32."""

    def _multiply(self, a: Fragment, b: Fragment) -> None:
        blocks = range(self.tile.tn // 4)
        for k, j in itertools.product(range(4), blocks):
            columns = ", ".join(b.word(4 * j + n, k) for n in range(4))
            self.code.line(f"let columns{j}_{k} = {self.vector}({columns});")
        for i, k, row in self._each_row(a):
            for j in blocks:
                self._multiply_add(f"total{i}_{j}", row, f"columns{j}_{k}")

    def _multiply_add(self, total: str, row: str, columns: str) -> None:
        self.code.line(f"{total} += {row} * {columns};")


class Floats(Words):
    def _multiply_add(self, total: str, row: str, columns: str) -> None:
        self.code.line(f"{total} = fma(vec4f({row}), {columns}, {total});")


class PackedBytes(ThreadSums):
    """A word is four int8 terms."""

    @property
    def staged_type(self) -> str:
        return "vec4u"

    def _multiply(self, a: Fragment, b: Fragment) -> None:
        self.code.module.extensions.add(PACKED_DOT)
        dot = self.code.module.library_function("dot_bytes")
        self._name_columns(b)
        for i, k, row in self._each_row(a):
            for j in range(self.tile.tn // 4):
                dots = ", ".join(f"{dot}({row}, column{4 * j + n}_{k})" for n in range(4))
                self.code.line(f"total{i}_{j} += vec4i({dots});")


class HalfPairs(ThreadSums):
    """A word is two float16 terms, which add to a pair of float16 sums. The totals are float32."""

    # A float16 sum loses digits as it grows, so it moves to its total after this many words.
    FLUSH_EVERY = 256
    always_prefetches = True

    @property
    def staged_type(self) -> str:
        return "vec4u"

    def _declare(self, i: int, j: int) -> None:
        super()._declare(i, j)
        self.code.module.features.add(SHADER_F16)
        for n in range(4):
            self.code.line(f"var pair{i}_{4 * j + n}: vec2<f16>;")

    def _multiply(self, a: Fragment, b: Fragment) -> None:
        halves = "vec2<f16>(unpack2x16float({}))"
        self._name_columns(b, halves)
        for i, k, row in self._each_row(a, halves):
            for j in range(self.tile.tn):
                self.code.line(f"pair{i}_{j} = fma({row}, column{j}_{k}, pair{i}_{j});")

    @contextmanager
    def steps(self) -> Iterator[None]:
        code = self.code
        tile = self.tile
        run = max(self.FLUSH_EVERY * tile.sliced_k // tile.k, 1)
        with code.loop("first", "start", "stop", run):
            with code.loop("step", "first", f"min(first + {run}, stop)"):
                yield
            for i, j in itertools.product(range(tile.tm), range(tile.tn)):
                code.line(f"total{i}_{j // 4}.{'xyzw'[j % 4]} += f32(pair{i}_{j}.x + pair{i}_{j}.y);")
                code.line(f"pair{i}_{j} = vec2<f16>();")
        self._mend_overflow()

    def _mend_overflow(self) -> None:
        """Takes each sum that is not finite again, in float32.

        An overflow in a product or in a pair stays infinite or NaN through every later addition, so one
        test of all the totals finds it. The hot loop pays nothing.
        """
        code = self.code
        tile = self.tile
        totals = [f"total{i}_{j}" for i, j in self.places]
        is_finite = code.module.library_function("is_finite")
        code.line(f"let overall = {_pairwise_sum(totals)};")
        # Each turn mends the first sum and moves it to the end. An array with a variable index would take
        # the totals out of their registers, and `unit` keeps the loop from being unrolled.
        with (
            code.block(f"if (!{is_finite}((overall.x + overall.y) + (overall.z + overall.w)))"),
            code.loop("turn", "0", f"{tile.tm * tile.tn} * i32(unit)"),
        ):
            code.line(f"var sum = {totals[0]}.x;")
            with code.block(f"if (!{is_finite}(sum))"):
                code.line(f"let i = turn / {tile.tn};")
                code.line(f"let j = turn % {tile.tn};")
                self._sum_in_float32()
            for total, following in zip(totals, [*(f"{total}.x" for total in totals[1:]), "sum"]):
                code.line(f"{total} = vec4f({total}.yzw, {following});")

    def _sum_in_float32(self) -> None:
        """Sets `sum` to this slice's share of the thread's sum `(i, j)`, straight from the loaders."""
        code = self.code
        tile = self.tile
        a, b = self.loaders
        row = f"first_a + y * 4 + i / 4 * {4 * tile.threads_down} + i % 4"
        column = f"first_b + x * 4 + j / 4 * {4 * tile.threads_across} + j % 4"
        code.line(f"let row = min({row}, {code.module.size(a.rows - 1)});")
        code.line(f"let column = min({column}, {code.module.size(b.rows - 1)});")
        code.line("sum = 0.0;")
        add_unrounded(code, a, b, first="slice", stride=tile.sliced_k)

    def iterations(self, steps: Size) -> Size:
        each_sum = steps * (self.tile.quads // self.tile.sliced_k) + 2
        return super().iterations(steps) + steps + self.tile.tm * self.tile.tn * each_sum


def add_unrounded(code: Code, a: Loader, b: Loader, first: str, stride: int) -> None:
    """Adds to `sum`, in float32, every `stride`-th quad of `row` times `column`, from quad `first` on."""
    quads = a.terms // a.per_vector
    with code.loop("at", f"start * {quads} + {first}", f"stop * {quads}", stride):
        step_and_term = f"at / {quads}, at % {quads}"
        code.line(f"let left = {a.declare_unrounded()}(batch, row, {step_and_term});")
        code.line(f"let right = {b.declare_unrounded()}(batch, column, {step_and_term});")
        code.line("sum += dot(left[0], right[0]) + dot(left[1], right[1]);")


def _pairwise_sum(terms: Sequence[str]) -> str:
    if len(terms) == 1:
        return terms[0]
    middle = len(terms) // 2
    return f"({_pairwise_sum(terms[:middle])} + {_pairwise_sum(terms[middle:])})"


# By the type of a term.
ACCUMULATORS: dict[DType, type[ThreadSums]] = {
    F32: Floats,
    DType.int32: Words,
    DType.uint32: Words,
    DType.float16: HalfPairs,
    DType.int8: PackedBytes,
}
