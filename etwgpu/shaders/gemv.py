"""Matrix products with few rows, whose speed is that of reading the right operand once."""

import functools

from etwgpu.ops import expr, shapes
from etwgpu.ops.dtypes import F32
from etwgpu.ops.expr import Expr
from etwgpu.ops.primitives import Matmul
from etwgpu.serialization import sym
from etwgpu.serialization.sym import Size
from etwgpu.shaders.code import Code, register, variable
from etwgpu.shaders.job import Job, Kernel
from etwgpu.shaders.maps import lanes_of
from etwgpu.shaders.module import Module
from etwgpu.shaders.teams import Teams, power_of_two

MAX_ROWS = 4


def along_depth(job: Job, root: Matmul, operand: int) -> bool:
    """Whether an operand's neighbours in memory lie along the summed dimension."""
    depth, other = (root.rank - 1, root.rank - 2) if operand == 0 else (root.rank - 2, root.rank - 1)
    order = [dim for dim in job.order(root.operands[operand]) if dim in (depth, other)]
    return order[-1:] != [other]


def _multiply_add(total: Expr, factors: tuple[Expr, Expr]) -> Expr:
    a, b = factors
    return a.call("fma", b, total) if total.dtype is F32 else total + a * b


def gemv(root: Matmul, job: Job, when: Size) -> Kernel:
    """A team of threads sums up to four neighbouring columns of one row."""
    *batch, rows, columns = root.shape
    depth = root.a.shape[-1]
    width, deep = lanes_of(columns), along_depth(job, root, 1)
    run = lanes_of(depth)
    chunks, tasks = depth // run, root.numel // width
    across = sym.typical(sym.product(batch) * columns) // width
    size = power_of_two(max(min(sym.typical(chunks) / 2, (1 << 17) / max(across, 1)), 16 * deep), 256)
    size = power_of_two(sym.typical(chunks), size if deep else min(size, 64))
    size = power_of_two(max(size, sym.typical(chunks) / 16384), 256)
    teams = Teams(max(size, 128), size) if deep else Teams(256, size, 256 // size)
    job.limit_loops(sym.where(when, sym.ceil_div(chunks, size), 0))
    module = Module(job, teams.threads, teams.groups(tasks), when)
    code = Code(module)
    *at, row, first = shapes.unflatten(teams.enter(code, tasks), (*batch, rows, columns // width))
    own = [first * width + n for n in range(width)]
    totals = [variable(f"total{n}", root.dtype) for n in range(width)]
    for total in totals:
        code.line(f"var {total.detail}: {register(root.dtype)};")
    with code.block(f"for (var step = member; step < {code.index(chunks)}; step += {size})"):
        ks = [sym.index("step", chunks) * run + n for n in range(run)]
        a = [expr.of(job.read(root.a, (*at, row, k)), root.dtype) for k in ks]
        b = [[expr.of(job.read(root.b, (*at, k, column)), root.dtype) for k in ks] for column in own]
        sums = [functools.reduce(_multiply_add, zip(a, column), total) for column, total in zip(b, totals)]
        for total, value in zip(totals, code.values(sums)):
            code.line(f"{total.detail} = {value};")
    totals = teams.combine(code, "add", totals)
    with code.block("if (live && member == 0)"):
        code.store(job.results([((*at, row, column), {root: total}) for column, total in zip(own, totals)]))
    return module.finish("gemv", code.text(), 2 * root.numel * depth)
