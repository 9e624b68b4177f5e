"""Int8 codes times quantized weights, whose scale changes along the sum."""

import itertools
from dataclasses import dataclass

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr
from etwgpu.ir.promotion import F32
from etwgpu.ir.sym import Size
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernels.matmul.epilogue import Epilogue
from etwgpu.shaders.kernels.matmul.loaders import Loader, Operand
from etwgpu.shaders.kernels.matmul.matrix_stage import MatrixStage
from etwgpu.shaders.kernels.matmul.matrix_sums import MatrixSums
from etwgpu.shaders.kernels.matmul.matrix_tiles import MatrixTile
from etwgpu.shaders.wgsl.function import Code, Function
from etwgpu.shaders.wgsl.module import Module


def _split(weight: Expr) -> tuple[Expr, Expr] | None:
    """A weight's code and scale, if the code fits a signed byte."""
    if weight.op != "mul" or weight.args[0].op != "cast":
        return None
    (code,) = weight.args[0].args
    return (code, weight.args[1]) if code.op == "nibble" or code.dtype is DType.int8 else None


@dataclass(frozen=True)
class Codes(Operand):
    """Quantized weights, without their scales."""

    def element(self, job: Job, batch: Size, row: Size, k: Size) -> Expr:
        return self._parts(job, batch, row, k)[0]

    def declare_scales(self, module: Module, job: Job, group: int) -> str:
        """A function that gives the scales of four neighbouring rows, for `group` terms."""
        extents = {
            "batch": sym.product(self.tensor.shape[:-2]),
            "quad": sym.ceil_div(self.rows, 4),
            "run": sym.ceil_div(self.depth, group),
        }
        code = Function(module, extents)
        batch, quad, run = code.indices
        rows = (sym.min(quad * 4 + n, self.rows - 1) for n in range(4))
        scales = [self._parts(job, batch, row, run * group)[1] for row in rows]
        code.line(f"return vec4f({', '.join(code.values(scales))});")
        return code.declare("scales", "vec4f")

    def _parts(self, job: Job, batch: Size, row: Size, k: Size) -> tuple[Expr, Expr]:
        parts = _split(super().element(job, batch, row, k))
        assert parts, "`shares_scales` has looked"
        return parts


def shares_scales(job: Job, weights: Operand, group: int) -> bool:
    """Whether the weights are codes, with one scale for each `group` terms of a row."""
    batch = sym.index("batch", sym.product(weights.tensor.shape[:-2]))
    row = sym.index("row", weights.rows)
    first = sym.index("run", sym.ceil_div(weights.depth, group)) * group
    at_first = _split(weights.element(job, batch, row, first))
    at_any = _split(weights.element(job, batch, row, first + sym.index("n", group)))
    return at_first is not None and at_any is not None and at_first[1] is at_any[1]


class ScaledSums(MatrixSums):
    """A matrix cannot be scaled by columns. So after each `tile.group` terms, the exact sums pass through
    workgroup memory to the threads, which scale them and keep float32 totals."""

    def __init__(self, code: Code, tile: MatrixTile, a: Loader, b: Loader, scales: str) -> None:
        super().__init__(code, tile, F32, a, b)
        self._scales = scales
        self._lines = range(0, tile.m, self._gap)
        code.line(f"let quad = i32(thread_number % {tile.n // 4}u);")
        code.line(f"let top = i32(thread_number / {tile.n // 4}u);")
        for line in self._lines:
            code.line(f"var total{line}: vec4f;")

    def add_product(self, a: MatrixStage, b: MatrixStage) -> None:
        code = self.code
        tile = self.tile
        size = code.module.size
        weights = self.loaders[1]
        quad = code.let(f"min(first_b / 4 + quad, {size(sym.ceil_div(weights.rows, 4) - 1)})")
        runs = tile.terms // tile.group
        for run in range(runs):
            # A group past the end has only codes of zero.
            live = f"min(step * {runs} + {run}, {size(sym.ceil_div(weights.depth, tile.group) - 1)})"
            scales = code.snapshot(f"{self._scales}(batch, {quad}, {live})")
            self._multiply(a, b, range(run * tile.group, (run + 1) * tile.group, tile.shape.k))
            if run:
                code.barrier()
            self._lay_out(0)
            code.barrier()
            for line in self._lines:
                (sums,) = self._slices(f"(top + {line})", "quad")
                code.line(f"total{line} += vec4f(bitcast<vec4i>({sums})) * {scales};")
            for i, j in itertools.product(self._rows, self._columns):
                code.line(f"sums{i}_{j} = {self.matrices.zero};")

    def results(self, epilogue: Epilogue) -> None:
        """A loop leaves one copy of the epilogue to compile."""
        code = self.code
        code.line(f"var totals = array({', '.join(f'total{line}' for line in self._lines)});")
        with code.loop("own", "0", str(len(self._lines))):
            epilogue.deliver(f"first_a + top + own * {self._gap}", "first_b + quad * 4", "totals[own]")

    def _arrange(self, stages: int) -> tuple[int, int]:
        return stages, self.tile.m
