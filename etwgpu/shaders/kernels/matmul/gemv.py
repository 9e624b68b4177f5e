"""Matrix products with few rows, whose speed is that of reading the right operand once."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from etwgpu.ir import shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Matmul
from etwgpu.ir.sym import Size
from etwgpu.shaders.job import Job, Kernel
from etwgpu.shaders.kernels.matmul import dequantize
from etwgpu.shaders.wgsl.function import Code, register, variable
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.teams import Teams, power_of_two

MAX_ROWS = 4
# About as many threads as a large GPU runs at once.
_RESIDENT = 1 << 17


@dataclass(frozen=True)
class Cut:
    """A team sums `width` neighbouring columns of one row. A member takes `runs` of `run` terms at a step.

    With `staged`, the row reaches the teams through workgroup memory.
    """

    teams: Teams
    width: int
    run: int
    staged: bool = False
    runs: int = 1

    def __str__(self) -> str:
        return (
            f"{self.teams.threads}/{self.teams.size}/{self.width}x{self.run}x{self.runs}" + "s" * self.staged
        )

    @property
    def vectors(self) -> int:
        """Of workgroup memory. A spare one after each run keeps the members on different banks."""
        return self.teams.size * self.runs * (self.run // 4 + 1) * self.staged


def along_depth(job: Job, root: Matmul, operand: int) -> bool:
    """Whether an operand's neighbours in memory lie along the summed dimension."""
    depth, other = (root.rank - 1, root.rank - 2) if operand == 0 else (root.rank - 2, root.rank - 1)
    order = [dim for dim in job.order(root.operands[operand]) if dim in (depth, other)]
    return order[-1:] != [other]


def _cut(root: Matmul, job: Job) -> Cut:
    *batch, _, columns = root.shape
    depth, deep = root.a.shape[-1], along_depth(job, root, 1)
    bits = dequantize.bits(job.read(root.b, tuple(sym.index(f"i{d}", n) for d, n in enumerate(root.b.shape))))
    longest = max(128 // bits, 4) if deep else 4
    run = next(n for n in (32, 16, 8, 4, 1) if n <= longest and sym.divides(n, depth))
    widths = [n for n in ((4, 8, 2) if len(job.roots) == 1 else (2, 4, 1)) if sym.divides(n, columns)] or [1]
    chunks, lines = sym.typical(depth) // run, sym.typical(sym.product(batch) * columns)
    if job.target.swiftshader:
        # Teams need barriers, so only a very long sum is shared out.
        return Cut(Teams(64, power_of_two(chunks / 8192, 64)), widths[0], min(run, 8))
    wanted = max(min(chunks / max(8 // run, 1), _RESIDENT * widths[0] / max(lines, 1)), 32 * deep)
    size = power_of_two(max(min(wanted, chunks, 128 if deep else 64), chunks / 16384), 256)
    if not deep:
        return Cut(Teams(256, size, 256 // size), widths[0], run)
    sizes = [n for n in (size, size // 2, size * 2, size // 4) if n == size or 8 <= n <= min(chunks, 256)]
    cuts = [
        Cut(Teams(threads, n), width, run, run > 8, runs)
        for threads, n, width, runs in itertools.product((256, 128), sizes, widths, (1, 2, 4))
        if n <= threads and (runs == 1 or (n * runs <= chunks and width * runs * len(job.roots) <= 16))
    ]
    # Where columns are plenty, smaller teams with two loads under way overlap memory and arithmetic best.
    if run > 8 and lines * len(job.roots) >= 16384 and 32 <= size <= chunks // 2:
        cuts = list(dict.fromkeys([Cut(Teams(256, size // 2), widths[0], run, True, 2), *cuts]))
    room = job.target.max_workgroup_bytes
    fitting = [
        cut for cut in cuts if 16 * cut.vectors + 4 * cut.teams.threads * cut.width * len(job.roots) <= room
    ]
    return job.choose(f"gemv {bits} bits {len(job.roots)}x{lines}x{sym.typical(depth)}", fitting)


def gemv(root: Matmul, job: Job, when: Size) -> Kernel:
    *batch, rows, columns = root.shape
    depth, cut = root.a.shape[-1], _cut(root, job)
    roots = [other for other in job.roots if isinstance(other, Matmul)]
    teams, width, run = cut.teams, cut.width, cut.run
    chunks, lines = depth // run, columns // width
    # A workgroup stays in one row. The rows of a block of columns run together, and share it in the cache.
    grid = (*batch, teams.groups(lines), rows)
    steps = sym.ceil_div(chunks, teams.size * cut.runs)
    job.limit_loops(sym.where(when, steps, 0))
    module = Module(job, teams.threads, sym.product(grid), when)
    code = Code(module)
    *at, block, row = shapes.unflatten(sym.index("group", module.groups), grid)
    first = teams.enter(code, lines, code.index(block))
    own = [first * width + n for n in range(width)]
    totals = [variable(f"total{n}", root.dtype) for n in range(width * len(roots))]
    for total in totals:
        code.line(f"var {total.detail}: {register(root.dtype)};")

    def term(k: Size) -> Expr:
        return job.read(root.a, (*at, row, k)).to(root.dtype)

    with code.block(f"for (var step = 0; step < {code.index(steps)}; step++)"):
        start = sym.index("step", steps) * teams.size * cut.runs
        mine = [start + n * teams.size + sym.index("member", teams.size) for n in range(cut.runs)]
        held = [
            code.define(f"chunk{n}", chunks, code.index(sym.min(c, chunks - 1))) for n, c in enumerate(mine)
        ]
        runs = [[chunk * run + n for n in range(run)] for chunk in held]
        # The weights are on their way from memory while the row is staged.
        weights = [
            [
                dequantize.prepared(code, [job.read(r.b, (*at, k, column)) for k in ks])
                for r in roots
                for column in own
            ]
            for ks in runs
        ]
        if cut.staged:
            _stage(code, cut, start * run, depth, term)
        for n, (chunk, ks, columns_) in enumerate(zip(mine, runs, weights)):
            with code.block(f"if ({code.condition(chunk < chunks) if (chunk < chunks) != 1 else 'true'})"):
                a = _staged(code, cut, n, root.dtype) if cut.staged else list(map(term, ks))
                before = [variable(next(module.names), root.dtype) for _ in totals]
                for total, name in zip(totals, before):
                    code.line(f"let {name.detail} = {total.detail};")
                sums = [dequantize.accumulate(total, a, column) for total, column in zip(before, columns_)]
                for total, value in zip(totals, code.values(sums)):
                    code.line(f"{total.detail} = {value};")
        if cut.staged and steps != 1:
            code.line("workgroupBarrier();")
    totals = teams.combine(code, "add", totals)
    with code.block("if (live && member == 0)"):
        for n in range(0, width, 4):
            four = range(n, min(n + 4, width))
            code.store(job.results([((*at, row, own[j]), dict(zip(roots, totals[j::width]))) for j in four]))
    return module.finish(f"gemv {cut}", code.text(), 2 * root.numel * depth * len(roots))


def _stage(code: Code, cut: Cut, start: Size, depth: Size, term: Callable[[Size], Expr]) -> None:
    """Copies a step's terms of the row. Loaded directly, each member's would come from another cache line."""
    quads, threads, dtype = cut.run // 4, cut.teams.threads, term(0).dtype
    vector, count = f"vec4<{register(dtype)}>", cut.teams.size * cut.runs * quads
    code.module.declare(f"var<workgroup> stage: array<{vector}, {cut.vectors}>;")
    stores = []
    for done in range(0, count, threads):
        slot = (sym.index("thread", threads) + done) % count
        first = sym.min(start // 4 + slot, depth // 4 - 1) * 4
        values = ", ".join(code.values([term(first + n) for n in range(4)]))
        stores.append(f"stage[{code.index(slot + slot // quads)}] = {vector}({values});")
    for store in stores:
        code.line(store if count >= threads else f"if (thread < {count}) {{ {store} }}")
    code.line("workgroupBarrier();")


def _staged(code: Code, cut: Cut, run: int, dtype: DType) -> Sequence[Expr]:
    quads = cut.run // 4
    names = [code.let(f"stage[(member + {run * cut.teams.size}) * {quads + 1} + {n}]") for n in range(quads)]
    return [variable(f"{name}.{lane}", dtype) for name in names for lane in "xyzw"]
