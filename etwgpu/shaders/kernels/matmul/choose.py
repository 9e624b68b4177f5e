"""The kernels of Matmul: a route for each range of the live row count."""

from collections.abc import Iterator
from dataclasses import replace

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.primitives import Matmul
from etwgpu.ir.promotion import F32
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.kernels.matmul import gemv, row_ranges, tiles
from etwgpu.shaders.kernels.matmul.loaders import is_k_major
from etwgpu.shaders.kernels.matmul.tiled import tiled_kernels


def matmul_kernels(root: Matmul, job: Job) -> list[Kernel]:
    rows = root.shape[-2]
    kernels = []
    floor = sym.low(rows) - 1
    if floor < gemv.MAX_ROWS and (sym.high(rows) <= gemv.MAX_ROWS or root.shape[:-2] == ()):
        kernels.append(gemv.gemv(root, job, rows <= gemv.MAX_ROWS))
        floor = gemv.MAX_ROWS
    for own in _one_root_each(job):
        kernels += _tiled_routes(own, floor)
    return kernels


def _one_root_each(job: Job) -> list[Job]:
    """A tile has no registers for a second product. So the second's epilogue loads the first."""
    *first, last = job.roots
    alone = [replace(job, roots=[root], stored=[root]) for root in first]
    return [
        *alone,
        replace(job, roots=[last], stored=[t for t in job.stored if t not in first], earlier=first),
    ]


def _term_type(root: Matmul, job: Job) -> DType:
    """The type in which terms are multiplied. Narrow ones go through packed instructions."""
    if job.target.swiftshader:
        return root.dtype
    if root.a.dtype is root.b.dtype is DType.int8 and job.target.packed_dot:
        return DType.int8
    if root.dtype is F32 and job.context.half and job.target.f16 and is_k_major(job, root, "a"):
        return DType.float16
    return root.dtype


def _tiled_routes(job: Job, floor: int) -> Iterator[Kernel]:
    """The kernels for row counts above `floor`."""
    (root,) = job.roots
    assert isinstance(root, Matmul)
    *batch, rows, columns = root.shape
    term_type = _term_type(root, job)
    usual = tiles.Product(
        batch=sym.typical(sym.product(batch)),
        m=max(sym.typical(rows), 1),
        n=max(sym.typical(columns), job.columns),
        k=sym.typical(root.a.shape[-1]),
        itemsize=term_type.itemsize,
    )
    for route in row_ranges.cover(job.target, job.context.split_k_bytes, usual, floor, sym.high(rows)):
        choice = job.choose(f"matmul {term_type} {usual.batch}x{route.name}x{usual.n}x{usual.k}", route.tiles)
        yield from tiled_kernels(root, job, term_type, choice, floor, route.ceiling)
        floor = route.ceiling
