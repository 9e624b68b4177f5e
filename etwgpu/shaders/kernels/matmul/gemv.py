"""Matrix products with few rows, whose speed is that of reading the right operand once."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.primitives import Matmul
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import variables
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Choice, Family, Kernel
from etwgpu.shaders.kernels.matmul import dequantize
from etwgpu.shaders.kernels.matmul.loaders import operands_of
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import register, variable
from etwgpu.shaders.wgsl.teams import Teams, power_of_two

MAX_ROWS = 4
# About as many threads as a large GPU runs at once.
_RESIDENT = 1 << 17


@dataclass(frozen=True)
class GemvConfig:
    """A team sums `width` neighbouring columns of one row. A member takes `runs` of `run` terms at a step.

    With `staged`, the row reaches the teams through workgroup memory.
    """

    teams: Teams
    width: int
    run: int
    staged: bool = False
    runs: int = 1

    def __str__(self) -> str:
        staged = "s" if self.staged else ""
        return f"{self.teams.threads}/{self.teams.size}/{self.width}x{self.run}x{self.runs}{staged}"

    @property
    def vectors(self) -> int:
        """Of workgroup memory. A spare one after each run keeps the members on different banks."""
        return self.teams.size * self.runs * (self.run // 4 + 1) if self.staged else 0


def _choose(root: Matmul, job: Job) -> Choice[GemvConfig]:
    *batch, _, columns = root.shape
    bits = dequantize.bits(job.read(root.b, variables(root.b.shape)))
    lines = sym.typical(sym.product(batch) * columns)
    problem = f"gemv {bits} bits {len(job.roots)}x{lines}x{sym.typical(root.a.shape[-1])}"
    return job.choose(problem, _configs(root, job, bits, lines))


def _configs(root: Matmul, job: Job, bits: int, lines: int) -> list[GemvConfig]:
    """For `lines` columns in all, of weights with that many `bits`. The most promising comes first."""
    depth = root.a.shape[-1]
    k_major = operands_of(root)[1].is_k_major(job)
    products = len(job.roots)
    longest = max(128 // bits, 4) if k_major else 4
    run = next(n for n in (32, 16, 8, 4, 1) if n <= longest and sym.divides(n, depth))
    widths = [n for n in ((4, 8, 2) if products == 1 else (2, 4, 1)) if sym.divides(n, root.shape[-1])] or [1]
    chunks = sym.typical(depth) // run
    if job.target.swiftshader:
        # Teams need barriers, so only a very long sum is shared out.
        return [GemvConfig(Teams(64, power_of_two(chunks / 8192, 64)), widths[0], min(run, 8))]
    wanted = min(chunks / max(8 // run, 1), _RESIDENT * widths[0] / max(lines, 1))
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
    # Where columns are plenty, smaller teams with two loads under way overlap memory and arithmetic best.
    if run > 8 and lines * products >= 16384 and 32 <= size <= chunks // 2:
        configs = list(dict.fromkeys([GemvConfig(Teams(256, size // 2), widths[0], run, True, 2), *configs]))
    room = job.target.max_workgroup_bytes
    return [c for c in configs if 16 * c.vectors + 4 * c.teams.threads * c.width * products <= room]


def gemv(root: Matmul, job: Job, when: Size) -> Kernel:
    *batch, rows, columns = root.shape
    depth = root.a.shape[-1]
    roots = [other for other in job.roots if isinstance(other, Matmul)]
    choice = _choose(root, job)
    config = choice.taken
    teams = config.teams
    width = config.width
    run = config.run
    chunks = depth // run
    lines = columns // width
    # A workgroup stays in one row. The rows of a block of columns run together, and share it in the cache.
    grid = (*batch, teams.groups(lines), rows)
    steps = sym.ceil_div(chunks, teams.size * config.runs)
    module = Module(job.target, teams.threads, sym.product(grid), when)
    code = Code(module)
    *at, block, row = shapes.unflatten(sym.index("group", module.groups), grid)
    first = teams.enter(code, lines, code.index(block))
    own = [first * width + n for n in range(width)]
    names = [f"total{n}" for n in range(width * len(roots))]
    for name in names:
        code.line(f"var {name}: {register(root.dtype)};")

    def term(k: Size) -> Expr:
        return job.read(root.a, (*at, row, k)).to(root.dtype)

    def weights(ks: Sequence[Size]) -> list[list[Expr]]:
        """For each total."""
        return [[job.read(r.b, (*at, k, column)) for k in ks] for r in roots for column in own]

    if sym.low(depth) > 0:
        _gather_once(code, lambda k: [term(k), *(column[0] for column in weights([k]))], depth)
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
        for n, (chunk, ks) in enumerate(zip(mine, runs)):
            inside = chunk < chunks
            with code.block(f"if ({'true' if inside == 1 else code.condition(inside)})"):
                a = _staged(code, config, n, root.dtype) if config.staged else list(map(term, ks))
                before = [variable(code.snapshot(name), root.dtype) for name in names]
                sums = [dequantize.accumulate(total, a, column) for total, column in zip(before, prepared[n])]
                for name, value in zip(names, code.values(sums)):
                    code.line(f"{name} = {value};")
        if config.staged and steps != 1:
            code.barrier()
    totals = teams.combine(code, "add", [variable(name, root.dtype) for name in names])
    with code.block("if (live && member == 0)"):
        for n in range(0, width, 4):
            four = range(n, min(n + 4, width))
            code.store(job.results([((*at, row, own[j]), dict(zip(roots, totals[j::width]))) for j in four]))
    return job.kernel(
        module,
        code.text(),
        f"gemv {config}",
        family=Family("gemv"),
        flops=2 * root.numel * depth * len(roots),
        choice=choice,
        iterations=steps,
    )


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


def _stage(code: Code, config: GemvConfig, start: Size, depth: Size, term: Callable[[Size], Expr]) -> None:
    """Copies a step's terms of the row. Loaded directly, each member's would come from another cache line."""
    dtype = term(0).dtype
    stage = _stage_array(code, config, dtype)
    threads = config.teams.threads
    quads = config.run // 4
    count = config.teams.size * config.runs * quads
    stores = []
    for done in range(0, count, threads):
        slot = (sym.index("thread", threads) + done) % count
        first = sym.min(start // 4 + slot, depth // 4 - 1) * 4
        values = ", ".join(code.values([term(first + n) for n in range(4)]))
        stores.append(f"{stage}[{code.index(slot + slot // quads)}] = vec4<{register(dtype)}>({values});")
    for store in stores:
        code.line(store if count >= threads else f"if (thread < {count}) {{ {store} }}")
    code.barrier()


def _staged(code: Code, config: GemvConfig, run: int, dtype: DType) -> Sequence[Expr]:
    stage = _stage_array(code, config, dtype)
    quads = config.run // 4
    first = f"(member + {run * config.teams.size}) * {quads + 1}"
    names = [code.let(f"{stage}[{first} + {n}]") for n in range(quads)]
    return [variable(f"{name}.{lane}", dtype) for name in names for lane in "xyzw"]
