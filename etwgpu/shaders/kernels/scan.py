"""The kernel of Scan: a workgroup for each row, in which each thread takes a run of elements."""

from collections.abc import Iterator

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Index
from etwgpu.ir.primitives import Scan, identity
from etwgpu.shaders.job import Job, Kernel, generates
from etwgpu.shaders.wgsl.function import Code, register, variable
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.teams import power_of_two


@generates(Scan, epilogue=True)
def scan_kernel(root: Scan, job: Job) -> list[Kernel]:
    *rows, length = root.shape
    threads = max(power_of_two(sym.typical(length) / 4, 256), 32)
    run, dtype = sym.ceil_div(length, threads), root.dtype
    job.limit_loops(2 * run)
    module = Module(job, threads, sym.product(rows))
    module.declare(f"var<workgroup> totals: array<{register(dtype)}, {threads}>;")
    code = Code(module)
    row = shapes.unflatten(sym.index("group", module.groups), rows)
    nothing = code.value(identity(root.op, dtype))
    code.line(f"let first = thread * {code.index(run)};")
    code.line(f"var total = {nothing};")

    def absorb(text: str) -> None:
        earlier = variable(next(module.names), dtype)
        code.line(f"let {earlier.detail} = total;")
        code.line(f"total = {code.value(expr.apply(root.op, earlier, variable(text, dtype)))};")

    def running() -> Iterator[Index]:
        with code.block(
            f"for (var step = first; step < min(first + {code.index(run)}, {code.index(length)}); step++)"
        ):
            index = (*row, sym.index("step", length))
            absorb(code.values([job.read(root.source, index)])[0])
            yield index

    list(running())
    for gap in (1 << n for n in range(threads.bit_length() - 1)):
        code.line("totals[thread] = total;")
        code.line("workgroupBarrier();")
        with code.block(f"if (thread >= {gap})"):
            absorb(f"totals[thread - {gap}]")
        code.line("workgroupBarrier();")
    code.line("totals[thread] = total;")
    code.line("workgroupBarrier();")
    code.line(f"total = select({nothing}, totals[max(thread - 1, 0)], thread > 0);")
    for index in running():
        code.store(job.results([(index, {root: variable("total", dtype)})]))
    return [module.finish(f"scan {root.op}", code.text())]
