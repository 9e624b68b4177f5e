"""The functions that give a product's operands as words. A convolution's windows, a gather or a
dequantization is inlined here, so the rest of the kernel knows nothing of them."""

from dataclasses import dataclass
from typing import Literal

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Matmul
from etwgpu.ir.promotion import widened
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernels.matmul import dequantize
from etwgpu.shaders.wgsl.function import Function, Load
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.storage import WORDS
from etwgpu.shaders.wgsl.words import word


@dataclass(frozen=True)
class Operand:
    """A batch of matrices, which a kernel steps through along k: dimension `k_dim` of `tensor`.

    The other of the last two dimensions counts its rows. So a row of a product's B is a column.
    """

    name: str
    tensor: Tensor
    k_dim: Literal[-1, -2]

    @property
    def rows(self) -> Size:
        return self.tensor.shape[-3 - self.k_dim]

    @property
    def depth(self) -> Size:
        return self.tensor.shape[self.k_dim]

    def is_k_major(self, job: Job) -> bool:
        """Whether its neighbours in memory lie along k."""
        rank = self.tensor.rank
        order = [dim for dim in job.order(self.tensor) if dim >= rank - 2]
        return order[-1:] != [rank - 3 - self.k_dim]

    def element(self, job: Job, batch: Size, row: Size, k: Size) -> Expr:
        at = shapes.unflatten(batch, self.tensor.shape[:-2])
        return job.read(self.tensor, (*at, row, k) if self.k_dim == -1 else (*at, k, row))


def operands_of(root: Matmul) -> tuple[Operand, Operand]:
    return Operand("a", root.a, -1), Operand("b", root.b, -2)


class Loader:
    """Gives four words of an operand, of which a step takes `terms` along k.

    If `k_major`, they are quad `term` of a step, in row `line`. Otherwise they are term `term` of a step,
    in the `per_vector` rows from `line * per_vector` on. Rows of zeros follow the last, up to `padded_rows`.
    `load` starts the loads, and `unpack` makes the words of its result.
    """

    def __init__(
        self,
        module: Module,
        job: Job,
        operand: Operand,
        term_type: DType,
        terms: int,
        k_major: bool,
        padded_rows: int = 0,
    ) -> None:
        self.name = operand.name
        self.rows = operand.rows
        self.depth = operand.depth
        self.terms = terms
        self.k_major = k_major
        self.per_vector = 16 // term_type.itemsize
        self.steps = sym.ceil_div(operand.depth, terms)
        rows = padded_rows or operand.rows
        self.lines = rows if k_major else sym.ceil_div(rows, self.per_vector)
        self._extents = {
            "batch": sym.product(operand.tensor.shape[:-2]),
            "line": self.lines,
            "step": self.steps,
            "term": terms // self.per_vector if k_major else terms,
        }
        self._module = module
        self._term_type = term_type
        load = self._function()
        self._terms = self._terms_of_vector(job, operand, load.indices)
        self._declare(load)

    def load(self, line: str, step: str, term: str) -> str:
        """A value of `held_type`."""
        return f"{self._load}(batch, {line}, {step}, {term})"

    def unpack(self, line: str, step: str, term: str, held: str) -> str:
        return f"{self._unpack}(batch, {line}, {step}, {term}, {held})"

    def words(self, line: str, step: str, term: str) -> str:
        """Both at once."""
        return self.unpack(line, step, term, self.load(line, step, term))

    def declare_unrounded(self) -> str:
        """A function with the indices of `load` that gives the terms of four float16 words in float32."""
        code = self._function()
        code.line(f"return mat2x4f({', '.join(code.values(self._terms))});")
        return code.declare(f"unrounded_{self.name}", "mat2x4f")

    def _terms_of_vector(self, job: Job, operand: Operand, indices: Index) -> list[Expr]:
        batch, line, step, term = indices
        first = step * self.terms
        count = self.per_vector

        def read(row: Size, k: Size) -> Expr:
            value = operand.element(job, batch, row, k).to(widened(self._term_type))
            return expr.branch((row < operand.rows) * (k < operand.depth), value, 0)

        if self.k_major:
            return [read(line, first + term * count + n) for n in range(count)]
        return [read(line * count + n, first + term) for n in range(count)]

    def _vector(self, code: Function) -> str:
        terms = self._terms
        if self._term_type is DType.float16 and dequantize.bits(terms[0]) < 16:
            terms = dequantize.expanded(code, terms)
        per_word = self.per_vector // 4
        words = [word(terms[n * per_word :][:per_word], self._term_type) for n in range(4)]
        return f"vec4u({', '.join(code.values(words))})"

    def _declare(self, load: Function) -> None:
        """Words that need work are held as they come from memory. Doing it at once would wait for them."""
        result = self._vector(load)
        raw: list[str] = []
        held: dict[Load, str] = {}
        for fetched, name in load.loads.items():
            lanes = range(fetched.width)
            held[fetched] = f"{WORDS[fetched.width]}({', '.join(f'held[{len(raw) + n}]' for n in lanes)})"
            raw += [name] if fetched.width == 1 else [f"{name}[{n}]" for n in lanes]
        if 0 < len(raw) < 4 and not load.loads_in_blocks:
            raw = raw if len(raw) > 1 else [*raw, "0u"]
            self.held_type = f"vec{len(raw)}u"
            load.line(f"return {self.held_type}({', '.join(raw)});")
            unpack = self._function(f"held: {self.held_type}", held=held)
            unpack.line(f"return {self._vector(unpack)};")
        else:
            self.held_type = "vec4u"
            load.line(f"return {result};")
            unpack = self._function("held: vec4u")
            unpack.line("return held;")
        self._load = load.declare(f"load_{self.name}", self.held_type)
        self._unpack = unpack.declare(f"unpack_{self.name}", "vec4u")

    def _function(self, *values: str, held: dict[Load, str] | None = None) -> Function:
        function = Function(self._module, self._extents, values, held)
        function.loop_index("step", self._extents["step"])
        return function
