"""The kernels of Matmul: a route for each range of the live row count."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.primitives import Matmul
from etwgpu.ir.promotion import F32
from etwgpu.ir.tensor import variables
from etwgpu.plan.target import MatrixShape, best_shape
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.kernels.matmul import dequantize, gemv, matrix_tiles, row_ranges, tiles
from etwgpu.shaders.kernels.matmul.loaders import operands_of
from etwgpu.shaders.kernels.matmul.scaled_sums import shares_scales
from etwgpu.shaders.kernels.matmul.tiled import tiled_kernels
from etwgpu.shaders.wgsl.matrices import DTYPES


def matmul_kernels(root: Matmul, job: Job) -> list[Kernel]:
    rows = root.shape[-2]
    kernels = []
    floor = sym.low(rows) - 1
    if gemv.takes_rows_together(root, job):
        # Matrix units take 16 rows for the price of one.
        most = gemv.MAX_ROWS if _matrix_units(root, job) else gemv.MAX_ROWS_TOGETHER
        if floor < most:
            kernels.append(gemv.gemv(root, job, rows <= most, together=True))
            floor = most
    elif floor < gemv.MAX_ROWS and (sym.high(rows) <= gemv.MAX_ROWS or root.shape[:-2] == ()):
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
    """The type in which a thread multiplies terms. Narrow ones go through packed instructions."""
    if job.target.swiftshader:
        return root.dtype
    if root.a.dtype is root.b.dtype is DType.int8 and job.target.packed_dot:
        return DType.int8
    if root.dtype is F32 and job.context.half and job.target.f16 and operands_of(root)[0].is_k_major(job):
        return DType.float16
    return root.dtype


def _matrix_units(root: Matmul, job: Job) -> tuple[MatrixShape, int] | None:
    """A tile's `shape` and `group`, if the units keep the precision that was asked for."""
    if root.a.dtype is not DType.int8:
        shape = best_shape(job.target.matrices, "f16")
        if shape is None or root.dtype is not F32:
            return None
        is_exact = root.a.dtype is root.b.dtype is DType.float16 and shape.sums == "f32"
        return (shape, 0) if job.context.half or is_exact else None
    shape = best_shape(job.target.matrices, "i8")
    if shape is None:
        return None
    if root.b.dtype is DType.int8:
        return shape, 0
    _, weights = operands_of(root)
    groups = (group for group in (64, 32, 16) if group % shape.k == 0 and shares_scales(job, weights, group))
    return next(((shape, group) for group in groups), None)


def _tiled_routes(job: Job, floor: int) -> Iterator[Kernel]:
    """The kernels for row counts above `floor`."""
    (root,) = job.roots
    assert isinstance(root, Matmul)
    *batch, rows, columns = root.shape
    units = _matrix_units(root, job)
    if units and not matrix_tiles.fitting(job.target, *units):
        units = None
    term_type = DTYPES[units[0].terms] if units else _term_type(root, job)
    usual = tiles.Product(
        batch=sym.typical(sym.product(batch)),
        m=max(sym.typical(rows), 1),
        n=max(sym.typical(columns), job.columns),
        k=sym.typical(root.a.shape[-1]),
        itemsize=term_type.itemsize,
        packed=dequantize.bits(job.read(root.b, variables(root.b.shape))) < 8 * term_type.itemsize,
    )

    def candidates(split_k_bytes: int, product: tiles.Product) -> Mapping[Any, float]:
        if units:
            return matrix_tiles.candidates(job.target, *units, split_k_bytes, product)
        return tiles.candidates(job.target, split_k_bytes, product)

    for route in row_ranges.cover(candidates, job.context.split_k_bytes, usual, floor, sym.high(rows)):
        choice = job.choose(f"matmul {term_type} {usual.batch}x{route.name}x{usual.n}x{usual.k}", route.tiles)
        yield from tiled_kernels(root, job, term_type, choice, floor, route.ceiling)
        floor = route.ceiling
