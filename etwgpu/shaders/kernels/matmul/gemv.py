"""Matrix products with few rows, whose speed is that of reading the right operand once."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Matmul, NormedMatmul
from etwgpu.ir.promotion import F32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, variables
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Choice, Family, Kernel
from etwgpu.shaders.kernels.map import lanes_of
from etwgpu.shaders.kernels.matmul import dequantize
from etwgpu.shaders.kernels.matmul.loaders import operands_of
from etwgpu.shaders.kernels.scatter import store_results
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import register, variable
from etwgpu.shaders.wgsl.teams import Teams, power_of_two

MAX_ROWS = 4
# How many rows a workgroup may take, and up to how many that beats a tile.
ROWS_TOGETHER = (4, 8)
MAX_ROWS_TOGETHER = 16


@dataclass(frozen=True)
class GemvConfig:
    """A team sums `width` adjacent columns of `rows` rows. A member takes `runs` of `run` terms at a step.

    With `staged`, the rows reach the teams through workgroup memory.
    """

    teams: Teams
    width: int
    run: int
    staged: bool = False
    runs: int = 1
    rows: int = 1

    def __str__(self) -> str:
        staged = "s" if self.staged else ""
        rows = f" {self.rows} rows" if self.rows > 1 else ""
        return f"{self.teams.threads}/{self.teams.size}/{self.width}x{self.run}x{self.runs}{staged}{rows}"

    @property
    def vectors(self) -> int:
        """Of workgroup memory. A spare one after each run keeps the members on different banks."""
        return self.rows * self.teams.size * self.runs * (self.run // 4 + 1) if self.staged else 0


def _bits(root: Matmul, job: Job) -> int:
    return dequantize.bits(job.read(root.b, variables(root.b.shape)))


def _choose(root: Matmul, job: Job, together: bool) -> Choice[GemvConfig]:
    *batch, _, columns = root.shape
    bits = _bits(root, job)
    lines = sym.typical(sym.product(batch) * columns)
    problem = f"gemv {bits} bits {len(job.roots)}x{lines}x{sym.typical(root.a.shape[-1])}"
    configs = _configs(root, job, bits, lines)
    if together:
        usual = replace(configs[0], runs=1, width=_widths(root, job)[0])
        sizes = dict.fromkeys(min(size, usual.teams.size) for size in (32, 16, 8))
        configs = [
            replace(usual, teams=Teams(threads, size), rows=rows)
            for rows, threads, size in itertools.product(ROWS_TOGETHER, (256, 128), sizes)
        ]
    # A second workgroup must fit beside one of several rows.
    room = job.target.max_workgroup_bytes // (2 if together else 1)
    fitting = [
        c for c in configs if 16 * c.vectors + 4 * c.teams.threads * (c.width * len(job.roots) + 1) <= room
    ]
    return job.choose(problem, fitting or [replace(configs[0], staged=False)])


def _widths(root: Matmul, job: Job) -> list[int]:
    return [
        n for n in ((4, 8, 2) if len(job.roots) == 1 else (2, 4, 1)) if sym.divides(n, root.shape[-1])
    ] or [1]


def _configs(root: Matmul, job: Job, bits: int, lines: int) -> list[GemvConfig]:
    """For `lines` columns in all, of weights with that many `bits`. The most promising comes first."""
    depth = root.a.shape[-1]
    k_major = operands_of(root)[1].is_k_major(job)
    products = len(job.roots)
    longest = max(128 // bits, 4) if k_major else 4
    run = next(n for n in (32, 16, 8, 4, 1) if n <= longest and sym.divides(n, depth))
    widths = _widths(root, job)
    chunks = sym.typical(depth) // run
    if job.target.swiftshader:
        # Teams need barriers, so only a very long sum is shared out.
        return [GemvConfig(Teams(64, power_of_two(chunks / 8192, 64)), widths[0], min(run, 8))]
    wanted = min(chunks / max(8 // run, 1), job.target.busy_threads * widths[0] / max(lines, 1))
    wanted = min(max(wanted, 32), 128) if k_major else min(wanted, 64)
    size = power_of_two(max(min(wanted, chunks), chunks / 16384), 256)
    if not k_major:
        return [GemvConfig(Teams(256, size, 256 // size), widths[0], run)]
    sizes = [n for n in (size, size // 2, size * 2, size // 4) if n == size or 8 <= n <= min(chunks, 256)]
    configs = [
        GemvConfig(Teams(threads, n), width, run, run > 8, runs)
        for threads, n, width, runs in itertools.product((256, 128), sizes, widths, (1, 2, 4))
        if n <= threads and (runs == 1 or (n * runs <= chunks and width * runs * products <= 16))
    ]
    # Where columns are plenty, many small workgroups overlap memory and arithmetic best.
    if run > 8 and lines * products >= job.target.busy_threads // 8 and 32 <= size <= chunks // 2:
        configs = list(dict.fromkeys([GemvConfig(Teams(128, size // 2), widths[0], run, True), *configs]))
    # A small product is all latency, which teams of two columns shorten.
    is_small = lines * products <= job.target.busy_threads // 32
    if run == 32 and is_small and 32 <= chunks <= 128 and 2 // products in widths:
        configs = list(dict.fromkeys([GemvConfig(Teams(256, 32), 2 // products, run, True), *configs]))
    # A long row is staged fewer times by large workgroups.
    is_long = run == 32 and chunks >= 256 and products == 1 and 2 in widths
    if is_small and is_long and job.target.max_threads >= 512:
        configs = [GemvConfig(Teams(512, 128), 2, run, True), *configs]
    return configs


def takes_rows_together(root: Matmul, job: Job) -> bool:
    """Whether the usual rows are few, and expanding the weights once for several of them saves work."""
    if root.rank > 2 or root.dtype is not F32 or not 1 < sym.typical(root.shape[-2]) <= MAX_ROWS_TOGETHER:
        return False
    return not job.target.swiftshader and operands_of(root)[1].is_k_major(job) and _bits(root, job) <= 16


def gemv(root: Matmul, job: Job, when: Size, together: bool = False) -> Kernel:
    *batch, rows, columns = root.shape
    depth = root.a.shape[-1]
    roots = [other for other in job.roots if isinstance(other, Matmul)]
    choice = _choose(root, job, together)
    config = choice.taken
    teams = config.teams
    width = config.width
    run = config.run
    chunks = depth // run
    lines = columns // width
    # The rows of a block of columns run together, and share it in the cache.
    grid = (*batch, teams.groups(lines), sym.ceil_div(rows, config.rows))
    steps = sym.ceil_div(chunks, teams.size * config.runs)
    module = Module(job.target, teams.threads, sym.product(grid), when)
    code = Code(module)
    *at, block, row_block = shapes.unflatten(sym.index("group", module.groups), grid)
    first = teams.enter(code, lines, code.index(block))
    own = [first * width + n for n in range(width)]
    wanted = [row_block * config.rows + n for n in range(config.rows)]
    own_rows = [wanted[0], *(sym.min(row, rows - 1) for row in wanted[1:])]
    names = [[f"total{m}_{n}" for n in range(width * len(roots))] for m in range(config.rows)]
    for name in itertools.chain(*names):
        code.line(f"var {name}: {register(root.dtype)};")

    def term(m: int, k: Size) -> Expr:
        return job.read(root.a, (*at, own_rows[m], k)).to(root.dtype)

    def weights(ks: Sequence[Size]) -> list[list[Expr]]:
        """For each total of a row."""
        return [[job.read(r.b, (*at, k, column)) for k in ks] for r in roots for column in own]

    if sym.low(depth) > 0:
        _gather_once(code, lambda k: [term(0, k), *(column[0] for column in weights([k]))], depth)
    with code.loop("step", "0", code.index(steps)):
        start = code.loop_index("step", steps) * teams.size * config.runs
        mine = [start + n * teams.size + sym.index("member", teams.size) for n in range(config.runs)]
        clamped = [
            code.define(f"chunk{n}", chunks, code.index(sym.min(chunk, chunks - 1)))
            for n, chunk in enumerate(mine)
        ]
        runs = [[chunk * run + n for n in range(run)] for chunk in clamped]
        # The weights are on their way from memory while the row is staged.
        prepared = [[dequantize.prepared(code, column) for column in weights(ks)] for ks in runs]
        if config.staged:
            _stage(code, config, start * run, depth, term)

        def terms(n: int, m: int, part: range) -> Sequence[Expr]:
            """Of run `n` and row `m`."""
            if config.staged:
                return _staged(code, config, n, m, part, root.dtype)
            return [term(m, runs[n][k]) for k in part]

        for n, chunk in enumerate(mine):
            inside = chunk < chunks
            with code.block(f"if ({'true' if inside == 1 else code.condition(inside)})"):
                _add_products(code, names, root.dtype, functools.partial(terms, n), prepared[n])
        if config.staged and steps != 1:
            code.barrier()
    for row, own_names in zip(wanted, names):
        totals = teams.combine(code, "add", [variable(name, root.dtype) for name in own_names])
        totals = _normed(code, job, roots, (*at, row), totals, teams.threads)
        with code.block(f"if (live && member == 0 && {code.index(row)} < {code.index(rows)})"):
            for n in range(0, width, 4):
                four = range(n, min(n + 4, width))
                store_results(
                    code, job, [((*at, row, own[j]), dict(zip(roots, totals[j::width]))) for j in four]
                )
    return job.kernel(
        module,
        code.text(),
        f"gemv {config}",
        family=Family("gemv"),
        flops=2 * root.numel * depth * len(roots),
        choice=choice,
        iterations=steps + sym.ceil_div(depth, teams.threads) if isinstance(root, NormedMatmul) else steps,
    )


def _add_products(
    code: Code,
    names: Sequence[Sequence[str]],
    dtype: DType,
    terms: Callable[[int, range], Sequence[Expr]],
    columns: Sequence[Sequence[dequantize.Weight]],
) -> None:
    """Adds a run to the totals, whose `names` are by row and column."""
    run = len(columns[0])
    totals = [[variable(code.snapshot(name), dtype) for name in row] for row in names]
    parts = [range(run)]
    if len(names) > 1:
        # Only four terms of each row are in registers at a time, so a scale cannot wait for the run's sum.
        columns = [[dequantize.Weight(weight.whole()) for weight in column] for column in columns]
        parts = [range(k, min(k + 4, run)) for k in range(0, run, 4)]
    for part, m in itertools.product(parts, range(len(names))):
        row = terms(m, part)
        totals[m] = [
            dequantize.accumulate(total, row, column[part.start : part.stop])
            for total, column in zip(totals[m], columns)
        ]
        code.values(totals[m])
    for name, total in zip(itertools.chain(*names), itertools.chain(*totals)):
        code.line(f"{name} = {code.value(total)};")


def _normed(
    code: Code, job: Job, roots: Sequence[Matmul], row: Index, totals: list[Expr], threads: int
) -> list[Expr]:
    """Applies the scales of normed products. Each workgroup sums their terms, which its cache has by now."""
    row_totals: dict[Tensor, Expr] = {}
    width = len(totals) // len(roots)
    scaled = []
    for number, root in enumerate(roots):
        own = totals[number * width : (number + 1) * width]
        if isinstance(root, NormedMatmul):
            if root.terms not in row_totals:
                row_totals[root.terms] = _row_total(code, job, root.terms, row, threads, f"norm{number}")
            own = [total * expr.applied(root.scale, [row_totals[root.terms]]) for total in own]
        scaled += own
    return scaled


def _row_total(code: Code, job: Job, terms: Tensor, row: Index, threads: int, name: str) -> Expr:
    lanes = lanes_of(terms.shape[-1])
    chunks = terms.shape[-1] // lanes
    code.line(f"var {name}: f32;")
    with code.loop("chunk", "thread", code.index(chunks), threads):
        first = code.loop_index("chunk", chunks) * lanes
        own = functools.reduce(operator.add, (job.read(terms, (*row, first + n)) for n in range(lanes)))
        code.line(f"{name} += {code.values([own])[0]};")
    return Teams(threads, threads).combine(code, "add", [variable(name, F32)])[0]


def _gather_once(code: Code, elements: Callable[[Size], Iterable[Expr]], depth: Size) -> None:
    """Finds the indices that are data but the same for every term, such as an expert's, before the loop.

    A compiler does not lift them out itself, since their checks may write.
    """
    k = sym.index("k", depth)
    pending = list(elements(k))
    seen = set(pending)
    while pending:
        node = pending.pop()
        inner = list(node.args[:1] if node.op == "branch" else node.args)
        for atom in sorted({a for size in node.sizes for a in sym.indices(size)}, key=lambda a: a.rank):
            if atom.source is None:
                continue
            used = {a for part in expr.walk(atom.source) for size in part.sizes for a in sym.indices(size)}
            if not used & sym.indices(k):
                code.index(sym.of(atom))
        pending += [part for part in inner if part not in seen]
        seen.update(inner)


def _stage_array(code: Code, config: GemvConfig, dtype: DType) -> str:
    return code.module.workgroup_array("stage", f"vec4<{register(dtype)}>", 16, config.vectors)


def _stage(
    code: Code, config: GemvConfig, start: Size, depth: Size, term: Callable[[int, Size], Expr]
) -> None:
    """Copies a step's terms of the rows. Loaded directly, each member's would be in another cache line."""
    dtype = term(0, 0).dtype
    stage = _stage_array(code, config, dtype)
    threads = config.teams.threads
    quads = config.run // 4
    count = config.teams.size * config.runs * quads
    stores = []
    for m, done in itertools.product(range(config.rows), range(0, count, threads)):
        slot = (sym.index("thread", threads) + done) % count
        first = sym.min(start // 4 + slot, depth // 4 - 1) * 4
        values = ", ".join(code.values([term(m, first + n) for n in range(4)]))
        place = code.index(m * config.vectors // config.rows + slot + slot // quads)
        stores.append(f"{stage}[{place}] = vec4<{register(dtype)}>({values});")
    for store in stores:
        code.line(store if count >= threads else f"if (thread < {count}) {{ {store} }}")
    code.barrier()


def _staged(code: Code, config: GemvConfig, run: int, row: int, part: range, dtype: DType) -> Sequence[Expr]:
    stage = _stage_array(code, config, dtype)
    first = f"(member + {(row * config.runs + run) * config.teams.size}) * {config.run // 4 + 1}"
    names = [code.let(f"{stage}[{first} + {k // 4}]") for k in part[::4]]
    return [variable(f"{name}.{lane}", dtype) for name in names for lane in "xyzw"]
