"""The kernels of Matmul: a route for each range of the live row count."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.dtype import DType
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Matmul
from etwgpu.ir.promotion import F32
from etwgpu.ir.sym import Size
from etwgpu.shaders.job import Job, Kernel, generates
from etwgpu.shaders.kernels.map import each_element, lanes_of
from etwgpu.shaders.kernels.matmul import gemv, row_ranges, tiles
from etwgpu.shaders.kernels.matmul.tiles import Tile
from etwgpu.shaders.wgsl.function import Code, register, suffix, variable
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.storage import WORDS, Storage
from etwgpu.shaders.wgsl.words import word

_PLACE = ("batch", "line", "step", "term")


@generates(Matmul, epilogue=True)
def matmul_kernels(root: Matmul, job: Job) -> list[Kernel]:
    rows = root.shape[-2]
    kernels, floor = [], sym.low(rows) - 1
    if floor < gemv.MAX_ROWS and (sym.high(rows) <= gemv.MAX_ROWS or root.shape[:-2] == ()):
        kernels, floor = [gemv.gemv(root, job, rows <= gemv.MAX_ROWS)], gemv.MAX_ROWS
    for own in _one_root_each(job):
        start, root = floor, cast(Matmul, own.roots[0])
        for tile, ceiling, problem in _routes(root, own, floor):
            own.problem = problem
            kernels += _tiled(root, own, tile, start, ceiling)
            start = ceiling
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
    if root.a.dtype is root.b.dtype is DType.int8 and job.target.packed_dot:
        return DType.int8
    if root.dtype is F32 and job.context.half and job.target.f16 and gemv.along_depth(job, root, 0):
        return DType.float16
    return root.dtype


def _routes(root: Matmul, job: Job, floor: int) -> list[tuple[Tile, int, str]]:
    """Tiles for row counts above `floor`, each with the largest count that it serves, and its problem."""
    *batch, rows, columns = root.shape
    count, usual, n, k = map(sym.typical, (sym.product(batch), rows, columns, root.a.shape[-1]))
    terms, n = _term_type(root, job), max(n, job.columns)
    product = tiles.Product(count, max(usual, 1), n, k, terms.itemsize)
    found = []
    for route in row_ranges.cover(job.target, job.context.split_k_bytes, product, floor, sym.high(rows)):
        tile = job.choose(f"matmul {terms} {count}x{route.name}x{n}x{k}", route.tiles)
        found.append((tile, route.ceiling, job.problem))
    return found


def _declare_loader(module: Module, name: str, words: list[Expr]) -> str:
    """Declares `load_{name}`, and `unpack_{name}`, which turns its result into `words`. Gives that type.

    Narrow weights are held as they come from memory. Widening them at once would wait for the load.
    """
    code, place = Code(module), ", ".join(f"{index}: i32" for index in _PLACE)
    result = f"vec4u({', '.join(code.values(words))})"
    first, kind, fetched, second = code.text(), "vec4u", result, "    return held;"
    lanes = [
        f"{load}{f'[{n}]' * (width > 1)}" for load, (_, width, _) in code.loads.items() for n in range(width)
    ]
    if 0 < len(lanes) < 4 and all(always for *_, always in code.loads.values()):
        kind, second, start = f"array<u32, {len(lanes)}>", f"{first}\n    return {result};", 0
        fetched = f"{kind}({', '.join(lanes)})"
        for text, width, _ in code.loads.values():
            parts = ", ".join(f"held[{start + n}]" for n in range(width))
            second, start = second.replace(f"= {text};", f"= {WORDS[width]}({parts});"), start + width
    module.declare(f"fn load_{name}({place}) -> {kind} {{\n{first}\n    return {fetched};\n}}")
    module.declare(f"fn unpack_{name}({place}, held: {kind}) -> vec4u {{\n{second}\n}}")
    return kind


def _tiled(root: Matmul, job: Job, tile: Tile, floor: int, ceiling: int) -> list[Kernel]:
    *batch, rows, columns = root.shape
    when = (rows > floor) * (rows <= ceiling)
    depth, batches = root.a.shape[-1], sym.product(batch)
    term_type = _term_type(root, job)
    pack = 4 // term_type.itemsize
    steps = sym.ceil_div(depth, tile.k * pack)
    down, across = sym.ceil_div(rows, tile.m), sym.ceil_div(columns, tile.n)
    share = sym.ceil_div(steps, tile.parts)
    job.limit_loops(sym.where(when, share * (tile.k // 4 + 2 if tile.staged else 1), 0))
    module = Module(job, tile.threads, batches * down * across * tile.parts, when)
    vector = f"vec4<{register(root.dtype)}>"
    if tile.staged:
        module.declare(f"var<workgroup> stage: array<vec4u, {tile.vectors}>;")

    def loader(name: str, side: Size, deep: bool, element: Callable[[Index, Size, Size], Expr]) -> str:
        """Four words of one row if `deep`, else one word of four rows. Terms past the end are zero."""
        lines, terms = (side, tile.k // 4) if deep else (sym.ceil_div(side, 4), tile.k)
        b, line, step, term = map(sym.index, _PLACE, (batches, lines, steps, terms))
        at, found = shapes.unflatten(b, batch), []
        for i, first in ((line, term * 4 + n) if deep else (line * 4 + n, term) for n in range(4)):
            ks = [(step * tile.k + first) * pack + n for n in range(pack)]
            values = [expr.branch((i < side) * (k < depth), element(at, i, k).to(root.dtype), 0) for k in ks]
            found.append(word(values, term_type))
        return _declare_loader(module, name, found)

    deep_a, deep_b = (pack > 1 or gemv.along_depth(job, root, operand) for operand in (0, 1))
    held = {
        "a": loader("a", rows, deep_a, lambda at, i, k: job.read(root.a, (*at, i, k))),
        "b": loader("b", columns, deep_b, lambda at, j, k: job.read(root.b, (*at, k, j))),
    }

    # Rows that the route never sees take no room.
    partial = Storage.of(root.dtype, (tile.parts, *batch, sym.min(rows, ceiling), columns), job.target)
    width = lanes_of(columns)
    extents: dict[str, Any] = {"part": tile.parts, "batch": batches, "row": rows, "column": columns // width}
    totals = f"totals: {vector if width == 4 else register(root.dtype)}"
    with module.function("finish", totals, **extents) as (code, (part, b, row, first)):
        indices = [(*shapes.unflatten(b, batch), row, first * width + n) for n in range(width)]
        values = [variable(f"totals[{n}]" if width == 4 else "totals", root.dtype) for n in range(width)]
        if tile.parts > 1:
            code.store({partial: [((part, *index), value) for index, value in zip(indices, values)]})
        else:
            code.store(job.results([(index, {root: value}) for index, value in zip(indices, values)]))

    sizes = {"rows": rows, "columns": columns, "down": down, "across": across, "steps": steps, "share": share}
    operands = [
        ("a", tile.m, deep_a, rows, 0),
        ("b", tile.n, deep_b, columns, tile.pitch(tile.m) * tile.k // 4),
    ]
    kernel = module.fill(
        f"matmul {suffix(term_type)} {tile}", "matmul.wgsl" if tile.staged else "direct.wgsl",
        2 * root.numel * depth, tile=tile, terms=suffix(term_type), vector=vector, width=width,
        operands=operands, held=held, always=sym.low(steps) > 0, deep_a=deep_a, deep_b=deep_b, **sizes,
    )  # fmt: skip
    if tile.parts == 1:
        return [kernel]

    def total(index: Index) -> Expr:
        return functools.reduce(operator.add, (partial.load((part, *index)) for part in range(tile.parts)))

    return [kernel, each_element(job, "matmul sum", total, when)]
