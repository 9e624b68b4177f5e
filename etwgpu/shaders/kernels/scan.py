"""The kernel of Scan: a workgroup for each row, in which each thread takes a run of elements."""

from collections.abc import Iterator
from contextlib import contextmanager

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Index
from etwgpu.ir.primitives import Scan, identity
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import register, register_bytes, variable
from etwgpu.shaders.wgsl.teams import power_of_two


def scan_kernels(root: Scan, job: Job) -> list[Kernel]:
    *rows, length = root.shape
    threads = max(power_of_two(sym.typical(length) / 4, 256), 32)
    run = sym.ceil_div(length, threads)
    dtype = root.dtype
    module = Module(job.target, threads, sym.product(rows))
    totals = module.workgroup_array("totals", register(dtype), register_bytes(dtype), threads)
    code = Code(module)
    row = shapes.unflatten(sym.index("group", module.groups), rows)
    nothing = code.value(identity(root.op, dtype))
    code.line(f"let first = thread * {code.index(run)};")
    code.line(f"var total = {nothing};")

    def absorb(text: str) -> None:
        earlier = variable(code.snapshot("total"), dtype)
        code.line(f"total = {code.value(expr.apply(root.op, earlier, variable(text, dtype)))};")

    @contextmanager
    def running() -> Iterator[Index]:
        with code.loop("step", "first", f"min(first + {code.index(run)}, {code.index(length)})"):
            index = (*row, code.loop_index("step", length))
            absorb(code.values([job.read(root.source, index)])[0])
            yield index

    # The first pass finds the total of each run, and the second starts from those before it.
    with running():
        pass
    for gap in (1 << n for n in range(threads.bit_length() - 1)):
        code.line(f"{totals}[thread] = total;")
        code.barrier()
        with code.block(f"if (thread >= {gap})"):
            absorb(f"{totals}[thread - {gap}]")
        code.barrier()
    code.line(f"{totals}[thread] = total;")
    code.barrier()
    code.line(f"total = select({nothing}, {totals}[max(thread - 1, 0)], thread > 0);")
    with running() as index:
        code.store(job.results([(index, {root: variable("total", dtype)})]))
    return [job.kernel(module, code.text(), f"scan {root.op}", iterations=2 * run)]
