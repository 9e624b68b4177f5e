"""Attention for few queries. A workgroup's teams share the keys out, and each member takes part of a key.

Where there is much to read, a workgroup takes several heads that have the same keys, and only a piece of
those keys. A second kernel then merges the pieces.
"""

from typing import NamedTuple

from etwgpu.ir import expr, shapes, sym
from etwgpu.ir.primitives import Attention
from etwgpu.ir.promotion import F32, I32
from etwgpu.ir.sym import Size
from etwgpu.ir.tensor import Tensor, variables
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.kernels.attention import operands
from etwgpu.shaders.wgsl.function import Code, Function
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.scalars import variable
from etwgpu.shaders.wgsl.storage import Storage
from etwgpu.shaders.wgsl.teams import Teams, power_of_two

MAX_QUERIES = 2
# Up to this many keys, counted for each head, a second kernel takes longer than it saves.
FEW_KEYS = 32 << 10
# The fewest keys that are worth a workgroup.
MIN_PIECE = 128
MAX_SPLITS = 32


class DecodeConfig(NamedTuple):
    threads: int
    # The vectors of a key that a thread takes, and the keys that a team takes at a step.
    own_quads: int
    keys_at_once: int


_FOR_ONE_HEAD = [
    DecodeConfig(512, 4, 2),
    DecodeConfig(256, 4, 2),
    DecodeConfig(512, 2, 4),
    DecodeConfig(1024, 2, 2),
    DecodeConfig(256, 2, 4),
    DecodeConfig(256, 1, 8),
]
_FOR_SEVERAL = [
    DecodeConfig(256, 2, 4),
    DecodeConfig(256, 2, 2),
    DecodeConfig(128, 2, 4),
    DecodeConfig(128, 4, 2),
    DecodeConfig(256, 1, 4),
]
_SMALL = DecodeConfig(64, 2, 2)


def decode_kernels(root: Attention, job: Job, when: Size) -> list[Kernel]:
    heads = _heads_with_same_keys(root, job)
    if job.target.software or not job.context.split_k_bytes:
        return [_decode(root, job, heads, 1, None, when)]
    keys = root.k.shape[-2]
    queries = sym.product(root.shape[:-2]) * _few_rows(root)
    is_small = queries * keys <= FEW_KEYS
    kernels = [] if is_small == 0 else [_decode(root, job, 1, 1, None, when * is_small)]
    if is_small == 1:
        return kernels
    when *= 1 - is_small
    busy_groups = job.target.busy_threads // 512
    splits = sym.clamp(sym.min(busy_groups * heads // sym.max(queries, 1), keys // MIN_PIECE), 1, MAX_SPLITS)
    if splits == 1:
        return [*kernels, _decode(root, job, heads, 1, None, when)]
    # For each piece: the vectors of its totals, and one with its maximum and its sum.
    shape = (sym.product(root.shape[:-2]), _few_rows(root), splits, operands.quads(root)[1] + 1, 4)
    partial = Storage.of(F32, shape, job.target)
    pieces = _decode(root, job, heads, splits, partial, when)
    return [*kernels, pieces, _merge(root, job, partial, when * (splits > 1))]


def _few_rows(root: Attention) -> Size:
    return sym.min(root.shape[-2], MAX_QUERIES)


def _heads_with_same_keys(root: Attention, job: Job) -> int:
    """How many neighbouring heads a workgroup can take."""
    heads = root.shape[-3] if root.rank > 2 else 1

    def is_shared(operand: Tensor, count: int) -> bool:
        *outer, _, row, column = variables(operand.shape)
        first = sym.index("head", heads // count) * count
        return len({job.read(operand, (*outer, first + n, row, column)) for n in range(count)}) == 1

    read = [x for x in (root.k, root.v, root.key_range) if x is not None]
    # Without subgroups, each team's share of each head takes workgroup memory.
    counts = (4, 3, 5, 7, 2) if job.target.subgroup else (4, 3, 2)
    fitting = (n for n in counts if sym.divides(n, heads) and all(is_shared(x, n) for x in read))
    return next(fitting, 1)


def _decode(
    root: Attention, job: Job, heads: int, splits: Size, partial: Storage | None, when: Size
) -> Kernel:
    keys = root.k.shape[-2]
    quads = max(operands.quads(root))
    target = job.target

    def arranged(config: DecodeConfig) -> tuple[Teams, Teams, int, int]:
        """The teams, a subgroup's threads with the same part, and the vectors of a part and of all shares."""
        teams = Teams(config.threads, power_of_two(quads / config.own_quads, 64))
        columns = Teams(config.threads, min(max(target.subgroup // teams.size, 1), teams.count), teams.size)
        own = -(-quads // teams.size)
        return teams, columns, own, heads * teams.count // columns.size * (own * teams.size + 1)

    fitting = [
        config
        for config in (_FOR_ONE_HEAD if heads == 1 else _FOR_SEVERAL)
        if config.threads <= target.max_threads
        and 16 * arranged(config)[3] <= target.max_workgroup_bytes // 2
    ]
    problem = f"decode {heads} {operands.quads(root)} {sym.typical(keys)}"
    choice = job.choose(problem, [_SMALL] if target.software or not fitting else fitting)
    threads, _, keys_at_once = choice.taken
    teams, columns, own_quads, vectors = arranged(choice.taken)
    module = Module(target, threads, sym.product(root.shape[:-2]) // heads * _few_rows(root) * splits, when)
    body = operands.render(
        "decode.wgsl",
        root,
        job,
        module,
        heads=heads,
        splits=splits,
        few_rows=_few_rows(root),
        team=teams.size,
        teams=teams.count,
        own_quads=own_quads,
        keys_at_once=keys_at_once,
        key_part=_declare_part("key_part", root.k, job, module, own_quads),
        value_part=_declare_part("value_part", root.v, job, module, own_quads),
        shares=module.workgroup_array("shares", "vec4f", 16, vectors),
        share_count=teams.count // columns.size,
        team_add=operands.across_team(module, "team_add", "add", teams, keys_at_once),
        subgroup_max=operands.across_team(module, "subgroup_max", "fmax", columns, 1),
        subgroup_add=operands.across_team(module, "subgroup_add", "add", columns, 4 * own_quads + 1),
        store_partial=partial and _declare_store_partial(module, partial),
    )
    return job.kernel(
        module,
        body,
        f"decode {heads}x{threads}/{teams.size}/{keys_at_once}",
        flops=operands.flops(root),
        choice=choice,
        iterations=sym.ceil_div(keys, teams.count * keys_at_once) + 8 * threads,
    )


def _declare_part(name: str, operand: Tensor, job: Job, module: Module, own_quads: int) -> str:
    """A member's vectors of a row, with zeros past its end. They lie together, so they share wide loads."""
    *batch, rows, length = operand.shape
    parts = -(-int(length) // (4 * own_quads))
    code = Function(module, {"batch": sym.product(batch), "row": rows}, ["member: i32"])
    in_batch, row = code.indices
    first = code.define("part", parts, f"min(member, {parts - 1})") * (4 * own_quads)
    at = (*shapes.unflatten(in_batch, batch), row)
    columns = [first + n for n in range(4 * own_quads)]
    values = code.values([expr.branch(k < length, job.read(operand, (*at, k)), 0.0) for k in columns])
    vectors = [f"vec4f({', '.join(values[n : n + 4])})" for n in range(0, len(values), 4)]
    code.line(f"return array({', '.join(vectors)});")
    return code.declare(name, f"array<vec4f, {own_quads}>")


def _declare_store_partial(module: Module, partial: Storage) -> str:
    batch, rows, splits, vectors, _ = partial.shape
    extents = {"batch": batch, "row": rows, "split": splits, "quad": vectors - 1}
    code = Function(module, extents, ["total: vec4f", "row_max: f32", "row_sum: f32"])
    *piece, quad = code.indices

    def store(vector: Size, names: list[str]) -> None:
        code.store({partial: [((*piece, vector, n), variable(name, F32)) for n, name in enumerate(names)]})

    store(quad, [f"total[{n}]" for n in range(4)])
    with code.block("if (quad == 0)"):
        store(vectors - 1, ["row_max", "row_sum", "row_sum", "row_sum"])
    return code.declare("store_partial")


def _merge(root: Attention, job: Job, partial: Storage, when: Size) -> Kernel:
    """A team for each vector of the result, and a member for each piece."""
    batch, rows, splits, vectors, _ = partial.shape
    teams = Teams(128, power_of_two(sym.high(splits), MAX_SPLITS))
    grid = (batch, rows, vectors - 1)
    module = Module(job.target, teams.threads, teams.groups(sym.product(grid)), when)
    finish = operands.declare_finish(root, job, module)
    code = Code(module)
    in_batch, row, quad = shapes.unflatten(teams.enter(code, sym.product(grid)), grid)
    split = code.define("split", splits, f"min(member, {code.index(splits - 1)})")
    own_max, own_sum = (partial.load((in_batch, row, split, vectors - 1, n)) for n in range(2))
    own = [own_sum, *(partial.load((in_batch, row, split, quad, n)) for n in range(4))]
    code.values(own)
    (row_max,) = teams.combine(code, "fmax", [own_max])
    rescale = (own_max - row_max).call("fmax", -200.0).call("exp")
    is_own = variable("member", I32) < splits
    row_sum, *totals = teams.combine(code, "add", [expr.select(is_own, x * rescale, 0.0) for x in own])
    with code.block("if (live && member == 0)"):
        results = [expr.select(row_sum.eq(0), root.empty_row_value, total / row_sum) for total in totals]
        place = ", ".join(map(code.index, (in_batch, row, quad)))
        code.line(f"{finish}({place}, vec4f({', '.join(code.values(results))}));")
    return job.kernel(module, code.text(), "decode merge")
