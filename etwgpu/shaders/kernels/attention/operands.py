"""The functions through which the kernels reach the operands and the epilogue."""

import math
from pathlib import Path

import jinja2

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.expr import Expr, Index
from etwgpu.ir.primitives import Attention
from etwgpu.ir.promotion import F32, I32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernels.map import lanes_of
from etwgpu.shaders.wgsl.function import Function
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import literal, variable
from etwgpu.shaders.wgsl.teams import Teams

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    line_statement_prefix="#",
    undefined=jinja2.StrictUndefined,
    optimized=False,
    auto_reload=False,
)


def quads(root: Attention) -> tuple[int, int]:
    """The vectors in a key and in a value."""
    return -(-int(root.q.shape[-1]) // 4), -(-int(root.shape[-1]) // 4)


def usual_queries(root: Attention) -> tuple[int, int]:
    """The batches, and the queries in each, for which a kernel is chosen."""
    *batch, queries, _ = root.shape
    many = sym.typical(queries)
    if queries != root.k.shape[-2]:
        # Against a cache, the time goes to the long pieces of a prompt.
        many = min(sym.high(queries), 8 * many)
    return sym.typical(sym.product(batch)), many


def flops(root: Attention) -> Size:
    return 8 * sym.product(root.shape[:-1]) * root.k.shape[-2] * sum(quads(root))


def render(template: str, root: Attention, job: Job, module: Module, **settings: object) -> str:
    """The body of a kernel. A template's lines that start with `#` are Jinja statements."""
    depth, width = quads(root)
    return _TEMPLATES.get_template(template).render(
        key_range=declare_key_range(root, job, module),
        load_q=declare_loader("load_q", root.q, job, module),
        biased=_biased(root, job, module),
        finish=declare_finish(root, job, module),
        size=module.size,
        barrier=module.barrier,
        rows=root.shape[-2],
        keys=root.k.shape[-2],
        depth=depth,
        width=width,
        empty_row_value=literal(module, root.empty_row_value, F32),
        hidden=literal(module, -math.inf, F32),
        **settings,
    )


def across_team(module: Module, name: str, op: str, teams: Teams, count: int) -> str:
    """Declares a function that combines each of `count` floats over a team."""
    floats = f"array<f32, {count}>"
    code = Function(module, {}, ["thread: i32", f"own: {floats}"])
    merged = teams.combine(code, op, [variable(f"own[{n}]", F32) for n in range(count)])
    code.line(f"return {floats}({', '.join(code.values(merged))});")
    return code.declare(name, floats)


def declare_key_range(root: Attention, job: Job, module: Module) -> str:
    """The first key that a query may see, and the one after the last."""
    *batch, queries, _ = root.shape
    code = Function(module, {"batch": sym.product(batch), "row": queries})
    in_batch, row = code.indices
    start = expr.const(0, I32)
    stop = expr.of(root.k.shape[-2], I32)
    if root.key_range is not None:
        at = (*shapes.unflatten(in_batch, batch), row)
        start = job.read(root.key_range, (*at, 0))
        stop -= job.read(root.key_range, (*at, 1))
    if root.causal is not None:
        stop = stop.call("min", expr.of(row + root.causal + 1, I32))
    code.line(f"return vec2i({', '.join(code.values([start, stop]))});")
    return code.declare("key_range", "vec2i")


def declare_loader(name: str, operand: Tensor, job: Job, module: Module) -> str:
    """Four elements of a row, with zeros past its end."""
    *batch, rows, length = operand.shape
    code = Function(module, {"batch": sym.product(batch), "row": rows, "quad": sym.ceil_div(length, 4)})
    in_batch, row, quad = code.indices
    at = (*shapes.unflatten(in_batch, batch), row)
    columns = [quad * 4 + n for n in range(4)]
    values = [expr.branch(column < length, job.read(operand, (*at, column)), 0.0) for column in columns]
    code.line(f"return vec4f({', '.join(code.values(values))});")
    return code.declare(name, "vec4f")


def _biased(root: Attention, job: Job, module: Module) -> str:
    """A score, from the dot product of its query and key."""
    *batch, queries, _ = root.shape
    extents = {"batch": sym.product(batch), "row": queries, "key": root.k.shape[-2]}
    code = Function(module, extents, ["dot: f32"])
    in_batch, row, key = code.indices
    score = _score(root, job, (*shapes.unflatten(in_batch, batch), row, key), "dot")
    code.line(f"return {code.values([score])[0]};")
    return code.declare("biased", "f32")


def declare_biased_quad(root: Attention, job: Job, module: Module, step: int) -> str:
    """Four neighbouring scores. The keys are padded to a multiple of `step`, with scores of no meaning."""
    *batch, queries, _ = root.shape
    keys = root.k.shape[-2]
    extents = {"batch": sym.product(batch), "row": queries, "quad": sym.ceil_div(keys, step) * (step // 4)}
    code = Function(module, extents, ["dots: vec4f"])
    in_batch, row, quad = code.indices
    if sym.divides(4, keys):
        own = [sym.min(quad, keys // 4 - 1) * 4 + n for n in range(4)]
    else:
        own = [sym.min(quad * 4 + n, keys - 1) for n in range(4)]
    at = (*shapes.unflatten(in_batch, batch), row)
    scores = [_score(root, job, (*at, key), f"dots[{n}]") for n, key in enumerate(own)]
    code.line(f"return vec4f({', '.join(code.values(scores))});")
    return code.declare("biased", "vec4f")


def _score(root: Attention, job: Job, at: Index, dot: str) -> Expr:
    *_, row, key = at
    score = root.score_of(variable(dot, F32), [job.read(term, at) for term in root.terms])
    return score if root.causal is None else expr.select(key <= row + root.causal, score, -math.inf)


def declare_finish(root: Attention, job: Job, module: Module) -> str:
    """The epilogue, for four elements of a row."""
    *batch, queries, head = root.shape
    extents = {"batch": sym.product(batch), "row": queries, "quad": sym.ceil_div(head, 4)}
    code = Function(module, extents, ["result: vec4f"])
    in_batch, row, quad = code.indices
    at = (*shapes.unflatten(in_batch, batch), row)
    lanes = lanes_of(head)
    for first in range(0, 4, lanes):
        with code.block(f"if ({code.condition(quad * 4 + first < head)})"):
            own = range(first, first + lanes)
            code.store(
                job.results([((*at, quad * 4 + n), {root: variable(f"result[{n}]", F32)}) for n in own])
            )
    return code.declare("finish")
