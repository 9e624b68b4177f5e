"""Attention for many queries on the matrix units, with float16 terms and float32 sums.

A matrix cannot be scaled by rows, so the softmax does not follow each query's maximum at every step. It
subtracts an earlier maximum, `reference`, until a score exceeds that by `HEADROOM`. Only then does the
workgroup take its sums through memory to rescale them.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.primitives import Attention
from etwgpu.ir.promotion import F32
from etwgpu.ir.sym import Size
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Choice, Kernel
from etwgpu.shaders.kernels.attention import operands
from etwgpu.shaders.kernels.attention.matrix_blocks import MatrixBlock
from etwgpu.shaders.kernels.matmul.loaders import Loader, Operand
from etwgpu.shaders.kernels.matmul.matrix_stage import MatrixStage
from etwgpu.shaders.kernels.matmul.matrix_tiles import stage_vectors
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.matrices import Matrices
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import literal, variable
from etwgpu.shaders.wgsl.teams import Teams

# A weight is a float16, which holds e to this power.
HEADROOM = 11.0


def on_matrices(root: Attention, job: Job, choice: Choice[MatrixBlock], when: Size) -> Kernel:
    block = choice.taken
    *batch, queries, _ = root.shape
    down = sym.ceil_div(queries, block.queries)
    module = Module(job.target, block.threads, sym.product(batch) * down, when)
    code = Code(module)
    code.line(f"let batch = group / {module.size(down)};")
    code.line(f"let block = group % {module.size(down)};")
    code.line(f"let first = block * {block.queries};")
    _find_steps(code, root, job, block)
    writer = _Writer(code, root, job, block)
    writer.hold_queries()
    with code.block("if (start < stop)"):
        writer.k.prefetch("start")
        writer.v.prefetch("start")
        writer.k.commit("start")
        writer.k.prefetch("min(start + 1, stop - 1)")
    code.barrier()
    writer.multiply_keys()
    with code.loop("step", "start", "stop"):
        code.barrier()
        writer.store_dots()
        writer.k.commit("min(step + 1, stop - 1)")
        writer.v.commit("step")
        # Without the branch, NVIDIA's compiler moves these loads down to the next step's commits.
        with code.block("if (step + 1 < stop)"):
            writer.k.prefetch("min(step + 2, stop - 1)")
            writer.v.prefetch("step + 1")
        code.barrier()
        # The matrix units take the next step's keys while the threads weigh this step's.
        writer.multiply_keys()
        writer.weigh()
        writer.rescale_if_needed()
        writer.add_values()
    writer.finish()
    steps = sym.ceil_div(root.k.shape[-2], block.keys)
    return job.kernel(
        module,
        code.text(),
        f"attention {block}",
        flops=operands.flops(root),
        choice=choice,
        iterations=(steps + 1) * (writer.width // 2 + 2) + block.queries,
    )


def _find_steps(code: Code, root: Attention, job: Job, block: MatrixBlock) -> None:
    """Defines `start` and `stop`. The keys of other steps are hidden from all of the block's queries."""
    key_range = operands.declare_key_range(root, job, code.module)
    code.line(f"let last = min(first + {block.queries}, {code.module.size(root.shape[-2])}) - 1;")
    code.line(f"var span = {key_range}(batch, last);")
    if root.key_range is not None:
        with code.loop("other", "0", str(block.queries)):
            code.line(f"let own = {key_range}(batch, min(first + other, last));")
            code.line("span = vec2i(min(span.x, own.x), max(span.y, own.y));")
    code.line(f"let start = span.x / {block.keys};")
    code.line(f"let stop = (span.y + {block.keys - 1}) / {block.keys};")


class _Writer:
    """Workgroup memory holds a step's keys, its values, and then its scores.

    A team takes the scores of query `line`, a run for each thread. Once they have all read theirs, to find
    the maximum, they leave the weights in the row's first half.
    """

    def __init__(self, code: Code, root: Attention, job: Job, block: MatrixBlock) -> None:
        self.code = code
        self.root = root
        self.job = job
        self.block = block
        self.shape = shape = block.shape
        self.depth, self.width = block.padded(int(root.q.shape[-1]), int(root.shape[-1]))
        self._rows = range(block.queries // (block.down * shape.m))
        self._columns = range(self.width // (block.across * shape.n))
        self._keys = range(block.keys // (block.across * shape.n))
        self._run = block.keys // 4 // block.team
        # Eight threads reach memory at once, and in eight rows they share no bank.
        self._teams = Teams(block.threads, block.team, 8)

        q = self._loader(Operand("q", root.q, -2), block.queries, self.depth)
        k = self._loader(Operand("k", root.k, -2), block.keys, self.depth)
        v = self._loader(Operand("v", root.v, -2), block.keys, self.width)
        for_q, for_k, for_v = (
            stage_vectors(side, loader.terms, loader.per_vector, loader.k_major)
            for side, loader in ((self.depth, q), (self.depth, k), (self.width, v))
        )
        self._scores = for_k + for_v
        self.matrices = Matrices(code, shape, max(for_q, self._scores + block.queries * block.pitch))
        self._rescale_at = f"{code.module.workgroup_array('rescale_at', 'atomic<i32>', 4, 1)}[0]"
        self.q = MatrixStage(self.matrices, q, self.depth, "0", 0)
        self.k = MatrixStage(self.matrices, k, self.depth, "0", 0)
        self.v = MatrixStage(self.matrices, v, self.width, "0", for_k)

        code.line(f"let x = i32(subgroup % {block.across}u);")
        code.line(f"let y = i32(subgroup / {block.across}u % {block.down}u);")
        code.line(f"let own_rows = {self._scores} + y * {shape.m * block.pitch};")
        code.line(f"let member = i32(thread_number / 8u % {block.team}u);")
        code.line(f"let line = i32(thread_number / {8 * block.team}u * 8u + thread_number % 8u);")
        code.line(f"let own_row = {self._scores} + line * {block.pitch};")
        code.line(f"atomicStore(&{self._rescale_at}, -1);")
        code.line("// A finite start keeps differences from becoming NaN while every key so far is hidden.")
        code.line("var reference = -3.4028234e38f;")
        code.line("var row_sum = 0.0f;")
        for i, j in itertools.product(self._rows, self._columns):
            code.line(f"var total{i}_{j} = {self.matrices.zero};")
        for i, j in itertools.product(self._rows, self._keys):
            code.line(f"var dots{i}_{j} = {self.matrices.zero};")

    def hold_queries(self) -> None:
        """They pass through workgroup memory once, and stay in registers."""
        q = self.q
        q.prefetch("block")
        q.commit("block")
        self.code.barrier()
        for i, k in itertools.product(self._rows, range(0, self.depth, self.shape.k)):
            at = f"y * {q.offset(0, self.shape.m)} + {q.offset(k, i * self.block.down * self.shape.m)}"
            self.code.line(f"let query{i}_{k} = {q.factor('left', at, sums_rows=True)};")
        self.code.barrier()

    def multiply_keys(self) -> None:
        shape = self.shape
        for i, j in itertools.product(self._rows, self._keys):
            self.code.line(f"dots{i}_{j} = {self.matrices.zero};")
        for k, j in itertools.product(range(0, self.depth, shape.k), self._keys):
            at = f"x * {self.k.offset(0, shape.n)} + {self.k.offset(k, j * self.block.across * shape.n)}"
            keys = self.k.factor("right", at, sums_rows=True)
            for i in self._rows:
                self.matrices.multiply_add(f"dots{i}_{j}", f"query{i}_{k}", keys)

    def store_dots(self) -> None:
        for i, j in itertools.product(self._rows, self._keys):
            self.matrices.store_sums(f"dots{i}_{j}", self._place(i, j), self.block.pitch)

    def weigh(self) -> None:
        """Turns the thread's scores into weights."""
        code = self.code
        biased = operands.declare_biased_quad(self.root, self.job, code.module, self.block.keys)
        run = range(self._run)
        code.line(f"let first_quad = step * {self.block.keys // 4} + member * {self._run};")
        for n in run:
            dots = f"bitcast<vec4f>({self.matrices.read(f'own_row + member * {self._run} + {n}')})"
            code.line(f"var scores{n} = {biased}(batch, min(first + line, last), first_quad + {n}, {dots});")
        self._hide_padding()
        most = "scores0"
        for n in run[1:]:
            most = code.let(f"max({most}, scores{n})")
        own_max = code.let(f"max(max({most}.x, {most}.y), max({most}.z, {most}.w))")
        code.line(f"let row_max = {self._over_team('fmax', own_max)};")
        code.line("var rescale = 1.0f;")
        with code.block(f"if (row_max - reference > {HEADROOM})"):
            code.line("rescale = exp(max(reference - row_max, -200.0));")
            code.line("reference = row_max;")
            code.line("row_sum *= rescale;")
            code.line(f"if (step > start) {{ atomicStore(&{self._rescale_at}, step); }}")
        for n in run:
            code.line(f"let weights{n} = exp(scores{n} - reference);")
        code.line(f"let added = {' + '.join(f'weights{n}' for n in run)};")
        code.line("row_sum += (added.x + added.y) + (added.z + added.w);")
        for n in run[::2]:
            pairs = (f"pack2x16float(weights{n + m}.{half})" for m in (0, 1) for half in ("xy", "zw"))
            code.line(f"let packed{n // 2} = vec4u({', '.join(pairs)});")
        self._store_weights()

    def rescale_if_needed(self) -> None:
        """Its first statement is a barrier."""
        code = self.code
        with code.block(f"if (workgroupUniformLoad(&{self._rescale_at}) == step)"):
            with self._each_total("rescale", reload=True) as (at, totals, factor):
                self.matrices.write(at, code.let(f"bitcast<vec4u>({totals} * {factor})"))
            code.barrier()
            self._store_weights()
            code.barrier()

    def add_values(self) -> None:
        block = self.block
        shape = self.shape
        per_vector = 16 // self.matrices.element_bytes
        for k in range(0, block.keys, shape.k):
            weights = []
            for i in self._rows:
                at = i * block.down * shape.m * block.pitch + k // 8
                first = f"(own_rows + {at}) * {per_vector}"
                weights.append(self.matrices.load_factor("left", first, block.pitch, k_major=True))
            for j in self._columns:
                offset = self.v.offset(j * block.across * shape.n, k)
                values = self.v.factor("right", f"x * {self.v.offset(shape.n, 0)} + {offset}")
                for i in self._rows:
                    self.matrices.multiply_add(f"total{i}_{j}", weights[i], values)

    def finish(self) -> None:
        code = self.code
        finish = operands.declare_finish(self.root, self.job, code.module)
        empty = literal(code.module, self.root.empty_row_value, F32)
        _, quads = operands.quads(self.root)
        with (
            self._each_total(self._over_team("add", "row_sum"), reload=False) as (_, totals, row_sum),
            code.block(f"if (first + row <= last && band + quad < {quads})"),
        ):
            result = f"select({totals} / {row_sum}, vec4f({empty}), bitcast<u32>({row_sum}) == 0u)"
            code.line(f"{finish}(batch, first + row, band + quad, {result});")

    @contextmanager
    def _each_total(self, of_row: str, reload: bool) -> Iterator[tuple[str, str, str]]:
        """Takes the totals through the place of the scores, a band of columns at a time.

        Loops over vector `band + quad` of each `row`. Gives its place, its value, and that row's `of_row`.
        """
        code = self.code
        block = self.block
        quads = block.keys // 4
        with code.loop("band", "0", str(self.width // 4), quads):
            code.barrier()
            for i, j, at in self._in_band():
                self.matrices.store_sums(f"total{i}_{j}", at, block.pitch)
            with code.block("if (member == 0)"):
                self.matrices.write(f"own_row + {quads}", f"vec4u(bitcast<u32>({of_row}))")
            code.barrier()
            with code.loop("at", "thread_number", f"{block.queries * quads}u", block.threads):
                code.line(f"let row = i32(at / {quads}u);")
                code.line(f"let quad = i32(at % {quads}u);")
                start = code.let(f"{self._scores} + row * {block.pitch}")
                totals = code.snapshot(f"bitcast<vec4f>({self.matrices.read(f'{start} + quad')})")
                number = code.snapshot(f"bitcast<f32>({self.matrices.read(f'{start} + {quads}')}.x)")
                yield f"{start} + quad", totals, number
            if reload:
                code.barrier()
                for i, j, at in self._in_band():
                    self.matrices.load_sums(f"total{i}_{j}", at, block.pitch)

    def _in_band(self) -> Iterator[tuple[int, int, str]]:
        """The totals with their places, each in a block that runs for its band."""
        count = len(self._keys)
        for first in self._columns[::count]:
            with self.code.block(f"if (band == {first // count * self.block.keys // 4})"):
                for i, j in itertools.product(self._rows, self._columns[first : first + count]):
                    yield i, j, self._place(i, j - first)

    def _place(self, i: int, j: int) -> str:
        """The first vector of one of the subgroup's matrices of scores."""
        block = self.block
        quads = self.shape.n // 4
        offset = i * block.down * self.shape.m * block.pitch + j * block.across * quads
        return f"own_rows + x * {quads} + {offset}"

    def _hide_padding(self) -> None:
        code = self.code
        keys = self.root.k.shape[-2]
        if sym.divides(self.block.keys, keys):
            return
        hidden = literal(code.module, -math.inf, F32)
        with code.block(f"if (step == {code.module.size(keys // self.block.keys)})"):
            for n in range(self._run):
                inside = f"(first_quad + {n}) * 4 + vec4i(0, 1, 2, 3) < vec4i({code.module.size(keys)})"
                code.line(f"scores{n} = select(vec4f({hidden}), scores{n}, {inside});")

    def _store_weights(self) -> None:
        for n in range(self._run // 2):
            self.matrices.write(f"own_row + member * {self._run // 2} + {n}", f"packed{n}")

    def _over_team(self, op: str, value: str) -> str:
        (combined,) = self._teams.combine(self.code, op, [variable(value, F32)])
        return self.code.value(combined)

    def _loader(self, operand: Operand, terms: int, padded_rows: int) -> Loader:
        k_major = operand.is_k_major(self.job)
        return Loader(self.code.module, self.job, operand, DType.float16, terms, k_major, padded_rows)
