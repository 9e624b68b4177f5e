"""The kernel of Attention: an online softmax over tiles of keys, so that scores are never stored."""

import math
from dataclasses import dataclass
from typing import Any

from etwgpu.ops import expr, shapes
from etwgpu.ops.dtypes import F32
from etwgpu.ops.primitives import Attention
from etwgpu.serialization import sym
from etwgpu.serialization.sym import Size
from etwgpu.shaders.code import literal, variable
from etwgpu.shaders.job import Job, Kernel, generates
from etwgpu.shaders.maps import lanes_of
from etwgpu.shaders.module import Module
from etwgpu.shaders.teams import Teams


@dataclass(frozen=True)
class Block:
    """A workgroup of `tall` by `wide` threads, each with `rows` queries and four keys at a step."""

    rows: int
    tall: int
    wide: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.tall}x{self.wide}"

    @property
    def queries(self) -> int:
        return self.rows * self.tall

    def vectors(self, depth: int, width: int) -> tuple[int, int, int]:
        """Workgroup memory for queries, for keys or values, and for weights. Rows are padded by one."""
        return (
            self.queries * (depth + 1),
            4 * self.wide * (max(depth, width) + 1),
            self.queries * (self.wide + 1),
        )


_BLOCKS = [Block(4, 16, 8), Block(4, 8, 16), Block(2, 8, 16), Block(1, 8, 16)]
_SMALL = [Block(2, 8, 8), Block(2, 8, 4), Block(1, 8, 4), Block(1, 4, 2)]


def _blocks(job: Job, batches: int, queries: int, depth: int, width: int) -> list[Block]:
    def fits(block: Block) -> bool:
        exchange = 0 if job.target.subgroup >= block.wide else 2 * block.queries * block.wide * 4
        return 16 * sum(block.vectors(depth, width)) + exchange <= job.target.max_workgroup_bytes

    large = [] if job.target.software else _BLOCKS
    found = [block for block in large if fits(block)] or [block for block in _SMALL if fits(block)]
    # The largest block that still gives every core some workgroups.
    return sorted(found, key=lambda block: -min(batches * math.ceil(queries / block.queries), 256))


@generates(Attention, epilogue=True)
def attention_kernels(root: Attention, job: Job) -> list[Kernel]:
    return [tiled_attention(root, job, 1)]


def tiled_attention(root: Attention, job: Job, when: Size) -> Kernel:
    *batch, queries, head = root.shape
    batches, keys = sym.product(batch), root.k.shape[-2]
    depth, width = (-(-int(size) // 4) for size in (root.q.shape[-1], head))
    usual = (sym.typical(batches), sym.typical(queries), depth, width)
    block = job.choose(f"attention {usual} {sym.typical(keys)}", _blocks(job, *usual))
    down = sym.ceil_div(queries, block.queries)
    job.limit_loops(sym.ceil_div(keys, 4 * block.wide) * (2 * depth + width + block.wide + 4))
    module = Module(job, block.tall * block.wide, batches * down, when)
    for name, count in zip(("queries", "tile", "weights"), block.vectors(depth, width)):
        module.declare(f"var<workgroup> {name}: array<vec4f, {count}>;")

    for name, x in (("load_q", root.q), ("load_k", root.k), ("load_v", root.v)):
        extents: dict[str, Any] = {"batch": batches, "row": x.shape[-2], "quad": sym.ceil_div(x.shape[-1], 4)}
        with module.function(name, returns="vec4f", **extents) as (code, (b, row, quad)):
            at, own = shapes.unflatten(b, batch), [quad * 4 + n for n in range(4)]
            values = [expr.branch(d < x.shape[-1], job.read(x, (*at, row, d)), 0.0) for d in own]
            code.line(f"return vec4f({', '.join(code.values(values))});")
    with module.function("biased", "dot: f32", "f32", batch=batches, row=queries, key=keys) as (
        code,
        (b, i, j),
    ):
        score = variable("dot", F32) * root.scale
        if root.bias is not None:
            score += job.read(root.bias, (*shapes.unflatten(b, batch), i, j))
        if root.causal is not None:
            score = expr.select(j <= i + root.causal, score, -math.inf)
        code.line(f"return {code.values([score])[0]};")
    own_rows = f"array<f32, {block.rows}>"
    for op in ("max", "add"):
        with module.function(f"team_{op}", f"thread: i32, own: {own_rows}", own_rows) as (code, _):
            values = [variable(f"own[{n}]", F32) for n in range(block.rows)]
            merged = Teams(module.threads, block.wide).combine(code, "fmax" if op == "max" else op, values)
            code.line(f"return {own_rows}({', '.join(code.values(merged))});")
    lanes = lanes_of(head)
    extents = {"batch": batches, "row": queries, "quad": width}
    with module.function("finish", "result: vec4f", **extents) as (code, (b, row, quad)):
        at = (*shapes.unflatten(b, batch), row)
        for first in range(0, 4, lanes):
            with code.block(f"if ({code.condition(quad * 4 + first < head)})"):
                four = range(first, first + lanes)
                code.store(
                    job.results([((*at, quad * 4 + n), {root: variable(f"result[{n}]", F32)}) for n in four])
                )

    return module.fill(
        f"attention {block}", "attention.wgsl", 8 * batches * queries * keys * (depth + width),
        block=block, depth=depth, width=width, down=down, rows=queries, keys=keys, causal=root.causal,
        blind=literal(root.blind, F32), hidden=literal(-math.inf, F32), unroll=not job.target.software,
    )  # fmt: skip
