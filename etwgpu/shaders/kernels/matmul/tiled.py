"""The tiled product. A workgroup makes one tile of the result, `tile.k` words of terms at a step.

Loaders give the operands' words, stages bring them to workgroup memory, an accumulator multiplies them,
and the epilogue takes the sums. The order of the statements is tuned to NVIDIA's compiler.
"""

from typing import Any, TypeAlias

from etwgpu.ir import sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.primitives import Matmul
from etwgpu.ir.sym import Size
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Choice, Family, Kernel
from etwgpu.shaders.kernels.map import each_element
from etwgpu.shaders.kernels.matmul.accumulators import ACCUMULATORS, Accumulator
from etwgpu.shaders.kernels.matmul.epilogue import Epilogue
from etwgpu.shaders.kernels.matmul.loaders import Loader, Operand, operands_of
from etwgpu.shaders.kernels.matmul.matrix_stage import HalvedStage, MatrixStage
from etwgpu.shaders.kernels.matmul.matrix_sums import HalfMatrixSums, MatrixSums
from etwgpu.shaders.kernels.matmul.matrix_tiles import MatrixTile
from etwgpu.shaders.kernels.matmul.scaled_sums import Codes, ScaledSums
from etwgpu.shaders.kernels.matmul.stage import Fragment, Stage
from etwgpu.shaders.kernels.matmul.tiles import Tile
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import register, suffix

AnyTile: TypeAlias = Tile | MatrixTile
_NEXT_OR_LAST = "min(step + 1, stop - 1)"


def tiled_kernels(
    root: Matmul, job: Job, term_type: DType, choice: Choice[AnyTile], floor: int, ceiling: int
) -> list[Kernel]:
    """The product where it has more than `floor` rows, and up to `ceiling`."""
    tile = choice.taken
    *batch, rows, columns = root.shape
    when = (rows > floor) * (rows <= ceiling)
    down = sym.ceil_div(rows, tile.m)
    across = sym.ceil_div(columns, tile.n)
    terms = tile.k * 4 // term_type.itemsize
    steps = sym.ceil_div(root.a.shape[-1], terms)
    own_steps = sym.ceil_div(steps, tile.split_k)
    module = Module(job.target, tile.threads, sym.product(batch) * tile.split_k * down * across, when)
    code = Code(module)
    left, right = operands_of(root)
    if isinstance(tile, MatrixTile) and tile.group:
        right = Codes(right.name, right.tensor, right.k_dim)
    a, b = (
        Loader(module, job, operand, term_type, terms, _loads_along_k(job, operand, tile, term_type))
        for operand in (left, right)
    )
    epilogue = Epilogue(code, job, root, tile.split_k, ceiling)

    size = module.size
    code.line(f"let first_b = group % {size(across)} * {tile.n};")
    code.line(f"let first_a = group / {size(across)} % {size(down)} * {tile.m};")
    code.line(f"let part = group / {size(across * down)} % {tile.split_k};")
    code.line(f"let batch = group / {size(across * down * tile.split_k)};")
    code.line(f"let start = part * {size(own_steps)};")
    code.line(f"let stop = min(start + {size(own_steps)}, {size(steps)});")
    if isinstance(tile, MatrixTile) or tile.staged:
        sums: Accumulator[Any, Any]
        if isinstance(tile, MatrixTile) and isinstance(right, Codes):
            sums = ScaledSums(code, tile, a, b, right.declare_scales(module, job, tile.group))
        else:
            sums = _accumulator(tile, term_type)(code, tile, root.dtype, a, b)
        _staged(code, sums, steps)
        sums.results(epilogue)
        iterations = sums.iterations(own_steps)
    else:
        _direct(code, tile, root.dtype, a, b, epilogue)
        iterations = own_steps

    kernel = job.kernel(
        module,
        code.text(),
        f"matmul {suffix(term_type)} {tile}",
        family=Family("tiled", (term_type, type(tile).__name__, tile.m, tile.n, tile.k)),
        flops=2 * root.numel * root.a.shape[-1],
        choice=choice,
        iterations=iterations,
    )
    if tile.split_k == 1:
        return [kernel]
    return [kernel, each_element(job, "matmul sum", epilogue.total, when, choice)]


def _loads_along_k(job: Job, operand: Operand, tile: AnyTile, term_type: DType) -> bool:
    """A packed word runs along k, wherever its terms come from. Only matrix units take halves either way."""
    either_way = term_type.itemsize == 4 or (isinstance(tile, MatrixTile) and tile.shape.sums == "f32")
    return operand.is_k_major(job) or not either_way


def _accumulator(tile: AnyTile, term_type: DType) -> type[Accumulator[Any, Any]]:
    if isinstance(tile, MatrixTile):
        return HalfMatrixSums if tile.shape.sums == "f16" else MatrixSums
    return ACCUMULATORS[term_type]


def _staged(code: Code, sums: Accumulator[Any, Any], steps: Size) -> None:
    a, b = sums.stages()
    if sym.low(steps) > 0:
        # Outside any branch, this lets the loop reuse its divisions of a row's number.
        _prefetch(f"min(start, {code.module.size(steps - 1)})", a, b)
    else:
        with code.block("if (start < stop)"):
            _prefetch("start", a, b)
    with sums.steps():
        if isinstance(sums, MatrixSums) and isinstance(b, HalvedStage):
            _step_in_halves(code, sums, a, b)
        else:
            _step(code, sums, a, b)


def _step(code: Code, sums: Accumulator[Any, Any], a: Stage, b: Stage) -> None:
    a.commit("step")
    b.commit("step")
    code.barrier()
    # The next step's loads are under way while this one multiplies.
    if sums.always_prefetches:
        _prefetch(_NEXT_OR_LAST, a, b)
    else:
        with code.block("if (step + 1 < stop)"):
            _prefetch("step + 1", a, b)
    sums.add_product(a, b)
    code.barrier()


def _step_in_halves(code: Code, sums: MatrixSums, a: MatrixStage, b: HalvedStage) -> None:
    """Each operand's next loads start as soon as its registers are free."""
    a.commit("step")
    for half, free in enumerate((a, b)):
        b.commit("step", half)
        code.barrier()
        # A branch around these loads costs a sixth of the speed.
        free.prefetch(_NEXT_OR_LAST)
        sums.add_part(a, b, half)
        code.barrier()


def _prefetch(step: str, a: Stage, b: Stage) -> None:
    a.prefetch(step)
    b.prefetch(step)


def _direct(code: Code, tile: Tile, dtype: DType, a: Loader, b: Loader, epilogue: Epilogue) -> None:
    """With no stage and no barrier: a thread loads the operands of its own four by four results."""
    rows, columns = code.module.size(a.rows), code.module.size(b.rows)
    vector = f"vec4<{register(dtype)}>"
    code.line(f"let column = first_b + thread % {tile.threads_across} * 4;")
    code.line(f"let row = first_a + thread / {tile.threads_across} * 4;")
    code.line(f"if (row >= {rows} || column >= {columns}) {{ return; }}")
    for i in range(4):
        code.line(f"var total{i}: {vector};")
    with code.loop("step", "start", "stop"):
        left = _load_block(code, a, "row", vector)
        right = _load_block(code, b, "column", vector)
        for k in range(4):
            code.line(f"let columns{k} = {vector}({', '.join(right.word(j, k) for j in range(4))});")
            for i in range(4):
                code.line(f"total{i} += {left.word(i, k)} * columns{k};")
    # Loops leave one copy of the epilogue to compile.
    code.line("var totals = array(total0, total1, total2, total3);")
    with code.loop("i", "0", f"min(4, {rows} - row)"):
        if epilogue.width == 4:
            epilogue.finish(["row + i"], "column >> 2u", ["totals[i]"])
        else:
            with code.loop("n", "0", f"min(4, {columns} - column)"):
                epilogue.finish(["row + i"], "column + n", ["totals[i][n]"])


def _load_block(code: Code, loader: Loader, first: str, vector: str) -> Fragment:
    """Four rows from `first` on. Those past the edge repeat the last one, and their results are dropped."""
    names = [f"{loader.name}{n}" for n in range(4)]
    for n, name in enumerate(names):
        if loader.k_major:
            words = loader.words(f"min({first} + {n}, {code.module.size(loader.rows - 1)})", "step", "0")
        else:
            words = loader.words(f"{first} / 4", "step", str(n))
        code.line(f"let {name} = bitcast<{vector}>({words});")
    return Fragment(names, loader.k_major)
