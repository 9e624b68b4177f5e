"""The functions that give a product's operands as words. A convolution's windows, a gather or a
dequantization is inlined here, so the rest of the kernel knows nothing of them."""

from typing import Literal, TypeAlias

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Matmul
from etwgpu.ir.sym import Size
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernels.matmul.tiles import Tile
from etwgpu.shaders.wgsl.function import Function, Load
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.storage import WORDS
from etwgpu.shaders.wgsl.words import word

Operand: TypeAlias = Literal["a", "b"]


def is_k_major(job: Job, root: Matmul, operand: Operand) -> bool:
    """Whether an operand's neighbours in memory lie along the summed dimension."""
    tensor, other = (root.a, root.rank - 2) if operand == "a" else (root.b, root.rank - 1)
    order = [dim for dim in job.order(tensor) if dim >= root.rank - 2]
    return order[-1:] != [other]


def step_count(root: Matmul, tile: Tile, term_type: DType) -> Size:
    return sym.ceil_div(root.a.shape[-1], tile.k * 4 // term_type.itemsize)


class Loader:
    """Gives four words of an operand, in which terms past the end are zero. A row of B is a column.

    If `k_major`, they are quad `term` of a step, in row `line`. Otherwise they are word `term` of a step,
    in the four rows from `4 * line` on. `load` starts the loads, and `unpack` makes the words of its result.
    """

    def __init__(
        self, module: Module, job: Job, root: Matmul, operand: Operand, tile: Tile, term_type: DType
    ) -> None:
        self.name = operand
        self.rows = root.shape[-2 if operand == "a" else -1]
        # A packed word runs along k, wherever its terms come from.
        self.k_major = term_type.itemsize < 4 or is_k_major(job, root, operand)
        self._extents = {
            "batch": sym.product(root.shape[:-2]),
            "line": self.rows if self.k_major else sym.ceil_div(self.rows, 4),
            "step": step_count(root, tile, term_type),
            "term": tile.quads if self.k_major else tile.k,
        }
        self._module = module
        load = self._function()
        self._terms = self._terms_of_words(job, root, tile, term_type, load.indices)
        self._declare(load, [word(terms, term_type) for terms in self._terms])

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
        terms = code.values([term for terms in self._terms for term in terms])
        code.line(f"return mat2x4f({', '.join(terms)});")
        return code.declare(f"unrounded_{self.name}", "mat2x4f")

    def _terms_of_words(
        self, job: Job, root: Matmul, tile: Tile, term_type: DType, indices: Index
    ) -> list[list[Expr]]:
        batch, line, step, term = indices
        at = shapes.unflatten(batch, root.shape[:-2])
        per_word = 4 // term_type.itemsize

        def element(row: Size, k: Size) -> Expr:
            value = job.read(root.a, (*at, row, k)) if self.name == "a" else job.read(root.b, (*at, k, row))
            return expr.branch((row < self.rows) * (k < root.a.shape[-1]), value.to(root.dtype), 0)

        words = []
        for n in range(4):
            row, position = (line, term * 4 + n) if self.k_major else (line * 4 + n, term)
            first = (step * tile.k + position) * per_word
            words.append([element(row, first + k) for k in range(per_word)])
        return words

    def _declare(self, load: Function, words: list[Expr]) -> None:
        """Narrow weights are held as they come from memory. Widening them at once would wait for the load."""
        result = f"vec4u({', '.join(load.values(words))})"
        raw: list[str] = []
        held: dict[Load, str] = {}
        for fetched, name in load.loads.items():
            lanes = range(fetched.width)
            held[fetched] = f"{WORDS[fetched.width]}({', '.join(f'held[{len(raw) + n}]' for n in lanes)})"
            raw += [name] if fetched.width == 1 else [f"{name}[{n}]" for n in lanes]
        if 0 < len(raw) < 4 and not load.loads_in_blocks:
            self.held_type = f"array<u32, {len(raw)}>"
            load.line(f"return {self.held_type}({', '.join(raw)});")
            unpack = self._function(f"held: {self.held_type}", held=held)
            unpack.line(f"return vec4u({', '.join(unpack.values(words))});")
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
