"""The kernel of Attention: an online softmax over tiles of keys, so that scores are never stored."""

import math
from dataclasses import dataclass
from typing import Any

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.primitives import Attention
from etwgpu.ir.promotion import F32, I32
from etwgpu.ir.sym import Size
from etwgpu.shaders.job import Job, Kernel, generates
from etwgpu.shaders.kernels.map import lanes_of
from etwgpu.shaders.kernels.matmul.tiles import CORES
from etwgpu.shaders.wgsl.function import literal, variable
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.teams import Teams, power_of_two

FEW_QUERIES = 2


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


# Each with its measured time for a query on an H200, relative to the others.
_BLOCKS = {
    Block(6, 16, 8): 1.0,
    Block(4, 16, 8): 1.0,
    Block(4, 8, 16): 1.12,
    Block(2, 8, 16): 1.3,
    Block(1, 8, 16): 2.1,
}
_SMALL = [Block(2, 8, 8), Block(2, 8, 4), Block(1, 8, 4), Block(1, 4, 2)]


def _blocks(job: Job, batches: int, queries: int, depth: int, width: int) -> list[Block]:
    def fits(block: Block) -> bool:
        exchange = 0 if job.target.subgroup >= block.wide else 2 * block.queries * block.wide * 4
        return 16 * sum(block.vectors(depth, width)) + exchange <= job.target.max_workgroup_bytes

    large = {} if job.target.software else _BLOCKS
    found = [block for block in large if fits(block)] or [block for block in _SMALL if fits(block)]

    def cost(block: Block) -> float:
        rounds = math.ceil(batches * math.ceil(queries / block.queries) / CORES)
        return rounds * block.queries * _BLOCKS.get(block, 4 / block.queries**0.5)

    return sorted(found, key=cost)


@generates(Attention, epilogue=True)
def attention_kernels(root: Attention, job: Job) -> list[Kernel]:
    queries, keys = root.shape[-2], root.k.shape[-2]
    few = 0 if queries == keys else queries <= FEW_QUERIES
    kernels = [] if few == 0 else [_decode(root, job, few)]
    return kernels if few == 1 else [*kernels, _tiled(root, job, 1 - few)]


def _quads(root: Attention) -> tuple[int, int]:
    """The vectors in a key and in a value."""
    return -(-int(root.q.shape[-1]) // 4), -(-int(root.shape[-1]) // 4)


def _tiled(root: Attention, job: Job, when: Size) -> Kernel:
    *batch, queries, _ = root.shape
    batches, keys, (depth, width) = sym.product(batch), root.k.shape[-2], _quads(root)
    # Against a cache, the time goes to the long pieces of a prompt.
    many = sym.typical(queries) if queries == keys else min(sym.high(queries), 8 * sym.typical(queries))
    usual = (sym.typical(batches), many, depth, width)
    block = job.choose(f"attention {usual} {sym.typical(keys)}", _blocks(job, *usual))
    down = sym.ceil_div(queries, block.queries)
    job.limit_loops(sym.ceil_div(keys, 4 * block.wide) * (2 * depth + width + block.wide + 4))
    module = Module(job, block.tall * block.wide, batches * down, when)
    for name, count in zip(("queries", "tile", "weights"), block.vectors(depth, width)):
        module.declare(f"var<workgroup> {name}: array<vec4f, {count}>;")
    _declare_combining(module, "team", Teams(module.threads, block.wide), block.rows)
    return _fill(root, module, f"attention {block}", "attention.wgsl", block=block, down=down)


def _decode(root: Attention, job: Job, when: Size) -> Kernel:
    """A workgroup for each query. Its teams share the keys out, and each member takes part of a key."""
    keys, quads = root.k.shape[-2], max(_quads(root))
    roomy = job.target.max_workgroup_bytes > 16 << 10 and not job.target.software
    shapes_ = [(256, 4, 2), (256, 2, 4), (256, 4, 1), (256, 1, 8), (256, 4, 4)] if roomy else [(64, 4, 2)]
    threads, own, at_once = job.choose(f"decode {_quads(root)} {sym.typical(keys)}", shapes_)
    team = power_of_two(quads / own, 64)
    job.limit_loops(sym.ceil_div(keys, threads // team * at_once) + threads)
    module = Module(job, threads, sym.product(root.shape[:-1]), when)
    module.declare(f"var<workgroup> shares: array<vec4f, {threads * -(-quads // team)}>;")
    _declare_combining(module, "team", Teams(threads, team), at_once)
    _declare_combining(module, "crews", Teams(threads, threads // team, team), 1)
    label = f"decode {threads}/{team}/{at_once}"
    return _fill(root, module, label, "decode.wgsl", threads=threads, team=team, keys_at_once=at_once)


def _declare_combining(module: Module, name: str, teams: Teams, count: int) -> None:
    own = f"array<f32, {count}>"
    for op in ("max", "add"):
        with module.function(f"{name}_{op}", f"thread: i32, own: {own}", own) as (code, _):
            values = [variable(f"own[{n}]", F32) for n in range(count)]
            merged = teams.combine(code, "fmax" if op == "max" else op, values)
            code.line(f"return {own}({', '.join(code.values(merged))});")


def _fill(root: Attention, module: Module, label: str, template: str, **settings: Any) -> Kernel:
    """Declares what both templates call."""
    *batch, queries, head = root.shape
    job, batches, keys, (depth, width) = module.job, sym.product(batch), root.k.shape[-2], _quads(root)
    with module.function("seen", returns="vec2i", batch=batches, row=queries) as (code, (b, i)):
        start, stop = expr.const(0, I32), expr.of(keys, I32)
        if root.key_range is not None:
            front, back = (
                job.read(root.key_range, (*shapes.unflatten(b, batch), i, end)) for end in range(2)
            )
            start, stop = front, stop - back
        if root.causal is not None:
            stop = stop.call("min", expr.of(i + root.causal + 1, I32))
        code.line(f"return vec2i({', '.join(code.values([start, stop]))});")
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
        label, template, 8 * batches * queries * keys * (depth + width),
        depth=depth, width=width, rows=queries, keys=keys, key_range=root.key_range is not None,
        empty_row_value=literal(root.empty_row_value, F32), hidden=literal(-math.inf, F32),
        unroll=not job.target.software, **settings,
    )  # fmt: skip
