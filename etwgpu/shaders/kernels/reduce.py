"""The kernel of Reduce: a team of threads for each row, and a pass over it for each reduction."""

from collections.abc import Iterator

from etwgpu.ir import expr, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Reduce, identity
from etwgpu.ir.promotion import BOOL
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, variables
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import LIGHT, Kernel
from etwgpu.shaders.kernels.map import lanes_of, spread
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import register, variable
from etwgpu.shaders.wgsl.teams import Teams, power_of_two

# A short fixed row is unrolled, so that later passes find its elements in registers.
MAX_UNROLLED = 4


def _teams(busy_threads: int, rows: int, chunks: int, across: bool) -> Teams:
    wanted = max(min(chunks, busy_threads / max(rows, 1)), chunks / 1024)
    if not across:
        size = power_of_two(max(wanted, chunks / MAX_UNROLLED, min(chunks, 8)), 256)
        return Teams(max(size, 64 if rows * size < busy_threads else 256), size)
    size = power_of_two(wanted, 256 // power_of_two(min(rows, 4096 / chunks if chunks > 512 else 8), 8))
    return Teams(256, size, 256 // size)


def reduce_kernels(root: Reduce, job: Job) -> list[Kernel]:
    order = job.order(root.source)
    kept = [dim for dim in order if dim not in root.dims]
    reduced = [dim for dim in order if dim in root.dims]
    rows = sym.product(job.space[dim] for dim in kept)
    length = sym.product(job.space[dim] for dim in reduced)
    # Neighbouring threads read neighbouring elements, be those of one row or of several.
    across = order[-1] in kept
    lanes = 1 if across else lanes_of(length)
    chunks = length // lanes
    teams = _teams(job.target.busy_threads, sym.typical(rows), max(sym.typical(chunks), 1), across)
    steps = sym.ceil_div(chunks, teams.size)
    module = Module(job.target, teams.threads, teams.groups(rows))
    code = Code(module)
    row = spread(teams.enter(code, rows), job.space, kept)

    def elements(chunk: Size) -> list[Index]:
        found = (row | spread(chunk * lanes + lane, job.space, reduced) for lane in range(lanes))
        return [tuple(at.get(dim, 0) for dim in range(len(job.space))) for at in found]

    unrolled = []
    if isinstance(chunks, int) and steps <= MAX_UNROLLED:
        for n, first in enumerate(range(0, chunks, teams.size)):
            chunk = code.define(f"chunk{n}", chunks, f"min(member + {first}, {chunks - 1})")
            inside = first + teams.size <= chunks or variable(f"(member < {chunks - first})", BOOL)
            unrolled.append((elements(chunk), expr.of(inside, BOOL)))

    def each_chunk() -> Iterator[tuple[list[Index], Expr]]:
        """This thread's elements, and whether they are its own rather than repeats."""
        if unrolled:
            yield from unrolled
            return
        with code.loop("step", "member", code.index(chunks), teams.size):
            yield elements(code.loop_index("step", chunks)), expr.const(True, BOOL)

    known: dict[Tensor, Expr] = {}
    for n, stage in enumerate(job.roots):
        assert isinstance(stage, Reduce)
        source = stage.source
        nothing = identity(stage.op, stage.dtype)
        code.line(f"var total{n}: {register(stage.dtype)} = {code.value(nothing)};")
        for indices, inside in each_chunk():
            inner = source in job.members
            terms = [job.value(source, i, dict(known)) if inner else job.read(source, i) for i in indices]
            while len(terms) > 1:
                terms = [expr.apply(stage.op, a, b) for a, b in zip(terms[::2], terms[1::2])]
            so_far = variable(code.snapshot(f"total{n}"), stage.dtype)
            (total,) = code.values([expr.select(inside, expr.apply(stage.op, so_far, terms[0]), so_far)])
            code.line(f"total{n} = {total};")
        (known[stage],) = teams.combine(code, stage.op, [variable(f"total{n}", stage.dtype)])

    along = {sym.as_atom(variables(job.space)[dim]) for dim in reduced}
    full = [t for t in job.stored if any(sym.indices(i) & along for i in job.members[t])]
    if per_row := [t for t in job.stored if t not in full]:
        with code.block("if (live && member == 0)"):
            code.store(job.results([(elements(0)[0], dict(known))], per_row))
    if full:
        for indices, inside in each_chunk():
            with code.block(f"if (live && {code.value(inside)})"):
                code.store(job.results([(index, dict(known)) for index in indices], full))
    passes = len(job.roots) + 1
    return [job.kernel(module, code.text(), "reduce", family=LIGHT, iterations=steps * passes)]
