"""What becomes of a tile's sums: the job's later Maps, or under split-k a partial sum for a second kernel."""

import functools
import operator
from collections.abc import Mapping, Sequence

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
    """Finishes `width` neighbouring sums at once: four where every row has a multiple of four, else one."""

    def __init__(self, code: Code, job: Job, root: Matmul, split_k: int, most_rows: Size) -> None:
        *self._batch, self.rows, self.columns = root.shape
        self.code = code
        self.split_k = split_k
        self.width = lanes_of(self.columns)
        self._job = job
        self._root = root
        # Rows that the route never sees take no room.
        partial_shape = (split_k, *self._batch, sym.min(self.rows, most_rows), self.columns)
        self._partial = Storage.of(root.dtype, partial_shape, job.target)
        # By the number of rows that they take.
        self._functions: dict[int, str] = {}

    def deliver(self, row: str, column: str, totals: str) -> None:
        """Finishes those of four neighbouring sums that lie inside the result."""
        self._deliver([row], column, [totals], f"{row} < {self.code.module.size(self.rows)} && ")

    def deliver_rows(self, rows: Sequence[str], column: str, totals: Sequence[str]) -> None:
        """The same for several rows, which all lie inside. One may come twice."""
        self._deliver(rows, column, totals, "")

    def finish(self, rows: Sequence[str], column: str, totals: Sequence[str]) -> None:
        """Finishes `width` sums of each row. `column` counts in that unit."""
        if len(rows) not in self._functions:
            self._functions[len(rows)] = self._declare(len(rows))
        arguments = ", ".join(["part", "batch", *rows, column, *totals])
        self.code.line(f"{self._functions[len(rows)]}({arguments});")

    def total(self, index: Index) -> Expr:
        """Under split-k, an element of the product."""
        parts = (self._partial.load((part, *index)) for part in range(self.split_k))
        return functools.reduce(operator.add, parts)

    def _deliver(self, rows: Sequence[str], column: str, totals: Sequence[str], provided: str) -> None:
        code = self.code
        columns = code.module.size(self.columns)
        if self.width == 4:
            with code.block(f"if ({provided}{column} < {columns})"):
                self.finish(rows, f"({column}) >> 2u", totals)
            return
        with code.block(f"for (var n = 0; n < 4 && {provided}{column} + n < {columns}; n++)"):
            self.finish(rows, f"{column} + n", [f"{code.snapshot(four)}[n]" for four in totals])

    def _declare(self, count: int) -> str:
        scalar = register(self._root.dtype)
        extents = {
            "part": self.split_k,
            "batch": sym.product(self._batch),
            **{f"row{n}": self.rows for n in range(count)},
            "column": self.columns // self.width,
        }
        totals_type = f"vec4<{scalar}>" if self.width == 4 else scalar
        finish = Function(self.code.module, extents, [f"totals{n}: {totals_type}" for n in range(count)])
        part, in_batch, *rows, column = finish.indices
        at = shapes.unflatten(in_batch, self._batch)
        results = [self._results(part, (*at, row), column, f"totals{n}") for n, row in enumerate(rows)]
        # No load may pass a store, so all loads come first.
        finish.values([value for stored in results for lanes in stored.values() for _, value in lanes])
        for stored in results:
            finish.store(stored)
        return finish.declare(f"finish{count}")

    def _results(
        self, part: Size, row: Index, column: Size, totals: str
    ) -> Mapping[Storage, Sequence[tuple[Index, Expr]]]:
        root = self._root
        names = [f"{totals}[{n}]" for n in range(4)] if self.width == 4 else [totals]
        sums = [((*row, column * self.width + n), variable(name, root.dtype)) for n, name in enumerate(names)]
        if self.split_k > 1:
            return {self._partial: [((part, *index), value) for index, value in sums]}
        return self._job.results([(index, {root: value}) for index, value in sums])
