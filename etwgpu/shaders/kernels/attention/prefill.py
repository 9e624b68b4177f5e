"""Attention for many queries: a workgroup takes a block of them through tiles of the keys."""

import math
from dataclasses import dataclass

from etwgpu.ir import sym
from etwgpu.ir.primitives import Attention
from etwgpu.ir.sym import Size
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.kernels.attention import operands
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.teams import Teams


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


# Each with its time for a query, relative to the others.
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
        rounds = math.ceil(batches * math.ceil(queries / block.queries) / job.target.cores)
        return rounds * block.queries * _BLOCKS.get(block, 4 / block.queries**0.5)

    return sorted(found, key=lambda block: (not job.target.suits(block.queries * 4 * width), cost(block)))


def prefill(root: Attention, job: Job, when: Size) -> Kernel:
    *batch, queries, _ = root.shape
    batches = sym.product(batch)
    keys = root.k.shape[-2]
    depth, width = operands.quads(root)
    usual = (*operands.usual_queries(root), depth, width)
    choice = job.choose(f"attention {usual} {sym.typical(keys)}", _blocks(job, *usual))
    block = choice.taken
    down = sym.ceil_div(queries, block.queries)
    module = Module(job.target, block.tall * block.wide, batches * down, when)
    teams = Teams(module.threads, block.wide)
    for_queries, for_tile, for_weights = block.vectors(depth, width)
    body = operands.render(
        "prefill.wgsl",
        root,
        job,
        module,
        load_k=operands.declare_loader("load_k", root.k, job, module),
        load_v=operands.declare_loader("load_v", root.v, job, module),
        block=block,
        down=down,
        ranges_differ=root.key_range is not None,
        unroll=not job.target.software,
        queries=module.workgroup_array("queries", "vec4f", 16, for_queries),
        tile=module.workgroup_array("tile", "vec4f", 16, for_tile),
        weights=module.workgroup_array("weights", "vec4f", 16, for_weights),
        team_max=operands.across_team(module, "team_max", "fmax", teams, block.rows),
        team_add=operands.across_team(module, "team_add", "add", teams, block.rows),
    )
    return job.kernel(
        module,
        body,
        f"attention {block}",
        flops=operands.flops(root),
        choice=choice,
        iterations=sym.ceil_div(keys, 4 * block.wide) * (2 * depth + width + block.wide + 4),
    )
