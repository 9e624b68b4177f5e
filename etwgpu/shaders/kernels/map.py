"""The kernel of a Map: a thread for each element, or for four neighbours."""

from collections.abc import Callable, Sequence

from etwgpu.ir import shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Map
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import LIGHT, Choice, Kernel
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.module import Module

THREADS = 256


def lanes_of(count: Size) -> int:
    return 4 if sym.divides(4, count) else 1


def spread(flat: Size, shape: Index, dims: Sequence[int]) -> dict[int, Size]:
    """The index along each of `dims`, outermost first, of their element number `flat`."""
    return dict(zip(dims, shapes.unflatten(flat, [shape[dim] for dim in dims])))


def each_element(
    job: Job,
    label: str,
    element: Callable[[Index], Expr],
    when: Size = 1,
    choice: Choice[object] | None = None,
) -> Kernel:
    """A kernel that takes the root's value from `element`, and runs the epilogue."""
    root = job.roots[0]
    lanes = lanes_of(root.numel)
    count = root.numel // lanes
    # Small workgroups spread a small tensor over more of the GPU.
    threads = THREADS if sym.typical(count) > 1 << 15 else 64
    module = Module(job.target, threads, sym.ceil_div(count, threads), when)
    code = Code(module)
    item = code.define("item", count, f"group * {threads} + thread")
    code.line(f"if (item >= {module.size(count)}) {{ return; }}")
    found = [spread(item * lanes + lane, root.shape, job.order(root)) for lane in range(lanes)]
    indices = [tuple(at.get(dim, 0) for dim in range(root.rank)) for at in found]
    code.store(job.results([(index, {root: element(index)}) for index in indices]))
    return job.kernel(module, code.text(), label, family=LIGHT, choice=choice)


def map_kernels(root: Map, job: Job) -> list[Kernel]:
    return [each_element(job, "map", lambda index: root.inlined(index, job.read))]
