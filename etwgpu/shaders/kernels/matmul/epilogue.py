"""What becomes of a tile's sums: the job's later Maps, or under split-k a partial sum for a second kernel."""

import functools
import operator

from etwgpu.ir import shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Matmul
from etwgpu.ir.sym import Size
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernels.map import lanes_of
from etwgpu.shaders.wgsl.function import Code, Function
from etwgpu.shaders.wgsl.scalars import register, variable
from etwgpu.shaders.wgsl.storage import Storage


class Epilogue:
    """Declares `finish`, which takes four sums at once where every row has a multiple of four."""

    def __init__(self, code: Code, job: Job, root: Matmul, split_k: int, most_rows: Size) -> None:
        *batch, self.rows, self.columns = root.shape
        self.code = code
        self.split_k = split_k
        self.width = lanes_of(self.columns)
        # Rows that the route never sees take no room.
        partial_shape = (split_k, *batch, sym.min(self.rows, most_rows), self.columns)
        self._partial = Storage.of(root.dtype, partial_shape, job.target)

        scalar = register(root.dtype)
        finish = Function(
            code.module,
            {
                "part": split_k,
                "batch": sym.product(batch),
                "row": self.rows,
                "column": self.columns // self.width,
            },
            [f"totals: vec4<{scalar}>" if self.width == 4 else f"totals: {scalar}"],
        )
        part, in_batch, row, column = finish.indices
        at = (*shapes.unflatten(in_batch, batch), row)
        names = [f"totals[{n}]" for n in range(4)] if self.width == 4 else ["totals"]
        sums = [((*at, column * self.width + n), variable(name, root.dtype)) for n, name in enumerate(names)]
        if split_k > 1:
            finish.store({self._partial: [((part, *index), value) for index, value in sums]})
        else:
            finish.store(job.results([(index, {root: value}) for index, value in sums]))
        self._finish = finish.declare("finish")

    def deliver(self, row: str, column: str, totals: str) -> None:
        """Finishes those of four neighbouring sums that lie inside the result."""
        code = self.code
        rows, columns = code.module.size(self.rows), code.module.size(self.columns)
        if self.width == 4:
            with code.block(f"if ({row} < {rows} && {column} < {columns})"):
                self.finish(row, f"({column}) >> 2u", totals)
            return
        with code.block(f"for (var n = 0; n < 4 && {row} < {rows} && {column} + n < {columns}; n++)"):
            code.line(f"let four = {totals};")
            self.finish(row, f"{column} + n", "four[n]")

    def finish(self, row: str, column: str, totals: str) -> None:
        """Finishes `width` sums. `column` counts in that unit."""
        self.code.line(f"{self._finish}(part, batch, {row}, {column}, {totals});")

    def total(self, index: Index) -> Expr:
        """Under split-k, an element of the product."""
        parts = (self._partial.load((part, *index)) for part in range(self.split_k))
        return functools.reduce(operator.add, parts)
