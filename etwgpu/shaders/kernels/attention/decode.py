"""Attention for few queries: a workgroup for each. Its teams share the keys out, and each member takes
part of a key. The threads with the same part in every team are a column."""

from typing import NamedTuple

from etwgpu.ir import sym
from etwgpu.ir.primitives import Attention
from etwgpu.ir.sym import Size
from etwgpu.shaders.job import Job
from etwgpu.shaders.kernel import Kernel
from etwgpu.shaders.kernels.attention import operands
from etwgpu.shaders.wgsl.module import Module
from etwgpu.shaders.wgsl.teams import Teams, power_of_two


class DecodeConfig(NamedTuple):
    threads: int
    # The vectors of a key that a thread takes, and the keys that a team takes at a step.
    own_quads: int
    keys_at_once: int


_LARGE = [
    DecodeConfig(256, 4, 2),
    DecodeConfig(256, 2, 4),
    DecodeConfig(256, 4, 1),
    DecodeConfig(256, 1, 8),
    DecodeConfig(256, 4, 4),
]
_SMALL = [DecodeConfig(64, 4, 2)]


def decode(root: Attention, job: Job, when: Size) -> Kernel:
    keys = root.k.shape[-2]
    quads = max(operands.quads(root))
    roomy = job.target.max_workgroup_bytes > 16 << 10 and not job.target.software
    choice = job.choose(f"decode {operands.quads(root)} {sym.typical(keys)}", _LARGE if roomy else _SMALL)
    threads, own_quads, keys_at_once = choice.taken
    teams = Teams(threads, power_of_two(quads / own_quads, 64))
    columns = Teams(threads, teams.count, teams.size)
    module = Module(job.target, threads, sym.product(root.shape[:-1]), when)
    body = operands.render(
        "decode.wgsl",
        root,
        job,
        module,
        team=teams.size,
        teams=teams.count,
        keys_at_once=keys_at_once,
        shares=module.workgroup_array("shares", "vec4f", 16, threads * -(-quads // teams.size)),
        team_add=operands.across_team(module, "team_add", "add", teams, keys_at_once),
        column_max=operands.across_team(module, "column_max", "fmax", columns, 1),
        column_add=operands.across_team(module, "column_add", "add", columns, 1),
    )
    return job.kernel(
        module,
        body,
        f"decode {threads}/{teams.size}/{keys_at_once}",
        flops=operands.flops(root),
        choice=choice,
        iterations=sym.ceil_div(keys, teams.count * keys_at_once) + threads,
    )
